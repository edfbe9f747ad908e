"""How each class fares, by the measurements that the last update left behind."""

from collections import Counter
from dataclasses import dataclass

from sril.data.images import rows_by_class
from sril.learner.ledger import UNMEASURED, Taught


@dataclass(frozen=True)
class ClassHealth:
    name: str
    photos: int
    accuracy: float | None
    """In per cent, on photos that were not fitted. None if there were none."""
    confused_with: str | None
    """The class that its photos are most often taken for."""


def health(taught: Taught, classes: dict[int, str]) -> list[ClassHealth]:
    rows, predicted, table = rows_by_class(taught.labels.numpy()), taught.predicted.numpy(), []
    for label, name in classes.items():
        answers = Counter(predicted[rows[label]].tolist())
        del answers[UNMEASURED]
        accuracy = 100 * answers[label] / answers.total() if answers else None
        rival = next((classes[other] for other, _ in answers.most_common() if other != label), None)
        table.append(ClassHealth(name, len(rows[label]), accuracy, rival))
    return table
