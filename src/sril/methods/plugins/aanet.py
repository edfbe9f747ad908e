"""AANet: Adaptive Aggregation Networks (Liu et al., CVPR 2021).

The published rate for the mixing weights, 1e-8, leaves them at a half, and the authors' PODNet
release fixes them there. So they train only if `mixing_lr` is set.
"""

from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.base import Task
from sril.methods.incremental import Incremental
from sril.methods.plugins.base import Plugin, PluginSettings
from sril.networks.aggregation import Aggregated
from sril.networks.backbone import Backbone
from sril.training.randomness import generator
from sril.training.stage import Objective, Schedule, Stage, paused


class AanetSettings(PluginSettings):
    mixing_lr: float = Field(0.0, ge=0)


class Mixing(Objective):
    def after_update(self, gradients: dict[str, Tensor], lr: Tensor) -> None:
        self.network.backbone.get_parameter("stable_shares").clamp_(0, 1)


class Aanet(Plugin, Incremental):
    Options = AanetSettings
    settings: Any
    summary = "Mix a plastic copy of each stage with a stable one that only rescales its kernels."

    def __init__(self, settings: Any, backbone: Backbone) -> None:
        super().__init__(settings, Aggregated(backbone))

    def train_task(self, task: Task) -> None:
        network = self.network
        if task.known_classes:
            super().train_task(task)
            return
        assert isinstance(network.backbone, Aggregated)
        both, network.backbone = network.backbone, network.backbone.plastic
        try:
            super().train_task(task)
        finally:
            network.backbone = Aggregated(both.plastic)

    def main_stage(self, task: Task, objective: Objective) -> Stage:
        stage = super().main_stage(task, objective)
        if not (task.known_classes and self.settings.mixing_lr):
            return stage
        decay = stage.schedule.rates(stage.schedule.epochs) / stage.schedule.lr
        return replace(
            stage, after_epoch=lambda epoch: self._fit_mixing(task, epoch, float(decay[epoch]))
        )

    def _fit_mixing(self, task: Task, epoch: int, decay: float) -> None:
        """One pass over the memory and as many images of each new class."""
        chosen, network = self.settings, self.network
        shuffled = torch.randperm(
            len(task.images), generator=generator(task.seed, task.number, "mixing", epoch)
        )
        wanted = chosen.quota(task.classes) * len(task.taught_classes)
        images = self.memory.images + task.images[shuffled[:wanted].numpy()]
        schedule = Schedule(1, chosen.batch_size, chosen.mixing_lr * decay, "constant")
        modes = {layer: layer.training for layer in network.modules()}
        stage = self.stage(f"mixing {epoch + 1}", Mixing(network), images, schedule)
        shares = network.eval().backbone.get_parameter("stable_shares")
        with paused(network.parameters()):
            shares.requires_grad_(True)
            try:
                task.train_interlude(
                    replace(stage, optimiser=replace(stage.optimiser, backbone_lr_scale=1))
                )
            finally:
                shares.requires_grad_(False)
        for layer, mode in modes.items():
            layer.training = mode
