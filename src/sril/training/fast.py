"""The fast paths for a step: compiled by Inductor, and captured as a CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.func import functional_call

from sril import progress
from sril.training.batch_norm import CPU_BATCH_NORM
from sril.training.stage import Signals
from sril.training.step import Step

StepFunction = Callable[..., Signals]
_WARM_UP_STEPS = 3
_compiled_by_structure: dict[str, tuple[Callable[..., Sequence[Tensor]], list[str]]] = {}


def compiled(step: Step, example: Sequence[Tensor]) -> StepFunction:
    """`step` as one compiled graph, whose weights are inputs so that later tasks reuse it.

    Compiling the network alone would cut its maps off from the loss, and methods that take
    gradients inside the loss need them. So forward, backward and update are traced together.
    """
    state = step.tensors()
    key = step.structure() + repr([tensor.shape for tensor in example])
    if key not in _compiled_by_structure:
        from torch.fx.experimental.proxy_tensor import make_fx

        names: list[str] = []

        def flat_step(*tensors: Tensor) -> list[Tensor]:
            named = dict(zip(state, tensors, strict=False))
            signals = functional_call(step, named, tensors[len(state) :])
            names.extend(signals)
            return list(signals.values())

        progress.note("Compiling the training step, which takes about a minute the first time.")
        rewrites = CPU_BATCH_NORM if step.execution.place.type == "cpu" else None
        graph = make_fx(flat_step, rewrites, tracing_mode="fake")(*state.values(), *example)
        _compiled_by_structure[key] = torch.compile(graph, fullgraph=True, dynamic=False), names
    function, names = _compiled_by_structure[key]
    detached = [tensor.detach() for tensor in state.values()]

    @torch.no_grad()
    def run(*batch: Tensor) -> Signals:
        return dict(zip(names, function(*detached, *batch), strict=True))

    return run


def captured(function: StepFunction, step: Step, example: Sequence[Tensor]) -> StepFunction:
    """`function` as a CUDA graph. Each call overwrites the signals of the one before."""
    inputs = [tensor.clone() for tensor in example]
    state = [tensor.detach() for tensor in step.tensors().values()]
    before = [tensor.clone() for tensor in state]
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(_WARM_UP_STEPS):
            function(*inputs)
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        signals = function(*inputs)
    # The warm-up steps were real ones.
    for tensor, saved in zip(state, before, strict=True):
        tensor.copy_(saved)

    def replay(*batch: Tensor) -> Signals:
        for slot, tensor in zip(inputs, batch, strict=True):
            slot.copy_(tensor, non_blocking=True)
        graph.replay()
        return signals

    return replay
