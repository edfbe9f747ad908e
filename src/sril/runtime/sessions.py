"""Running ONNX graphs on the CPU, one photo to a core."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from sril.data.loading import own_cores
from sril.errors import SrilError, first_line


def new_session(graph: bytes) -> Any:
    """A session that computes in whichever thread calls it. Raises `SrilError` for a bad graph."""
    # Its official builds report their use to Microsoft, unless this is set before the import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its error types share no base.
        raise SrilError(first_line(error)) from None


def run(session: Any, photo: np.ndarray) -> list[np.ndarray]:
    """The session's outputs for one decoded photo, each with a batch axis of 1."""
    return session.run(None, {session.get_inputs()[0].name: photo[None]})


def one_to_a_core(
    compute: Callable[[np.ndarray], Sequence[np.ndarray]], pixels: Sequence[np.ndarray] | np.ndarray
) -> list[np.ndarray]:
    """`compute`'s outputs for each photo, joined along their batch axis.

    Photos go through singly, so no answer depends on its batch. That is also the fastest way: a
    photo's activations stay in its core's cache, and no core waits for another.
    """
    with ThreadPoolExecutor(_threads()) as pool:
        results = pool.map(compute, pixels) if len(pixels) > 1 else map(compute, pixels)
        return [np.concatenate(output) for output in zip(*results, strict=True)]


def _threads() -> int:
    """`OMP_NUM_THREADS` limits this engine as it does PyTorch."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(limit), 1) if limit.isdecimal() else own_cores()
