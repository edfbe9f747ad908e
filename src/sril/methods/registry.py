"""Methods by name: the built-in ones, those of other packages and files, and `host+plugin`."""

import os
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from sril.errors import SrilError, listing, unknown
from sril.methods import outside
from sril.methods.base import Method
from sril.methods.by_task.alice import Alice
from sril.methods.by_task.alice_lora import alice_on_a_delta
from sril.methods.by_task.bounds import FrozenAfterFirst, TaskFinetune, TaskJoint
from sril.methods.by_task.ewc import Ewc
from sril.methods.by_task.lwf import Lwf
from sril.methods.by_task.mas import Mas
from sril.methods.by_task.si import Si
from sril.methods.frozen.discriminant import SharedCovariance
from sril.methods.frozen.fecam import Fecam
from sril.methods.frozen.ncm import NearestClassMean
from sril.methods.frozen.ranpac import RanPac
from sril.methods.kind import MethodKind
from sril.methods.plugin import Plugin
from sril.methods.plugins.aanet import Aanet
from sril.methods.plugins.cscct import Cscct
from sril.methods.plugins.dde import Dde
from sril.methods.plugins.geodl import Geodl
from sril.methods.plugins.mnemonics import Mnemonics
from sril.methods.pretrained.aper import Aper
from sril.methods.pretrained.coda_prompt import CodaPrompt
from sril.methods.pretrained.dualprompt import DualPrompt
from sril.methods.pretrained.ease import Ease
from sril.methods.pretrained.inflora import InfLora
from sril.methods.pretrained.l2p import L2p
from sril.methods.pretrained.ranpac_adapter import RanPacAdapter
from sril.methods.pretrained.slca import Slca
from sril.methods.rehearsal.afc import Afc
from sril.methods.rehearsal.agem import Agem
from sril.methods.rehearsal.bic import Bic
from sril.methods.rehearsal.class_ewc import ClassEwc
from sril.methods.rehearsal.class_lwf import ClassLwf
from sril.methods.rehearsal.der import Der
from sril.methods.rehearsal.derpp import Derpp
from sril.methods.rehearsal.er import Er
from sril.methods.rehearsal.foster import Foster
from sril.methods.rehearsal.icarl import Icarl
from sril.methods.rehearsal.lucir import Lucir
from sril.methods.rehearsal.memo import Memo
from sril.methods.rehearsal.podnet import Podnet
from sril.methods.rehearsal.replay import FINETUNE, JOINT, Replay
from sril.methods.rehearsal.sril import Cwi, Sril
from sril.methods.rehearsal.sril_analytic import SrilAnalytic
from sril.methods.rehearsal.sril_lora import SrilLora
from sril.methods.rehearsal.sril_plus import SRIL_FROZEN, SrilPlus
from sril.methods.rehearsal.wa import Wa

METHODS: dict[str, MethodKind] = {
    "sril": MethodKind(Sril, Sril.Settings, Sril.summary, with_lora=SrilLora),
    "sril-plus": MethodKind.of(SrilPlus),
    "sril-frozen": SRIL_FROZEN,
    "sril-analytic": MethodKind.of(SrilAnalytic),
    "icarl": MethodKind.of(Icarl),
    "bic": MethodKind.of(Bic),
    "wa": MethodKind.of(Wa),
    "lucir": MethodKind.of(Lucir),
    "podnet": MethodKind.of(Podnet),
    "afc": MethodKind.of(Afc),
    "der": MethodKind.of(Der),
    "foster": MethodKind.of(Foster),
    "memo": MethodKind.of(Memo),
    "derpp": MethodKind.of(Derpp),
    "agem": MethodKind.of(Agem),
    "er": MethodKind.of(Er, shares_table_with="replay"),
    "class-lwf": MethodKind.of(ClassLwf, shares_table_with="lwf"),
    "class-ewc": MethodKind.of(ClassEwc, shares_table_with="ewc"),
    "replay": MethodKind.of(Replay, when_online="er"),
    "finetune": FINETUNE,
    "joint": JOINT,
    "discriminant": MethodKind.of(SharedCovariance),
    "ncm": MethodKind.of(NearestClassMean),
    "ranpac": MethodKind.of(RanPac),
    "fecam": MethodKind.of(Fecam),
    "aper": MethodKind.of(Aper),
    "ranpac-adapter": MethodKind.of(RanPacAdapter),
    "ease": MethodKind.of(Ease),
    "slca": MethodKind.of(Slca),
    "inflora": MethodKind.of(InfLora),
    "l2p": MethodKind.of(L2p),
    "dualprompt": MethodKind.of(DualPrompt),
    "coda-prompt": MethodKind.of(CodaPrompt),
    "alice": MethodKind.of(Alice, with_lora=alice_on_a_delta),
    "frozen": MethodKind.of(FrozenAfterFirst),
    "lwf": MethodKind.of(Lwf, without_identity="class-lwf"),
    "ewc": MethodKind.of(Ewc, without_identity="class-ewc"),
    "si": MethodKind.of(Si),
    "mas": MethodKind.of(Mas),
    "task-finetune": MethodKind.of(TaskFinetune),
    "task-joint": MethodKind.of(TaskJoint),
}
PLUGINS: dict[str, type[Plugin]] = {
    "aanet": Aanet,
    "cscct": Cscct,
    "cwi": Cwi,
    "dde": Dde,
    "geodl": Geodl,
    "mnemonics": Mnemonics,
}
DEFAULT_FOR_PHOTOS = "discriminant"
MethodChoice = str | PathLike[str] | type[Method]
_registered: dict[str, Any] = {}


