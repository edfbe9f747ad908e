"""Several processes that train one network, each on its share of every batch.

Outside `joined` there is one rank, and every function here leaves its argument as it is.
"""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

_joined = False


def launched() -> bool:
    """Whether `torchrun` started this process beside others."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    global _joined
    if not launched():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(distributed.destroy_process_group)
    _joined = True
    try:
        yield
    finally:
        _joined = False


def count() -> int:
    return distributed.get_world_size() if _joined else 1


def own() -> int:
    """This process's rank. Rank 0 is the leader."""
    return distributed.get_rank() if _joined else 0


def mean(value: Tensor) -> Tensor:
    """The mean over the ranks, without a gradient. A compiled step may call this."""
    if not _joined:
        return value
    # Unlike distributed.all_reduce, this form can be traced.
    from torch.distributed._functional_collectives import all_reduce, wait_tensor

    return wait_tensor(all_reduce(value.detach(), "sum", distributed.group.WORLD)) / count()  # type: ignore[arg-type]


def means(values: Sequence[Tensor]) -> list[Tensor]:
    """As `mean`, in one exchange."""
    if not _joined:
        return list(values)
    flat = mean(torch.cat([value.reshape(-1) for value in values]))
    parts = flat.split([value.numel() for value in values])
    return [part.view(value.shape) for part, value in zip(parts, values, strict=True)]


def gathered(value: Any) -> list[Any]:
    """Each rank's `value`, in rank order."""
    if not _joined:
        return [value]
    values = [None] * count()
    distributed.all_gather_object(values, value)
    return values


def broadcast(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    box = [value]
    if _joined:
        distributed.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]
