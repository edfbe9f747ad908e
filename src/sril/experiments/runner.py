"""One experiment: a loop of learn, save and evaluate, which resumes wherever it was stopped."""

import time
from collections import defaultdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from sril import progress
from sril.data.benchmarks import load_benchmark, published_orders
from sril.data.images import key_of
from sril.errors import SrilError
from sril.experiments import machine, metrics
from sril.experiments.recipe import Protocol, Recipe, load_recipe
from sril.experiments.report import write_report
from sril.experiments.run_folder import RunFolder
from sril.experiments.tasks import Tasks
from sril.files import cache_folder, write_json
from sril.learner.folder import holds_model, write_states
from sril.learner.learner import read_model
from sril.learner.model import Model
from sril.methods.base import MethodSettings
from sril.methods.registry import MethodChoice, source_mark
from sril.methods.tasks.base import TaskMethod
from sril.settings import Settings
from sril.training.execution import Execution, Precision
from sril.training.inference import Embedder
from sril.training.loop import Trainer


class _HowToRun(Settings):
    """Settings that change the speed and the rounding, but not the experiment."""

    precision: Precision | None = None
    compile: bool | None = None
    reuse_first_task: bool = True


HOW_TO_RUN = set(_HowToRun.model_fields)


def changes_mark(changes: dict[str, Any]) -> str:
    """What keeps the default folders of runs with different `--set` apart."""
    return "-" + key_of(repr(sorted(changes.items())).encode()).hex()[:6] if changes else ""


def run(
    recipe: str | PathLike[str],
    method: MethodChoice | None = None,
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
    name, loaded = Path(recipe).name.removesuffix(".toml"), load_recipe(str(recipe), method)
    method = loaded.method_for(method, changes)
    # An edited method must not be handed the results of its earlier self.
    code = {"method_code": mark} if (mark := source_mark(method)) else {}
    if out is None:
        out = Path("runs", f"{name}-{method}-order{order}-seed{seed}{changes_mark(changes | code)}")
    how = _HowToRun.parse({key: changes.pop(key) for key in HOW_TO_RUN & changes.keys()})
    requested = Execution.choose(device, how.precision, how.compile)
    protocol, chosen = loaded.resolve(method, changes)
    orders = len(published_orders(protocol.data)) or 2**32
    if not 0 <= order < orders:
        raise SrilError(f"the class order must be from 0 to {orders - 1}, not {order}")
    header = {"method": method, "order": order, "seed": seed}
    identity = {**header, **code, **protocol.model_dump(), **chosen.model_dump()}
    identity |= how.model_dump(exclude={"reuse_first_task"})
    folder = RunFolder(Path(out).expanduser(), identity)

    model = Model.new(method, chosen, seed)
    location = None if data is None else Path(data).expanduser()
    benchmark = load_benchmark(protocol.data, location, model.record.backbone.image_size)
    tasks = Tasks.of(benchmark, protocol, order)
    chosen.require_room_for(tasks.ends[-1])
    with folder.claimed():
        folder.require_data(tasks.fingerprint)
        if not folder.results.exists():
            steps = tasks.planned_steps(chosen)
            execution = _remembered(folder, requested, device, sum(steps))
            first_tasks = cache_folder("first-tasks") if how.reuse_first_task else None
            model = _learn_all(
                model, tasks, steps, folder, Trainer(execution, folder.checkpoints, first_tasks)
            )
            results = {
                "recipe": name,
                **header,
                "scored_on": "validation" if protocol.validation else "test",
                **metrics.summarise([task["scores"] for task in folder.log["tasks"]]),
                "published": _published(loaded, method, protocol, chosen, tasks.training_images),
                "task_identity": protocol.task_identity,
                **_by_task(model),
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
    model: Model, tasks: Tasks, steps: list[int], folder: RunFolder, trainer: Trainer
) -> Model:
    scored = folder.log["tasks"]
    if holds_model(folder.model):
        model = read_model(folder.model)[0]
        progress.note(f"Resuming after task {model.record.tasks}.")
    learned = model.record.tasks
    by_task = model.method.needs_identity
    names = [name for lesson in tasks.lessons[:learned] for name in lesson.names]
    expected = names if by_task else list(dict.fromkeys(names))
    if learned - len(scored) not in (0, 1) or list(model.record.classes) != expected:
        raise SrilError(f"{folder.model} was changed outside this run; choose another --out")
    with progress.bar("Whole run", sum(steps), sum(steps[:learned])) as advance:
        trainer.on_steps = advance
        for number in range(len(scored), len(tasks.ends)):
            if number == model.record.tasks:
                descriptor, train, _, taught = tasks.lessons[number]
                model.learn(train, taught, trainer, descriptor if by_task else None)
                write_states(folder.model, [model.state()], replaceable=None)
            folder.clear_checkpoints()
            scored.append(_evaluate(model, tasks, number, trainer.execution))
            folder.write_log()
            figures = ", ".join(f"{n} {s['overall']:.1f}%" for n, s in scored[-1]["scores"].items())
            place = f"Task {number + 1} of {len(tasks.ends)}, {tasks.ends[number]} classes"
            progress.note(f"{place}: {figures}")
    return model


@torch.no_grad()
def _evaluate(model: Model, tasks: Tasks, number: int, execution: Execution) -> dict[str, Any]:
    started, right = time.monotonic(), defaultdict(list)
    for index, lesson in enumerate(tasks.lessons[: number + 1]):
        if index == 0 or model.method.needs_identity:
            view = model.view(index if model.method.needs_identity else None)
            scored = [(Embedder(view.encoder, execution), view.classifiers)]
            for name, (encoder, classifier) in model.method.also_scored().items():
                scored.append((Embedder(encoder, execution), {name: classifier}))
            column_of = {name: column for column, name in enumerate(view.classes)}
        columns = torch.tensor([column_of[name] for name in lesson.names])
        for embedder, classifiers in scored:
            embeddings = embedder(lesson.test)
            for name, classifier in classifiers.items():
                predicted = classifier.labels(embeddings, columns if tasks.task_identity else None)
                right[name].append((predicted == columns[lesson.test.labels]).numpy())
    scores = {name: metrics.score(each, tasks.task_identity) for name, each in right.items()}
    event = model.record.history[-1]
    return {
        "scores": scores,
        "learn_seconds": event["seconds"],
        "evaluate_seconds": time.monotonic() - started,
        "stages": event["stages"],
    }


def _by_task(model: Model) -> dict[str, Any]:
    method = model.method
    if not isinstance(method, TaskMethod):
        return {}
    shared, per_task = method.parameter_counts()
    inhibits = method.settings.task_layers and method.settings.inhibition
    return {
        "descriptors": [task.descriptor for task in model.record.known_tasks],
        "parameters": {"shared": shared, "per_task": per_task},
        "channel_gains": method.channel_gains.double().round(decimals=3).tolist()
        if inhibits
        else [],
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
