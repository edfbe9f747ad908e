"""Train on the first task, and learn all later ones in closed form. See docs/methods.md."""

from typing import Literal

from pydantic import Field
from torch import Tensor

from sril.methods.rehearsal.random_discriminant import (
    RandomDiscriminant,
    RandomDiscriminantSettings,
)
from sril.networks.backbone import Backbone, unit
from sril.networks.classifiers import Classifier, OnColumns, Quadratic, Sum
from sril.parts.closed_form.gaussians import ClassGaussians
from sril.parts.embedding_cache import EmbeddingCache
from sril.training.task import Task

_IMAGES_TO_MATCH_THE_PRIOR = 400
"""A class of this size has half its own covariance, and half that of all classes."""


class SrilAnalyticSettings(RandomDiscriminantSettings):
    memory: Literal[0] = 0
    memory_total: None = None
    classifier: Literal["discriminant"] = "discriminant"
    quadratic_share: float = Field(0.0, ge=0)

    def require_room_for(self, classes: int) -> None:
        """Its classifier needs no stored images."""

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        return 0 if old_classes else super().planned_steps(new_images, 0, 0)


class SrilAnalytic(RandomDiscriminant):
    Settings = SrilAnalyticSettings
    settings: SrilAnalyticSettings
    summary = "Train on the first task, then update a discriminant in closed form."

    def __init__(self, settings: SrilAnalyticSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.gaussians = (
            ClassGaussians(backbone.width, settings.kept_as) if settings.quadratic_share else None
        )

    def learn_later_task(self, task: Task) -> None:
        self.network.head.grow(task.classes)  # Unread, but `forget` expects a row for each class.
        self.add_statistics(task, EmbeddingCache(task, self.encoder(), task.images, keep=False))

    def add_rows(self, rows: Tensor, labels: Tensor, classes: int) -> None:
        super().add_rows(rows, labels, classes)
        if self.gaussians:
            directions = unit(rows[:, self.settings.random_features :])
            self.gaussians.add(directions, labels.numpy(), classes)

    def classifiers(self) -> dict[str, Classifier]:
        if not self.gaussians:
            return super().classifiers()
        chosen, linear = self.settings, super().classifiers()["discriminant"]
        covariances = self.gaussians.covariances(_IMAGES_TO_MATCH_THE_PRIOR * len(chosen.views()))
        quadratic = Quadratic(self.gaussians.means, covariances)
        on_embedding = OnColumns(quadratic, slice(chosen.random_features, None))
        return {"discriminant": Sum(linear, on_embedding, chosen.quadratic_share)}

    @property
    def has_settled_encoder(self) -> bool:
        return True
