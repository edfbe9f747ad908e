"""Methods by name."""

from sril.errors import unknown
from sril.methods.base import Method
from sril.methods.replay import Finetune, Joint, Replay
from sril.methods.sril import Sril

METHODS: dict[str, type[Method]] = {
    "sril": Sril,
    "replay": Replay,
    "finetune": Finetune,
    "joint": Joint,
}
DEFAULT_FOR_PHOTOS = "discriminant"


def method_named(name: str) -> type[Method]:
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    return METHODS[name]
