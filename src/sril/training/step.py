"""One whole training step, from raw pixels to updated weights."""

import torch
from torch import Tensor, nn

from sril.training import muon, ranks
from sril.training.execution import Execution
from sril.training.stage import Batch, Signals, Stage


class Step(nn.Module):
    """All that a step reads or changes is in this module's state, so it can be traced whole."""

    def __init__(self, stage: Stage, execution: Execution) -> None:
        super().__init__()
        self.objective = stage.objective
        self.optimiser = stage.optimiser
        self.augmentation = stage.augmentation
        self.execution = execution
        self.ranks = ranks.count()
        trained = {n: p for n, p in stage.objective.named_parameters() if p.requires_grad}
        self.trained_names = list(trained)
        self.muon_names = [
            f"{name}.weight"
            for name, layer in stage.objective.named_modules()
            if self.optimiser.muon and isinstance(layer, nn.Conv2d)
        ]
        self.momenta = nn.ParameterList(
            nn.Parameter(torch.zeros_like(weight), requires_grad=False)
            for weight in trained.values()
        )

    def forward(self, pixels: Tensor, labels: Tensor, noise: Tensor, lr: Tensor) -> Signals:
        parameters = dict(self.objective.named_parameters())
        weights: list[Tensor] = [parameters[name] for name in self.trained_names]
        images, size = self.augmentation(pixels, noise), len(labels)
        batch = Batch(images[:size], labels, images[size:] if len(images) > size else None)
        with torch.enable_grad():
            with self.execution.autocast():
                signals = self.objective(batch)
            gradients = ranks.means(torch.autograd.grad(signals["loss"], weights))
        with torch.no_grad():
            values = ranks.means([value.detach().float() for value in signals.values()])
            signals = dict(zip(signals, values, strict=True))
            self.objective.before_update(signals)
            self._update(weights, gradients, lr)
            self.objective.after_update(dict(zip(self.trained_names, gradients, strict=True)), lr)
        return signals

    def _update(self, weights: list[Tensor], gradients: list[Tensor], lr: Tensor) -> None:
        """SGD over all tensors at once: a launch for each would dominate a small network's step."""
        sgd, origins = self.optimiser, self.objective.decay_origins()
        clamped = torch._foreach_clamp_max(
            torch._foreach_clamp_min(gradients, -sgd.clamp), sgd.clamp
        )
        scales, backbone_lr = self.objective.update_scales(), lr * sgd.backbone_lr_scale
        torch._foreach_mul_(list(self.momenta), sgd.momentum)
        by_sgd, by_muon = [], []
        for name, weight, gradient, momentum in zip(
            self.trained_names, weights, clamped, self.momenta, strict=True
        ):
            rate = backbone_lr if name.startswith("network.backbone.") else lr
            rate = rate * scales[name] if name in scales else rate
            if name in self.muon_names:
                ahead = gradient + sgd.momentum * momentum.add_(gradient)
                by_muon.append((weight, ahead, sgd.muon * rate))
            else:
                decayed = weight - origins[name] if name in origins else weight
                by_sgd.append((weight, gradient, decayed, momentum, rate))
        muon.turn(by_muon)
        if by_sgd:
            moved, slopes, decays, momenta, rates = zip(*by_sgd, strict=True)
            torch._foreach_add_(momenta, torch._foreach_add(slopes, decays, alpha=sgd.weight_decay))
            torch._foreach_addcmul_(moved, momenta, rates, value=-1)

    def tensors(self) -> dict[str, Tensor]:
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}

    @torch.no_grad()
    def average_buffers(self) -> None:
        """Statistics, such as batch norm's, that each rank has gathered from its own samples."""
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
