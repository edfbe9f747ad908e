"""The fast paths for a step: compiled by Inductor, and captured as a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from sril import progress
from sril.errors import first_line
from sril.networks.sharing import snapshot
from sril.training.batch_norm import CPU_BATCH_NORM
from sril.training.objective import Signals
from sril.training.step import Step

StepFunction = Callable[..., Signals]
_WARM_UP_STEPS = 3


class _Program(NamedTuple):
    function: Callable[..., Sequence[Tensor]]
    """Takes a step's tensors, then a batch."""
    signal_names: list[str]


_programs_by_structure: dict[str, _Program | None] = {}


def compiled(step: Step, example: Sequence[Tensor]) -> StepFunction:
    """`step` as one compiled graph, whose weights are inputs so that later tasks reuse it."""
    key = step.structure() + repr([(tensor.shape, tensor.dtype) for tensor in example])
    if key not in _programs_by_structure:
        progress.note("Compiling the training step, which takes a minute or two the first time.")
        try:
            _programs_by_structure[key] = _compile(step, example)
        except Exception as error:  # Not every backbone traces, and not every toolchain builds.
            progress.warn(f"the step does not compile, so it runs eagerly: {first_line(error)}")
            _programs_by_structure[key] = None
    program = _programs_by_structure[key]
    if program is None:
        return step
    state = [tensor.detach() for tensor in step.tensors().values()]

    @torch.no_grad()
    def run(*batch: Tensor) -> Signals:
        return dict(zip(program.signal_names, program.function(*state, *batch), strict=True))

    return run


def _compile(step: Step, example: Sequence[Tensor]) -> _Program:
    """Trace forward, backward and update together.

    Compiling the network alone would cut its maps off from the loss, and methods that take
    gradients inside the loss need them.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    # Of a module that two others share, `functional_call` leaves its fake tensors behind.
    state, names, traced = step.tensors(), list[str](), snapshot(step)

    def flat_step(*tensors: Tensor) -> list[Tensor]:
        named = dict(zip(state, tensors, strict=False))
        signals = functional_call(traced, named, tensors[len(state) :])
        names.extend(signals)
        return list(signals.values())

    rewrites = CPU_BATCH_NORM if step.execution.place.type == "cpu" else None
    graph = make_fx(flat_step, rewrites, tracing_mode="fake")(*state.values(), *example)
    function = torch.compile(graph, fullgraph=True, dynamic=False)
    with torch.no_grad():  # The first call compiles. It is a real step, so it gets copies.
        function(*(tensor.detach().clone() for tensor in state.values()), *example)
    return _Program(function, names)


def captured(function: StepFunction, step: Step, example: Sequence[Tensor]) -> StepFunction:
    """`function` as a CUDA graph. Each call overwrites the signals of the one before.

    If the capture fails, this warns and returns `function` itself.
    """
    inputs = [tensor.clone() for tensor in example]
    state = [tensor.detach() for tensor in step.changing_tensors().values()]
    before = [tensor.clone() for tensor in state]
    # Left to itself, torch would capture on a stream of the first GPU that it ever captured on.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                function(*inputs)
            with torch.cuda.graph(graph, stream=stream):
                signals = function(*inputs)
    except RuntimeError as error:
        progress.warn(f"the step runs without a CUDA graph, which failed: {first_line(error)}")
        return function
    finally:
        torch.cuda.current_stream().wait_stream(stream)
        for tensor, saved in zip(state, before, strict=True):  # The warm-up steps were real ones.
            tensor.copy_(saved)

    def replay(*batch: Tensor) -> Signals:
        for slot, tensor in zip(inputs, batch, strict=True):
            slot.copy_(tensor, non_blocking=True)
        graph.replay()
        return signals

    return replay
