"""Train on the first task, and learn all later ones in closed form. See docs/methods.md."""

from typing import Literal

from sril.methods.rehearsal.random_discriminant import (
    RandomDiscriminant,
    RandomDiscriminantSettings,
)
from sril.parts.embedding_cache import EmbeddingCache
from sril.training.task import Task


class SrilAnalyticSettings(RandomDiscriminantSettings):
    memory: Literal[0] = 0
    memory_total: None = None
    classifier: Literal["discriminant"] = "discriminant"

    def require_room_for(self, classes: int) -> None:
        """Its classifier needs no stored images."""

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        return 0 if old_classes else super().planned_steps(new_images, 0, 0)


class SrilAnalytic(RandomDiscriminant):
    Settings = SrilAnalyticSettings
    summary = "Train on the first task, then update a discriminant in closed form."

    def learn_later_task(self, task: Task) -> None:
        self.network.head.grow(task.classes)  # Unread, but `forget` expects a row for each class.
        self.add_statistics(task, EmbeddingCache(task, self.encoder(), task.images, keep=False))

    @property
    def has_settled_encoder(self) -> bool:
        return True
