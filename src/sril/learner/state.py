"""Everything a learner is, as JSON and named tensors."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from sril.data.preprocessing import Preprocessing
from sril.learner.acceptance import Threshold
from sril.learner.calibration import Calibration
from sril.networks.backbone import BackboneSpec
from sril.settings import Settings
from sril.training.execution import Precision


class KnownTask(Settings):
    descriptor: str
    calibration: Calibration = Calibration()


class Record(Settings):
    method: str
    settings: dict[str, Any]
    backbone: BackboneSpec
    preprocessing: Preprocessing
    seed: int
    precision: Precision | None = None
    """The one that the user chose. None is the fastest on whichever machine opens the model."""
    classes: tuple[str, ...] = ()
    """By label. With task identity, a name appears once for each task that has it."""
    tasks: int = 0
    """How many times it has learned."""
    calibration: Calibration = Calibration()
    threshold: Threshold | None = None
    known_tasks: tuple[KnownTask, ...] = ()
    history: tuple[dict[str, Any], ...] = ()


class State(NamedTuple):
    record: Record
    tensors: dict[str, Tensor]


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.state_dict())


def put_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Like `load_state_dict`, but sizes may differ: memories, heads and classifiers grow."""
    expected = module.state_dict(keep_vars=True)
    if differing := sorted(expected.keys() ^ tensors.keys()):
        raise ValueError(f"tensor {differing[0]} is missing or unexpected")
    for name, old in expected.items():
        new = tensors[name]
        is_weight = isinstance(old, nn.Parameter)
        if new.dtype != old.dtype or (is_weight and new.shape[1:] != old.shape[1:]):
            raise ValueError(f"tensor {name} has the wrong type or shape")
        if is_weight:
            new = nn.Parameter(new, old.requires_grad)
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, new)
