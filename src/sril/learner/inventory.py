"""What `learn` understood of its input, so that a misread folder is seen at once."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from sril.data.sources import Photo, Photos
from sril.errors import count
from sril.learner.listing import listed


@dataclass(frozen=True)
class Inventory:
    layout: str
    split: str | None
    photos_per_class: dict[str, int]
    """Before repeats and unusable photos are taken out."""
    new_classes: list[str]

    @classmethod
    def of(cls, photos: Photos, known_classes: Container[str]) -> Inventory:
        return cls._counted(photos, Counter(photo.label for photo in photos.items), known_classes)

    @classmethod
    def _counted(cls, photos: Photos, counts: Counter[str], known: Container[str]) -> Inventory:
        names = sorted(counts)
        new = [name for name in names if name not in known]
        return cls(photos.layout, photos.split, {name: counts[name] for name in names}, new)

    def lines(self) -> list[str]:
        sizes, new = self.photos_per_class, len(self.new_classes)
        share = "all" if new == len(sizes) else f"{new:,}" if new else "none"
        return [
            f"Layout: {self.layout}",
            f"Split: {self.split or 'none; every photo is used'}",
            f"Found {count(sum(sizes.values()), 'photo')} of {count(len(sizes), 'class')}, "
            f"{share} new:",
            *listed([f"{name} ({size:,})" for name, size in sizes.items()]),
        ]


def inventoried(
    photos: Photos, known_classes: Container[str], report: Callable[[Inventory], None]
) -> Photos:
    """The same photos. `report` is called now, or for a data set, once it has been read through."""
    if not isinstance(photos.items, Iterator):
        report(Inventory.of(photos, known_classes))
        return photos

    def counting() -> Iterator[Photo]:
        counts: Counter[str] = Counter()
        for photo in photos.items:
            counts[photo.label] += 1
            yield photo
        report(Inventory._counted(photos, counts, known_classes))

    return photos._replace(items=counting())
