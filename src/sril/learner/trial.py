"""The photos on which an int8 export is compared with its model."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sril.data import sources
from sril.data.loading import Decoded, decoded_chunks
from sril.data.problems import Problems
from sril.errors import SrilError
from sril.learner.ledger import TaughtPhoto, read_again
from sril.learner.model import View
from sril.runtime.predictor import Pixels

_MOST_TAUGHT_PHOTOS = 100


class Trial(NamedTuple):
    batches: Iterable[Pixels]
    description: str


def given_photos(view: View, photos: Any) -> Trial:
    found = sources.unlabelled(photos)

    def batches() -> Iterator[Pixels]:
        problems = Problems()
        for chunk in decoded_chunks(found, view.image_size, "Comparing", (), view.preprocessing):
            for decoded in chunk:
                if decoded.problem:
                    problems.add(decoded.problem, decoded.cause)
            yield _usable(chunk)
        problems.report(skip_bad=True)
        if len(problems.messages) == found.expected:
            raise SrilError("none of the photos to compare on can be used")

    return Trial(batches(), "the photos given")


def taught_photos(view: View, taught: Sequence[TaughtPhoto]) -> Trial:
    """A sample of those that are still where they were taught from."""
    classes = set(view.classes)
    filed = [photo for photo in taught if photo.path and photo.label in classes]
    some = sorted(filed, key=lambda photo: photo.key)[:_MOST_TAUGHT_PHOTOS]
    batches = map(_usable, read_again(some, view.image_size, view.preprocessing))
    return Trial(batches, "taught photos; give --photos (photos=) to try new ones")


def _usable(chunk: list[Decoded]) -> Pixels:
    return [decoded.pixels for decoded in chunk if decoded.pixels is not None]
