"""Seeds derived from a position in the run, so that resuming needs no generator state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from sril.data.images import key_of


def derive_seed(*position: object) -> int:
    return int.from_bytes(key_of(repr(position).encode())[:4])


def generator(*position: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*position))


@contextmanager
def seeded(*position: object, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's own generators, the CPU's and `device`'s, and restore them afterwards."""
    seed, generators = derive_seed(*position), [torch.default_generator]
    with ExitStack() as restore:
        if device and device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            generators += torch.cuda.default_generators[index : index + 1]
        if device and device.type == "mps":
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        for each in generators:
            restore.callback(each.set_state, each.get_state())
            each.manual_seed(seed)
        yield
