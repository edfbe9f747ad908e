"""SRIL: Selective Regularization for Class-Incremental Learning (Han, Na and Hwang, 2023).

Equation numbers are the paper's, arXiv 2305.05175. docs/methods.md lists each departure. Its
weight interpolation, eq. 5-6, is the plug-in `cwi`.
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from sril.methods import distillation as gfd
from sril.methods.base import Task
from sril.methods.imprinting import Imprinting, ImprintingSettings, OldClassesFrozen
from sril.methods.incremental import Increment, Seen, adaptive_factor
from sril.methods.plugins.cwi import Cwi, CwiSettings
from sril.networks.heads import Network
from sril.training.stage import Signals


class SrilSettings(ImprintingSettings, CwiSettings):
    distillation: Literal["gfd", "sfd", "none"] = "gfd"
    distance: gfd.Distance = "norm"
    map_floor: float = Field(0.0, ge=0)
    lambda_gfd: float = Field(2.0, ge=0)

    tuned = ("lambda_gfd", "lambda_th")
    benchmark_defaults: ClassVar[dict[str, Any]] = {
        **ImprintingSettings.benchmark_defaults,
        **CwiSettings.benchmark_defaults,
    }
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        **ImprintingSettings.pretrained_defaults,
        "map_floor": 1.0,
        "lambda_gfd": 0.5,
    }


class SelectiveDistillation(OldClassesFrozen):
    """Eq. 2-4 and 7: a channel is held on new samples if that helps, else on old ones."""

    def __init__(self, network: Network, teacher: Network, settings: SrilSettings, task: Task):
        super().__init__(network, teacher, task)
        self.kind, self.distance = settings.distillation, settings.distance
        self.floor = settings.map_floor
        if self.kind != "none":
            self.weigh(distillation=settings.lambda_gfd * adaptive_factor(task))

    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        if self.kind == "none":
            return {}
        view = self.network.backbone.by_position
        distances = [
            gfd.channel_distances(view(own), view(other), self.distance, self.floor)
            for own, other in zip(seen.student.maps, seen.teacher.maps, strict=True)
        ]
        on_new = [gfd.weighted_sum(layer, seen.new) for layer in distances]
        on_old = [gfd.weighted_sum(layer, seen.old) for layer in distances]
        if self.kind == "sfd":
            return {"distillation": gfd.distillation_loss(on_new, on_old, None, self.distance)}
        masks = gfd.agreement_masks((losses * seen.new).sum(), on_new, seen.student.maps, view)
        loss = gfd.distillation_loss(on_new, on_old, masks, self.distance)
        return {"distillation": loss, "mask_on": torch.cat(masks).mean()}


class _Distilling(Imprinting):
    settings: SrilSettings

    def increment(self, task: Task, teacher: Network) -> Increment:
        return SelectiveDistillation(self.network, teacher, self.settings, task)


class Sril(Cwi, _Distilling):
    Settings = SrilSettings
    summary = "Selective distillation and weight interpolation, with a herded memory."
