"""One whole training step, from raw pixels to updated weights."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from sril.networks.sharing import frozen_weights
from sril.training import muon, ranks
from sril.training.execution import Execution
from sril.training.objective import Batch, Gradients, Replayed, Signals
from sril.training.optimiser import adam_directions, descend, sgd_directions
from sril.training.stage import Stage


def _zeros_like(weights: Iterable[Tensor]) -> nn.ParameterList:
    return nn.ParameterList(nn.Parameter(torch.zeros_like(w), requires_grad=False) for w in weights)


class Step(nn.Module):
    """All that a step reads or changes is in this module's state, so it can be traced whole."""

    updates: Tensor
    """How many times AdamW has stepped."""

    def __init__(self, stage: Stage, execution: Execution) -> None:
        super().__init__()
        self.objective = stage.objective
        self.optimiser = stage.optimiser
        self.augmentation = stage.augmentation
        self.execution = execution
        self.ranks = ranks.count()
        trained = stage.objective.trained_parameters()
        self.trained_names = list(trained)
        self.muon_names = [
            f"{name}.weight"
            for name, layer in stage.objective.named_modules()
            if self.optimiser.muon and isinstance(layer, nn.Conv2d)
        ]
        self.momenta = _zeros_like(trained.values())
        if self.optimiser.algorithm == "adamw":
            self.squares = _zeros_like(trained.values())
            self.register_buffer("updates", torch.zeros((), device=execution.place))

    def forward(
        self,
        pixels: Tensor,
        labels: Tensor,
        ids: Tensor,
        noise: Tensor,
        lr: Tensor,
        *memory: Tensor,
    ) -> Signals:
        """Takes a feed's `Inputs`, then any `MemoryInputs`."""
        objective, batch = self.objective, self._batch(pixels, labels, ids, noise, *memory)
        parameters = dict(objective.named_parameters())
        weights: list[Tensor] = [parameters[name] for name in self.trained_names]
        with torch.enable_grad():
            with self.execution.autocast():
                signals = objective(batch)
            gradients = objective.gradients_of(signals["loss"])
            with self.execution.autocast():
                gradients = objective.edit_gradients(gradients, batch)
        with torch.no_grad():
            values = ranks.means([value.detach().float() for value in signals.values()])
            signals = dict(zip(signals, values, strict=True))
            objective.before_update(signals)
            self._update(weights, gradients, lr)
            objective.after_update(gradients, lr)
        return signals

    def _batch(
        self, pixels: Tensor, labels: Tensor, ids: Tensor, noise: Tensor, *memory: Tensor
    ) -> Batch:
        images, size = pixels, len(labels)
        if self.augmentation:
            images = self.augmentation(pixels, noise)
            images = images.contiguous(memory_format=self.execution.memory_format)
        replayed, slots = [], None
        if memory:
            slots, drawn, drawn_labels, weight = memory
            images, old = images.tensor_split([-drawn.numel()])
            draws = zip(old.chunk(len(drawn)), drawn_labels, drawn, strict=True)
            replayed = [Replayed(*draw, weight) for draw in draws]
        companions = images[size:] if len(images) > size else None
        return Batch(images[:size], labels, companions, ids, pixels[:size], tuple(replayed), slots)

    def _update(self, weights: list[Tensor], gradients: Gradients, lr: Tensor) -> None:
        """Tensors that share a rate move together: a launch for each would dominate the step."""
        optimiser, names = self.optimiser, self.trained_names
        scales, origins = self.objective.update_scales(), self.objective.decay_origins()
        slopes = torch._foreach_clamp_max(
            torch._foreach_clamp_min([gradients[name] for name in names], -optimiser.clamp),
            optimiser.clamp,
        )
        if optimiser.algorithm == "adamw":
            self.updates += 1
        alike = defaultdict(list)
        for at, name in enumerate(names):
            by_muon = name in self.muon_names
            alike[*optimiser.rate_and_decay(name), by_muon, id(scales.get(name))].append(at)
        filters = []
        for (lr_scale, decay, by_muon, _), places in alike.items():
            rate, first = lr * lr_scale, names[places[0]]
            rate = rate * scales[first] if first in scales else rate
            moved, own = [weights[at] for at in places], [slopes[at] for at in places]
            if by_muon:
                momenta = [self.momenta[at] for at in places]
                sgd_directions(own, momenta, optimiser.momentum)
                for weight, slope, momentum in zip(moved, own, momenta, strict=True):
                    nesterov = slope + optimiser.momentum * momentum
                    filters.append((weight, nesterov, optimiser.muon * rate))
            else:
                offsets = [
                    weights[at] - origins[names[at]] if names[at] in origins else weights[at]
                    for at in places
                ]
                descend(moved, self._directions(places, own, offsets, decay), rate)
        muon.update(filters)

    def _directions(
        self, places: list[int], gradients: list[Tensor], offsets: list[Tensor], decay: float
    ) -> Sequence[Tensor]:
        """SGD adds the decay before its momentum, and AdamW after."""
        momentum, momenta = self.optimiser.momentum, [self.momenta[at] for at in places]
        if self.optimiser.algorithm == "sgd":
            decayed = torch._foreach_add(gradients, offsets, alpha=decay)
            return sgd_directions(list(decayed), momenta, momentum)
        squares = [self.squares[at] for at in places]
        directions = adam_directions(gradients, momenta, squares, momentum, self.updates)
        return torch._foreach_add(list(directions), offsets, alpha=decay)

    def tensors(self) -> dict[str, Tensor]:
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}

    def changing_tensors(self) -> dict[str, Tensor]:
        """All but the frozen weights, which a checkpoint need not hold."""
        frozen = frozen_weights(self)
        return {name: tensor for name, tensor in self.tensors().items() if name not in frozen}

    @torch.no_grad()
    def average_buffers(self) -> None:
        """Average statistics, such as batch norm's, that each rank gathers for itself."""
        if self.ranks > 1:
            for buffer in self.buffers():
                if buffer.is_floating_point():
                    # Averaging the differences leaves a buffer that all share exactly as it is.
                    reference = ranks.broadcast(buffer.cpu()).to(buffer.device)
                    buffer.copy_(reference + ranks.mean((buffer - reference).contiguous()))

    def structure(self) -> str:
        """All that a traced step bakes in. Steps of one structure can share compiled code."""
        modules = [
            (
                name,
                type(module).__module__,
                type(module).__qualname__,
                [
                    (key, value.__qualname__ if hasattr(value, "__qualname__") else repr(value))
                    for key, value in sorted(vars(module).items())
                    if not key.startswith("_")
                ],
            )
            for name, module in self.named_modules()
        ]
        tensors = [(n, t.shape, t.stride(), t.dtype) for n, t in self.tensors().items()]
        return repr((modules, tensors))
