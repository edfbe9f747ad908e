"""Methods by name."""

from sril.errors import unknown
from sril.methods.base import Method
from sril.methods.discriminant import SharedCovariance
from sril.methods.ncm import NearestClassMean
from sril.methods.ranpac import RanPac
from sril.methods.replay import Finetune, Joint, Replay
from sril.methods.sril import Sril
from sril.methods.tasks.alice import Alice
from sril.methods.tasks.bounds import FrozenAfterFirst, TaskFinetune, TaskJoint
from sril.methods.tasks.lwf import Lwf
from sril.methods.tasks.penalties import Ewc, Mas, Si

METHODS: dict[str, type[Method]] = {
    "sril": Sril,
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
DEFAULT_FOR_PHOTOS = "discriminant"


def method_named(name: str) -> type[Method]:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
