"""One experiment: a loop of learn, save and evaluate, which resumes wherever it was stopped."""

import time
from dataclasses import dataclass
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sril import progress
from sril.data.benchmarks import Benchmark, class_order, load_benchmark, published_orders
from sril.data.images import ImageSet, key_of
from sril.errors import SrilError
from sril.experiments import machine, metrics
from sril.experiments.recipe import Protocol, Recipe, load_recipe
from sril.experiments.report import write_report
from sril.experiments.run_folder import RunFolder
from sril.files import cache_folder, write_json
from sril.learner.folder import holds_model, write_states
from sril.learner.learner import read_model
from sril.learner.model import Model
from sril.methods.base import MethodSettings
from sril.settings import Settings
from sril.training.execution import Execution, Precision
from sril.training.inference import Embedder
from sril.training.loop import Trainer


class _HowToRun(Settings):
    """Settings that change the speed and the rounding, but not the experiment."""

    precision: Precision | None = None
    compile: bool | None = None
    reuse_first_task: bool = True


def run(
    recipe: str | PathLike[str],
    method: str | None = None,
    *,
    data: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    order: int = 0,
    seed: int = 1,
    device: str | None = None,
    overrides: dict[str, Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run a built-in recipe or a TOML file, and return what `results.json` holds.

    `settings`, or `overrides`, change the recipe as `--set` does. The same call again resumes.
    """
    changes = {**(overrides or {}), **settings}
    name, loaded = Path(recipe).name.removesuffix(".toml"), load_recipe(str(recipe))
    method = method or loaded.method
    if out is None:
        mark = "-" + key_of(repr(sorted(changes.items())).encode()).hex()[:6] if changes else ""
        out = Path("runs", f"{name}-{method}-order{order}-seed{seed}{mark}")
    how = _HowToRun.parse(
        {key: changes.pop(key) for key in _HowToRun.model_fields & changes.keys()}
    )
    requested = Execution.choose(device, how.precision, how.compile)
    protocol, chosen = loaded.resolve(method, changes)
    orders = len(published_orders(protocol.data)) or 2**32
    if not 0 <= order < orders:
        raise SrilError(f"the class order must be from 0 to {orders - 1}, not {order}")
    header = {"method": method, "order": order, "seed": seed}
    identity = {**header, **protocol.model_dump(), **chosen.model_dump()}
    identity |= how.model_dump(exclude={"reuse_first_task"})
    folder = RunFolder(Path(out).expanduser(), identity)

    model = Model.new(method, chosen, seed)
    location = None if data is None else Path(data).expanduser()
    benchmark = load_benchmark(protocol.data, location, model.record.backbone.image_size)
    tasks = _Tasks.of(benchmark, protocol, order)
    chosen.require_room_for(tasks.ends[-1])
    with folder.claimed():
        folder.require_data(tasks.train.fingerprint() + tasks.test.fingerprint())
        if not folder.results.exists():
            steps = tasks.planned_steps(chosen)
            execution = _remembered(folder, requested, device, sum(steps))
            first_tasks = cache_folder("first-tasks") if how.reuse_first_task else None
            _learn_all(
                model, tasks, steps, folder, Trainer(execution, folder.checkpoints, first_tasks)
            )
            results = {
                "recipe": name,
                **header,
                "scored_on": "validation" if protocol.validation else "test",
                **metrics.summarise([task["scores"] for task in folder.log["tasks"]]),
                "published": _published(loaded, method, protocol, chosen, len(tasks.train)),
                "classes_after_task": tasks.ends,
                "class_order": tasks.order,
                "class_names": tasks.names,
                "protocol": protocol.model_dump(),
                "settings": chosen.model_dump(),
                "execution": execution.model_dump(),
                "hardware": machine.hardware(execution),
                "versions": machine.versions(),
                "timings": _timings(folder.log["tasks"]),
            }
            write_json(folder.results, results)
        results = folder.read_results()
        write_report(folder.report, results)
    progress.note(f"The results, the report and the model are in {folder.path}.")
    return results


@dataclass(frozen=True)
class _Tasks:
    """A benchmark with its classes numbered in the order they are learned."""

    train: ImageSet
    test: ImageSet
    order: list[int]
    names: list[str]
    ends: list[int]

    @classmethod
    def of(cls, benchmark: Benchmark, protocol: Protocol, order_number: int) -> "_Tasks":
        if protocol.validation:
            benchmark = benchmark.on_validation(protocol.validation)
        ends = protocol.task_ends(len(benchmark.class_names))
        order = class_order(protocol.data, len(benchmark.class_names), order_number)
        train, test = (s.relabelled(np.argsort(order)) for s in (benchmark.train, benchmark.test))
        order = order[: ends[-1]]
        return cls(train, test, order, [benchmark.class_names[label] for label in order], ends)

    def arriving(self, number: int) -> tuple[ImageSet, list[str]]:
        """A task's images, labelled by position in its class names."""
        start, end = [0, *self.ends][number : number + 2]
        images = self.train[(start <= self.train.labels) & (self.train.labels < end)]
        return images.relabelled(np.arange(end) - start), self.names[start:end]

    def planned_steps(self, settings: MethodSettings) -> list[int]:
        before = [0, *np.bincount(self.train.labels).cumsum().tolist()]
        return [
            settings.planned_steps(before[end] - before[start], before[start], start)
            for start, end in pairwise([0, *self.ends])
        ]


def _remembered(
    folder: RunFolder, requested: Execution, device: str | None, steps: int
) -> Execution:
    """The path that the run began on, since another would round differently."""
    execution = requested.model_copy(update={"compile": requested.compiles(steps)})
    if earlier := folder.log.get("execution"):
        if device is None or execution.device == earlier["device"]:
            return Execution.choose(**earlier)
        progress.warn(f"this run began on {earlier['device']}; it goes on, but not bit for bit")
    folder.log["execution"] = execution.model_dump()
    folder.write_log()
    return execution


def _learn_all(
    model: Model, tasks: _Tasks, steps: list[int], folder: RunFolder, trainer: Trainer
) -> None:
    scored = folder.log["tasks"]
    if holds_model(folder.model):
        model = read_model(folder.model)[0]
        progress.note(f"Resuming after task {model.record.tasks}.")
    learned = model.record.tasks
    expected = tasks.names[: [0, *tasks.ends][min(learned, len(tasks.ends))]]
    if learned - len(scored) not in (0, 1) or list(model.record.classes) != expected:
        raise SrilError(f"{folder.model} was changed outside this run; choose another --out")
    with progress.bar("Whole run", sum(steps), sum(steps[:learned])) as advance:
        trainer.on_steps = advance
        for number in range(len(scored), len(tasks.ends)):
            if number == model.record.tasks:
                model.learn(*tasks.arriving(number), trainer)
                write_states(folder.model, [model.state()], replaceable=None)
            folder.clear_checkpoints()
            scored.append(_evaluate(model, tasks, number, trainer.execution))
            folder.write_log()
            figures = ", ".join(f"{n} {s['overall']:.1f}%" for n, s in scored[-1]["scores"].items())
            place = f"Task {number + 1} of {len(tasks.ends)}, {tasks.ends[number]} classes"
            progress.note(f"{place}: {figures}")


@torch.no_grad()
def _evaluate(model: Model, tasks: _Tasks, number: int, execution: Execution) -> dict[str, Any]:
    started, ends = time.monotonic(), tasks.ends[: number + 1]
    images = tasks.test[tasks.test.labels < ends[-1]]
    embeddings = Embedder(model.method.encoder(), execution)(images)
    scores = {
        name: metrics.score(images.labels, classifier.labels(embeddings).numpy(), ends)
        for name, classifier in model.method.classifiers().items()
    }
    event = model.record.history[-1]
    return {
        "scores": scores,
        "learn_seconds": event["seconds"],
        "evaluate_seconds": time.monotonic() - started,
        "stages": event["stages"],
    }


def _timings(tasks: list[dict[str, Any]]) -> dict[str, Any]:
    by_task = [{key: value for key, value in task.items() if key != "scores"} for task in tasks]
    total = sum(task["learn_seconds"] + task["evaluate_seconds"] for task in tasks)
    return {"seconds": total, "tasks": by_task}


def _published(
    recipe: Recipe, method: str, protocol: Protocol, settings: MethodSettings, images: int
) -> dict[str, Any] | None:
    published = recipe.published
    if published is None:
        return None
    original = load_recipe(published.recipe)
    comparable = (
        method == original.method
        and (protocol, settings) == original.resolve(method, {})
        and images == published.training_images
    )
    return {**published.model_dump(), "comparable": comparable}
