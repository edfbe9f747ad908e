"""A benchmark, cut into tasks as a protocol says."""

from dataclasses import dataclass, replace

import numpy as np

from sril.data.benchmarks import Benchmark, class_order
from sril.data.preprocessing import Preprocessing
from sril.data.streaming import keyed_by_name
from sril.errors import SrilError, unknown
from sril.experiments.recipe import Protocol
from sril.experiments.scenarios import SCENARIOS, TaskData, thinned
from sril.methods.base import MethodSettings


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
        cls, benchmark: Benchmark, protocol: Protocol, order_number: int, seed: int = 1
    ) -> Tasks:
        if protocol.validation:
            benchmark = benchmark.on_validation(protocol.validation)
        available = benchmark.class_names
        order = _numbered(protocol.class_order, available) or class_order(
            protocol.data, len(available), order_number
        )
        listed = len(order)
        ends = protocol.task_ends(listed)
        position = np.argsort([*order, *sorted(set(range(len(available))) - set(order))])
        order = order[: ends[-1]]
        names = [available[label] for label in order]
        ordered = _relabelled(benchmark, position)
        data = SCENARIOS[protocol.scenario](ordered, protocol, ends)
        # Ranks are dealt among all the protocol's classes, so stopping early changes no task.
        whole = protocol.model_copy(update={"tasks": None}).task_ends(listed)[-1]
        data = thinned(data[: len(ends)], ordered.class_names[:whole], protocol, seed)
        # A streamed run may stop at a damaged photo, and must resume once that is mended.
        parts = benchmark.domains.values() or [benchmark]
        named = (keyed_by_name(s).relabelled(position) for p in parts for s in (p.train, p.test))
        fingerprint = "".join(images.fingerprint() for images in named)
        images = benchmark.train.fingerprint()[:16] + benchmark.test.fingerprint()[:16]
        return cls(
            data,
            order,
            names,
            ends,
            protocol.task_identity,
            len(benchmark.train),
            fingerprint,
            benchmark.preprocessing,
            images,
        )

    def planned_steps(self, settings: MethodSettings) -> list[int]:
        sizes = [len(task.train) for task in self.data]
        before = zip(sizes, np.cumsum([0, *sizes]).tolist(), [0, *self.ends], strict=False)
        return [settings.planned_steps(*counts) for counts in before]


def _numbered(listed: tuple[int | str, ...], names: list[str]) -> list[int]:
    """The labels of the classes in a `class_order`."""
    label_of, labels = {name: label for label, name in enumerate(names)}, []
    for each in listed:
        if isinstance(each, str):
            if each not in label_of:
                raise unknown("class", each, names)
        elif label_of.get(str(each), each) != each:
            raise SrilError(
                f"{each} in class_order could be the class of that name or of that number; "
                "list the names, in quotes"
            )
        elif not 0 <= each < len(names):
            raise SrilError(f"class_order has {each}, but classes go from 0 to {len(names) - 1}")
        labels.append(label_of[each] if isinstance(each, str) else each)
    if len(set(labels)) < len(labels):
        raise SrilError("a class is listed twice in class_order")
    return labels


def _relabelled(benchmark: Benchmark, position: np.ndarray) -> Benchmark:
    return replace(
        benchmark,
        train=benchmark.train.relabelled(position),
        test=benchmark.test.relabelled(position),
        class_names=[benchmark.class_names[label] for label in np.argsort(position)],
        domains={name: _relabelled(each, position) for name, each in benchmark.domains.items()},
    )
