"""The default backbone alone in a stock engine, with no decoding and no start-up.

    python benchmarks/bare_network.py export FILE.onnx
    python benchmarks/bare_network.py onnxruntime|openvino FILE.onnx PHOTOS

Prints photos a second, at the better of two batch sizes.
"""

import os
import sys
import time

import numpy as np

SIDE, BATCH_SIZES = 224, (1, 8)


def export(file: str) -> None:
    import timm
    import torch

    name = "vit_small_patch14_dinov2.lvd142m"
    model = timm.create_model(name, pretrained=True, img_size=SIDE, num_classes=0).eval()
    example, shapes = (torch.rand(2, 3, SIDE, SIDE),), ({0: "batch"},)
    torch.onnx.export(model, example, file, dynamic_shapes=shapes, verbose=False)


def onnxruntime_seconds(file: str, batch: np.ndarray, batches: int) -> float:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    inputs = {session.get_inputs()[0].name: batch}
    session.run(None, inputs)
    started = time.perf_counter()
    for _ in range(batches):
        session.run(None, inputs)
    return time.perf_counter() - started


def openvino_seconds(file: str, batch: np.ndarray, batches: int) -> float:
    """In its throughput mode, and in bfloat16 where the CPU has that."""
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    model.reshape(list(batch.shape))
    compiled = core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    requests = openvino.AsyncInferQueue(compiled)
    for count in (len(requests), batches):
        started = time.perf_counter()
        for _ in range(count):
            requests.start_async(batch)
        requests.wait_all()
    return time.perf_counter() - started


def rate(engine: str, file: str, photos: int) -> float:
    seconds = {"onnxruntime": onnxruntime_seconds, "openvino": openvino_seconds}[engine]
    rates = []
    for size in BATCH_SIZES:
        batch = np.random.default_rng(0).standard_normal((size, 3, SIDE, SIDE), np.float32)
        batches = max(photos // size, 1)
        rates.append(size * batches / seconds(file, batch, batches))
    return max(rates)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["export", file]:
            export(file)
        case [engine, file, photos]:
            print(rate(engine, file, int(photos)))
        case _:
            sys.exit(__doc__)
