"""AANet: Adaptive Aggregation Networks (Liu et al., CVPR 2021).

The published rate for the mixing weights, 1e-8, leaves them at a half, and the authors' PODNet
release fixes them there. So they train only if `mixing_lr` is set.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.plugin import Plugin, PluginSettings
from sril.methods.rehearsal.base import Rehearsal
from sril.networks.aggregation import Aggregated
from sril.training.objective import Objective, paused
from sril.training.randomness import generator
from sril.training.stage import Schedule, Stage
from sril.training.task import Task


class AanetSettings(PluginSettings):
    mixing_lr: float = Field(0.0, ge=0)


class Mixing(Objective):
    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        self.network.backbone.get_parameter("stable_shares").clamp_(0, 1)


class Aanet(Plugin):
    Options = AanetSettings
    summary = "Mix a plastic copy of each stage with a stable one that only rescales its kernels."

    def __init__(self, host: Rehearsal) -> None:
        super().__init__(host)
        host.network.backbone = Aggregated(host.network.backbone)

    @contextmanager
    def wrap_task(self, task: Task) -> Iterator[None]:
        """The first task trains a single network, from which both branches then start."""
        if task.known_classes:
            yield
            return
        network = self.host.network
        assert isinstance(network.backbone, Aggregated)
        network.backbone = network.backbone.plastic
        try:
            yield
        finally:
            network.backbone = Aggregated(network.backbone)

    def wrap_stage(self, task: Task, stage: Stage) -> Stage:
        if not (task.known_classes and self.settings.mixing_lr):
            return stage
        decay = stage.schedule.rates(stage.schedule.epochs) / stage.schedule.lr
        return replace(
            stage, after_epoch=lambda epoch: self._fit_mixing(task, epoch, float(decay[epoch]))
        )

    def _fit_mixing(self, task: Task, epoch: int, decay: float) -> None:
        """One pass over the memory and as many images of each new class."""
        chosen, network = self.settings, self.host.network
        shuffled = torch.randperm(
            len(task.images), generator=generator(task.seed, task.number, "mixing", epoch)
        )
        wanted = chosen.quota(task.classes) * len(task.taught_classes)
        images = self.host.memory.images + task.images[shuffled[:wanted].numpy()]
        schedule = Schedule(1, chosen.batch_size, chosen.mixing_lr * decay, "constant")
        modes = {layer: layer.training for layer in network.modules()}
        stage = chosen.stage(f"mixing {epoch + 1}", Mixing(network), images, schedule)
        shares = network.eval().backbone.get_parameter("stable_shares")
        with paused(network.parameters()):
            shares.requires_grad_(True)
            try:
                task.train_nested(replace(stage, optimiser=replace(stage.optimiser, groups=())))
            finally:
                shares.requires_grad_(False)
        for layer, mode in modes.items():
            layer.training = mode
