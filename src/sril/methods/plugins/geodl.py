"""GeoDL: On Learning the Geodesic Path for Incremental Learning (Simon et al., CVPR 2021).

The released code approximates the kernel, in a way that cannot work on 64 dimensions. This one
is exact.
"""

from typing import Literal

import torch
from torch import Tensor

from sril.methods.plugin import Offer, Plugin, PluginSettings
from sril.networks.backbone import unit
from sril.parts.increment import Addition, Increment, Seen
from sril.training.objective import Signals
from sril.training.task import Task

_SAME_DIRECTION = 1e-6


class GeodlSettings(PluginSettings):
    geodesic_form: Literal["cosine", "squared"] = "cosine"


def geodesic_kernel(start: Tensor, end: Tensor) -> Tensor:
    """The mean projector along the shortest path between two orthonormal bases, (width, rank)."""
    left, cosines, right = torch.linalg.svd(start.T @ end)
    cosines = cosines.clamp(0, 1)
    apart = cosines.arccos() >= _SAME_DIRECTION
    angles = cosines.arccos().clamp(min=_SAME_DIRECTION)
    along = start @ left
    across = (end @ right.T - along * cosines) / angles.sin() * apart
    stays = 0.5 + (2 * angles).sin() / (4 * angles)
    mixed = (along * (1 - (2 * angles).cos()) / (4 * angles)) @ across.T
    return (along * stays) @ along.T + mixed + mixed.T + (across * (1 - stays)) @ across.T


class GeodesicDistillation(Addition):
    capturable = False
    """An SVD reads values back from the device."""

    def __init__(self, form: str) -> None:
        super().__init__()
        self.form = form

    def terms(self, objective: Increment, seen: Seen) -> Signals:
        own, other = unit(seen.student.embedding), unit(seen.teacher.embedding)
        rank = min(own.shape) - 2
        if rank < 1:
            return {"embedding": own.new_zeros(())}
        # A diverged student must reach the loop's check, and not fail in the SVD.
        both = torch.stack([other, own]).detach().nan_to_num().cpu().double()
        start, end = torch.linalg.svd(both.mT, full_matrices=False).U[..., :rank]
        kernel = geodesic_kernel(start, end).float().to(own.device)

        def product(first: Tensor, second: Tensor) -> Tensor:
            return (first @ kernel * second).sum(1)

        if self.form == "squared":
            return {"embedding": product(own - other, own - other).mean()}
        lengths = (product(own, own) * product(other, other)).clamp(min=1e-12).sqrt()
        return {"embedding": (1 - product(own, other) / lengths).mean()}


class Geodl(Plugin):
    Options = GeodlSettings
    summary = "Distil embeddings along the geodesic between the old and new subspaces."
    needs = Offer.TEACHER | Offer.EMBEDDING_TERM

    def add_to_objective(self, task: Task, objective: Increment) -> None:
        objective.additions.append(GeodesicDistillation(self.settings.geodesic_form))
        if hasattr(objective.weights, "ranking"):  # The authors turn LUCIR's margin off.
            objective.weigh(ranking=0)
