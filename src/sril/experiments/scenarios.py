"""The ways to cut a benchmark into tasks, and to thin out their training images."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sril.data import conditions
from sril.data.benchmarks import Benchmark
from sril.data.images import ImageSet, rows_by_class
from sril.data.names import LONGEST_NAME
from sril.errors import SrilError
from sril.experiments.recipe import Protocol
from sril.training.randomness import derive_seed


class TaskData(NamedTuple):
    """One task. Its images are labelled by position in `names`."""

    descriptor: str
    train: ImageSet
    test: ImageSet
    names: list[str]


Scenario = Callable[[Benchmark, Protocol, list[int]], list[TaskData]]
"""Takes a benchmark whose labels are in the order taught, and the classes known after each task."""


def _by_class(benchmark: Benchmark, protocol: Protocol, ends: list[int]) -> list[TaskData]:
    names = benchmark.class_names
    return [
        TaskData(
            f"task {number}: {', '.join(names[start:end])}"[:LONGEST_NAME],
            _classes(benchmark.train, start, end),
            _classes(benchmark.test, start, end),
            names[start:end],
        )
        for number, (start, end) in enumerate(pairwise([0, *ends]), start=1)
    ]


def _by_condition(benchmark: Benchmark, protocol: Protocol, ends: list[int]) -> list[TaskData]:
    names, listed = benchmark.class_names[: ends[-1]], protocol.conditions
    splits = benchmark.train, benchmark.test
    trains, tests = (_dealt(_classes(s, 0, len(names)), len(listed)) for s in splits)
    return [
        TaskData(conditions.descriptor_of(c), conditions.under(c, a), conditions.under(c, b), names)
        for c, a, b in zip(listed, trains, tests, strict=True)
    ]


def _by_domain(benchmark: Benchmark, protocol: Protocol, ends: list[int]) -> list[TaskData]:
    return [
        _by_class(domain, protocol, ends[-1:])[0]._replace(descriptor=name)
        for name, domain in benchmark.domains.items()
    ]


SCENARIOS: dict[str, Scenario] = {
    "classes": _by_class,
    "conditions": _by_condition,
    "domains": _by_domain,
}


def thinned(
    tasks: list[TaskData], names: list[str], protocol: Protocol, seed: int
) -> list[TaskData]:
    """With the training images that `imbalance` and `shots` leave: at least one of each class."""
    if not (protocol.imbalance or protocol.shots):
        return tasks
    random = np.random.default_rng(derive_seed(seed, "thinning"))
    ranks = np.arange(len(names))
    if protocol.imbalance_ranks == "shuffled":
        random.shuffle(ranks)
    shares = (protocol.imbalance or 1.0) ** (ranks / max(len(names) - 1, 1))
    share_of, result = dict(zip(names, shares.tolist(), strict=True)), []
    for number, task in enumerate(tasks):
        kept, most = np.zeros(len(task.train), bool), protocol.shots if number else None
        for label, rows in rows_by_class(task.train.labels).items():
            size = max(int(len(rows) * share_of[task.names[label]] + 1e-9), 1)
            kept[random.permutation(rows)[:size][:most]] = True
        result.append(task._replace(train=task.train[kept]))
    return result


def _classes(images: ImageSet, start: int, end: int) -> ImageSet:
    chosen = images[(start <= images.labels) & (images.labels < end)]
    return chosen.relabelled(np.arange(end) - start)


def _dealt(images: ImageSet, hands: int) -> list[ImageSet]:
    """Each class's images, dealt out in turn."""
    hand = np.zeros(len(images), np.int64)
    for label, rows in rows_by_class(images.labels).items():
        if len(rows) < hands:
            raise SrilError(f"{hands} conditions need {hands} images or more of every class")
        hand[rows] = (label + np.arange(len(rows))) % hands
    return [images[hand == number] for number in range(hands)]