def register(kind: type, name: str | None = None) -> str:
    """Make a method or plug-in class usable by name in this process, and return the name."""
    name = outside.name_of(kind, name)
    if name in METHODS | PLUGINS:
        raise SrilError(f"{name!r} is built in; give your method another name")
    _registered[name] = kind
    return name


def choose_method(choice: MethodChoice, folder: Path = Path()) -> str:
    """The one name for what a user asked for. This runs any Python files that it names."""
    if isinstance(choice, type):
        return next((n for n, kind in METHODS.items() if kind.host is choice), None) or register(
            choice
        )
    text = os.fspath(choice).strip()
    parts = [text] if text.endswith(".py") and (folder / text).is_file() else text.split("+")
    host, *plugins = (
        register(*outside.from_file(folder / Path(part).expanduser()))
        if part.endswith(".py")
        else part
        for part in map(str.strip, parts)
    )
    name = "+".join([host, *sorted(plugins)])
    method_named(name)
    return name


def under_identity(name: str, task_identity: Any) -> str:
    """The version of a method that a `task_identity` setting asks for. None asks for no other."""
    if task_identity is None:
        return name
    if not isinstance(task_identity, bool):
        raise SrilError(f"task_identity is true or false, not {task_identity!r}")
    kind = method_named(name)
    return (kind.with_identity if task_identity else kind.without_identity) or name


def choose_for_photos(choice: MethodChoice, settings: dict[str, Any]) -> str:
    """As `choose_method`, following any `task_identity`, which this takes out of `settings`."""
    asked = settings.pop("task_identity", None)
    name = under_identity(choose_method(choice), asked)
    if asked not in (None, method_named(name).needs_identity):
        raise SrilError(
            f"{name} is {'never' if asked else 'always'} told the task; leave task_identity out"
        )
    return name


def method_named(name: str) -> MethodKind:
    """`name` may come from a model folder, so it is never taken for a path."""
    host_name, *plugin_names = name.split("+")
    found = _find(host_name, "method", METHODS)
    if _is_plugin(found):
        raise SrilError(f"{host_name} is a plug-in; name its host first, as in podnet+{host_name}")
    kind = found if isinstance(found, MethodKind) else MethodKind.of(found)
    for plugin_name in plugin_names:
        plugin = _find(plugin_name, "plug-in", PLUGINS)
        if not _is_plugin(plugin):
            raise SrilError(
                f"{plugin_name} is a method, not a plug-in; those are {listing(PLUGINS)}"
            )
        if not kind.takes(plugin):
            problem = "is already in" if kind.has(plugin) else "does not suit"
            raise SrilError(
                f"{plugin_name} {problem} {host_name}; its hosts are {listing(hosts_of(plugin))}"
            )
        kind = _joined(kind, plugin)
    return kind


def hosts_of(plugin: type[Plugin]) -> list[str]:
    return [name for name, kind in METHODS.items() if kind.takes(plugin)]


def others() -> dict[str, Any]:
    """The methods and plug-ins from outside this package."""
    named = {name: kind for kind, name in outside.from_environment()}
    return {**{name: load() for name, load in outside.installed().items()}, **named, **_registered}


def setting_names() -> set[str]:
    """The names of the settings of every method and plug-in that is loaded."""
    kinds: list[Any] = [*METHODS.values(), *PLUGINS.values(), *_registered.values()]
    return {key for kind in kinds for key in settings_of(kind).model_fields}


def settings_of(kind: Any) -> Any:
    return kind.Options if _is_plugin(kind) else kind.Settings


def source_mark(name: str) -> str:
    """Changes whenever the code of an outside part does. It is empty for built-in methods."""
    return "".join(
        outside.source_hash(_registered[part]) for part in name.split("+") if part in _registered
    )


def as_choice(name: str) -> str:
    """`name` with users' methods as their files, so that another process can load them."""
    files = {part: outside.file_of(kind) for part, kind in _registered.items()}
    return "+".join(files.get(part) or part for part in name.split("+"))


_joined = cache(MethodKind.joined)


def _is_plugin(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, Plugin)


def _find(name: str, kind: str, usual: dict[str, Any]) -> Any:
    if name in METHODS | PLUGINS:
        return (METHODS | PLUGINS)[name]
    if name not in _registered:
        for found in outside.from_environment():
            register(*found)
    if name not in _registered and name in outside.installed():
        register(outside.installed()[name](), name)
    if name not in _registered:
        error = unknown(kind, name, [*usual, *_registered, *outside.installed()])
        raise SrilError(f"{error} (for your own, install it or set {outside.VARIABLE}=FILE.py)")
    return _registered[name]
