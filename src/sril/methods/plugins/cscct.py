"""CSCCT: Cross-Space Clustering and Controlled Transfer (Ashok et al., ECCV 2022)."""

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.plugin import Plugin, PluginSettings
from sril.networks.backbone import unit
from sril.networks.heads import ABSENT
from sril.parts.increment import Addition, Increment, Seen
from sril.parts.losses import TEMPERATURE
from sril.training.objective import Signals
from sril.training.task import Task


class CscctSettings(PluginSettings):
    lambda_clustering: float = Field(3.0, ge=0)
    lambda_transfer: float = Field(1.5, ge=0)

    tuned = ("lambda_clustering", "lambda_transfer")


def clustering_loss(student: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    """Draws each embedding to where its class used to be, and away from where others were."""
    signs = torch.where(labels[:, None] == labels, 1.0, -1.0)
    return (signs * (1 - unit(student) @ unit(teacher).T)).mean()


def transfer_loss(student: Tensor, teacher: Tensor, is_new: Tensor) -> Tensor:
    """Keeps which exemplars each new sample resembles. It is 0 if either group is empty."""
    own, other = (
        (unit(each) @ unit(each).T / TEMPERATURE).masked_fill(is_new, ABSENT).log_softmax(1)
        for each in (student, teacher)
    )
    pairs = is_new[:, None] & ~is_new
    divergence = (other.exp() * (other - own) * pairs).sum()
    return TEMPERATURE**2 * divergence / pairs.sum().clamp(min=1)


class CrossSpaceTerms(Addition):
    def terms(self, objective: Increment, seen: Seen) -> Signals:
        embeddings = seen.student.embedding, seen.teacher.embedding
        return {
            "clustering": clustering_loss(*embeddings, seen.labels),
            "transfer": transfer_loss(*embeddings, objective.is_new[seen.labels]),
        }


class Cscct(Plugin):
    Options = CscctSettings
    summary = "Cluster embeddings across the old and new spaces, and keep their resemblances."

    def add_to_objective(self, task: Task, objective: Increment) -> None:
        chosen = self.settings
        objective.additions.append(CrossSpaceTerms())
        objective.weigh(clustering=chosen.lambda_clustering, transfer=chosen.lambda_transfer)
