"""Training curves for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from sril.errors import SrilError

Plot = Callable[[str, int, dict[str, float]], None]
"""Takes a group's name, a step, and values by name."""


def require_tensorboard() -> None:
    if not find_spec("tensorboard"):
        raise SrilError("--tensorboard needs the tensorboard extra: pip install tensorboard")


@contextmanager
def board(folder: Path | None) -> Iterator[Plot | None]:
    if folder is None:
        yield None
        return
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), flush_secs=10) as writer:

        def plot(group: str, step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(f"{group}/{name}", value, step)

        yield plot
