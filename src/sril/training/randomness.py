"""Seeds derived from a position in the run, so that resuming needs no generator state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sril.data.images import key_of


def derive_seed(*position: object) -> int:
    return int.from_bytes(key_of(repr(position).encode())[:4])


def generator(*position: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*position))


@contextmanager
def seeded(*position: object) -> Iterator[None]:
    """Seed torch's own CPU generator for a while, and leave the caller's sequence as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*position))
        yield
