"""Running ONNX graphs on the CPU, one photo to a core."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from sril.data.loading import decoding_pool
from sril.errors import SrilError, first_line


def new_session(graph: bytes | Path) -> Any:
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


def run_each(session: Any, pixels: Any) -> list[np.ndarray]:
    """The session's outputs for decoded photos, each with one row a photo.

    Photos go through singly, so no answer depends on its batch. That is also the fastest way: a
    photo's activations stay in its core's cache, and no core waits for another.
    """
    name = session.get_inputs()[0].name

    def run(photo: np.ndarray) -> list[np.ndarray]:
        return session.run(None, {name: photo[None]})

    with decoding_pool() as pool:
        spread: Callable[..., Any] = pool.map if len(pixels) > 1 else map
        return [np.concatenate(output) for output in zip(*spread(run, pixels), strict=True)]
