"""A benchmark, cut into tasks as a protocol says."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sril.data import conditions
from sril.data.benchmarks import Benchmark, class_order
from sril.data.images import ImageSet, rows_by_class
from sril.data.names import LONGEST_NAME
from sril.data.preprocessing import Colours, Preprocessing
from sril.data.streaming import PhotoFiles, keyed_by_name
from sril.errors import SrilError
from sril.experiments.recipe import Protocol
from sril.methods.base import MethodSettings


class TaskData(NamedTuple):
    """One task. Its images are labelled by position in `names`."""

    descriptor: str
    train: ImageSet
    test: ImageSet
    names: list[str]


@dataclass(frozen=True)
class Tasks:
    data: list[TaskData]
    order: list[int]
    names: list[str]
    ends: list[int]
    """How many class names are known after each task."""
    task_identity: bool
    training_images: int
    fingerprint: str
    """Of all the images and labels, in this order of classes. Streamed photos count by name."""
    preprocessing: Preprocessing
    images: str
    """The same for the same images, whatever the order of their classes."""

    @classmethod
    def of(
        cls, benchmark: Benchmark, protocol: Protocol, order_number: int, colours: Colours = "srgb"
    ) -> "Tasks":
        is_streamed = isinstance(benchmark.train.pixels, PhotoFiles)
        preprocessing = Preprocessing(
            colours=colours, framing="centre-crop" if is_streamed else "stretch"
        )
        if protocol.validation:
            benchmark = benchmark.on_validation(protocol.validation)
        ends = protocol.task_ends(len(benchmark.class_names))
        order = class_order(protocol.data, len(benchmark.class_names), order_number)
        position = np.argsort(order)
        train, test = (s.relabelled(position) for s in (benchmark.train, benchmark.test))
        order = order[: ends[-1]]
        names = [benchmark.class_names[label] for label in order]
        if protocol.conditions:
            data = _by_condition(train, test, names, protocol.conditions)[: len(ends)]
        else:
            data = _by_class(train, test, names, ends)
        # A streamed run may stop at a damaged photo, and must resume once that is mended.
        named = (keyed_by_name(s).relabelled(position) for s in (benchmark.train, benchmark.test))
        fingerprint = "".join(images.fingerprint() for images in named)
        images = benchmark.train.fingerprint()[:16] + benchmark.test.fingerprint()[:16]
        return cls(
            data,
            order,
            names,
            ends,
            protocol.task_identity,
            len(train),
            fingerprint,
            preprocessing,
            images,
        )

    def planned_steps(self, settings: MethodSettings) -> list[int]:
        sizes = [len(task.train) for task in self.data]
        before = zip(sizes, np.cumsum([0, *sizes]).tolist(), [0, *self.ends], strict=False)
        return [settings.planned_steps(*counts) for counts in before]


def _classes(images: ImageSet, start: int, end: int) -> ImageSet:
    chosen = images[(start <= images.labels) & (images.labels < end)]
    return chosen.relabelled(np.arange(end) - start)


def _by_class(train: ImageSet, test: ImageSet, names: list[str], ends: list[int]) -> list[TaskData]:
    return [
        TaskData(
            f"task {number}: {', '.join(names[start:end])}"[:LONGEST_NAME],
            _classes(train, start, end),
            _classes(test, start, end),
            names[start:end],
        )
        for number, (start, end) in enumerate(pairwise([0, *ends]), start=1)
    ]


def _by_condition(
    train: ImageSet, test: ImageSet, names: list[str], listed: tuple[conditions.Condition, ...]
) -> list[TaskData]:
    trains, tests = (_dealt(_classes(s, 0, len(names)), len(listed)) for s in (train, test))
    return [
        TaskData(conditions.descriptor_of(c), conditions.under(c, a), conditions.under(c, b), names)
        for c, a, b in zip(listed, trains, tests, strict=True)
    ]


def _dealt(images: ImageSet, hands: int) -> list[ImageSet]:
    """Each class's images, dealt out in turn."""
    hand = np.zeros(len(images), np.int64)
    for label, rows in rows_by_class(images.labels).items():
        if len(rows) < hands:
            raise SrilError(f"{hands} conditions need {hands} images or more of every class")
        hand[rows] = (label + np.arange(len(rows))) % hands
    return [images[hand == number] for number in range(hands)]
