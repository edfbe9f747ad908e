"""What the page shows of one revision, gathered once so that no request waits for an update."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sril.learner.learner import Learner

_EVENTS_SHOWN = 6


class Taught(NamedTuple):
    path: str | None
    label: str


@dataclass(frozen=True)
class Catalogue:
    revision: str | None = None
    """None until the model is first saved."""
    photos: dict[bytes, Taught] = field(default_factory=dict)
    """By key."""
    classes: list[dict[str, Any]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    undo_steps: int = 0

    @classmethod
    def of(cls, learner: Learner) -> Catalogue:
        if not learner.classes:
            return cls()
        photos = {key: Taught(path, label) for path, label, key in learner.taught_photos()}
        covers = {label: key.hex() for key, (path, label) in reversed(photos.items()) if path}
        classes = [
            {
                "name": each.name,
                "photos": each.photos,
                "accuracy": each.accuracy,
                "confused_with": each.confused_with,
                "cover": covers.get(each.name),
            }
            for each in learner.health()
        ]
        facts = learner.info()
        history = facts["history"][-_EVENTS_SHOWN:]
        return cls(learner.revision, photos, classes, history, facts["undo_steps"])

    def label_of(self, key: bytes) -> str | None:
        return self.photos[key].label if key in self.photos else None
