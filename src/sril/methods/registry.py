"""Methods by name: the built-in ones, those of other packages and files, and `host+plugin`."""

import os
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from sril.errors import SrilError, listing, unknown
from sril.methods import outside
from sril.methods.afc import Afc
from sril.methods.base import Method
from sril.methods.bic import Bic
from sril.methods.der import Der
from sril.methods.discriminant import SharedCovariance
from sril.methods.foster import Foster
from sril.methods.icarl import Icarl
from sril.methods.lucir import Lucir
from sril.methods.ncm import NearestClassMean
from sril.methods.plugins.aanet import Aanet
from sril.methods.plugins.base import Plugin, joined
from sril.methods.plugins.cscct import Cscct
from sril.methods.plugins.cwi import Cwi
from sril.methods.plugins.dde import Dde
from sril.methods.plugins.geodl import Geodl
from sril.methods.plugins.mnemonics import Mnemonics
from sril.methods.podnet import Podnet
from sril.methods.ranpac import RanPac
from sril.methods.replay import Finetune, Joint, Replay
from sril.methods.sril import Sril
from sril.methods.sril_plus import SrilFrozen, SrilPlus
from sril.methods.tasks.alice import Alice
from sril.methods.tasks.bounds import FrozenAfterFirst, TaskFinetune, TaskJoint
from sril.methods.tasks.lwf import Lwf
from sril.methods.tasks.penalties import Ewc, Mas, Si
from sril.methods.wa import Wa

METHODS: dict[str, type[Method]] = {
    "sril": Sril,
    "sril-plus": SrilPlus,
    "sril-frozen": SrilFrozen,
    "icarl": Icarl,
    "bic": Bic,
    "wa": Wa,
    "lucir": Lucir,
    "podnet": Podnet,
    "afc": Afc,
    "der": Der,
    "foster": Foster,
    "replay": Replay,
    "finetune": Finetune,
    "joint": Joint,
    "discriminant": SharedCovariance,
    "ncm": NearestClassMean,
    "ranpac": RanPac,
    "alice": Alice,
    "frozen": FrozenAfterFirst,
    "lwf": Lwf,
    "ewc": Ewc,
    "si": Si,
    "mas": Mas,
    "task-finetune": TaskFinetune,
    "task-joint": TaskJoint,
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
        return next((n for n, kind in METHODS.items() if kind is choice), None) or register(choice)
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


def method_named(name: str) -> type[Method]:
    """`name` may come from a model folder, so it is never taken for a path."""
    host_name, *plugin_names = name.split("+")
    method = _find(host_name, "method", METHODS)
    if not issubclass(method, Method) or not hasattr(method, "Settings"):
        raise SrilError(f"{host_name} is a plug-in; name its host first, as in podnet+{host_name}")
    for plugin_name in plugin_names:
        plugin = _find(plugin_name, "plug-in", PLUGINS)
        if not issubclass(plugin, Plugin) or hasattr(plugin, "Settings"):
            raise SrilError(
                f"{plugin_name} is a method, not a plug-in; those are {listing(PLUGINS)}"
            )
        if not plugin.suits(method):
            problem = "is already in" if issubclass(method, plugin) else "does not suit"
            raise SrilError(
                f"{plugin_name} {problem} {host_name}; its hosts are {listing(hosts_of(plugin))}"
            )
        method = _joined(method, plugin)
    return method


def hosts_of(plugin: type[Plugin]) -> list[str]:
    return [name for name, method in METHODS.items() if plugin.suits(method)]


def others() -> dict[str, Any]:
    """The methods and plug-ins from outside this package."""
    named = {name: kind for kind, name in outside.from_environment()}
    return {**{name: load() for name, load in outside.installed().items()}, **named, **_registered}


def setting_names() -> set[str]:
    """Those of every method and plug-in that is loaded."""
    kinds: list[Any] = [*METHODS.values(), *PLUGINS.values(), *_registered.values()]
    return {key for kind in kinds for key in settings_of(kind).model_fields}


def settings_of(kind: Any) -> Any:
    return kind.Settings if hasattr(kind, "Settings") else kind.Options


def source_mark(name: str) -> str:
    """Changes whenever the code of an outside part does. It is empty for built-in methods."""
    return "".join(
        outside.source_hash(_registered[part]) for part in name.split("+") if part in _registered
    )


def as_choice(name: str) -> str:
    """What gives this method in another process, which has run no files."""
    files = {part: outside.file_of(kind) for part, kind in _registered.items()}
    return "+".join(files.get(part) or part for part in name.split("+"))


_joined = cache(joined)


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
