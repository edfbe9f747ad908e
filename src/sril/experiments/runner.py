"""One experiment: a loop of learn, save and evaluate, which resumes wherever it was stopped."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from sril import progress
from sril.data.benchmarks import OwnData, load_benchmark
from sril.data.preprocessing import Preprocessing
from sril.errors import SrilError
from sril.experiments.analysis import Drift
from sril.experiments.boards import board, require_tensorboard
from sril.experiments.experiment import Experiment
from sril.experiments.online import EvenIntervals
from sril.experiments.report import write_report
from sril.experiments.results import results_of, task_figures
from sril.experiments.run_folder import RunFolder
from sril.experiments.scoring import Scorer
from sril.experiments.stored_embeddings import StoringTrainer, may_store_embeddings
from sril.experiments.tasks import Tasks
from sril.files import cache_folder, write_json
from sril.learner.folder import holds_model, write_states
from sril.learner.learner import read_model
from sril.learner.model import Model
from sril.methods.registry import MethodChoice
from sril.networks.own_backbone import register_network
from sril.training import ranks
from sril.training.checkpoints import seconds_checkpointed
from sril.training.execution import Execution
from sril.training.loop import Trainer

Callback = Callable[[dict[str, float]], object]


def run(
    recipe: str | PathLike[str],
    method: MethodChoice | None = None,
    *,
    data: str | PathLike[str] | tuple[Any, Any] | None = None,
    out: str | PathLike[str] | None = None,
    order: int | None = None,
    seed: int = 1,
    device: str | None = None,
    on_task_end: Callback | None = None,
    overrides: dict[str, Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Run a built-in recipe or a TOML file, and return what `results.json` holds.

    `settings`, or `overrides`, change the recipe as `--set` does. The same call again resumes.
    `data` may be a training and a test data set, and `backbone` a function that builds a network.
    `on_task_end` is given each task's figures, once they are saved.
    """
    changes, location = {**(overrides or {}), **settings}, _location(data)
    if isinstance(location, OwnData):
        changes["data"] = "folders"  # Whichever data set the recipe names, these are other images.
    if callable(changes.get("backbone")):
        changes["backbone"] = register_network(changes["backbone"])
    experiment = Experiment.of(str(recipe), method, order, seed, changes)
    experiment.require_order()
    how = experiment.how
    if how.tensorboard:
        require_tensorboard()
    if ranks.launched() and device in (None, "auto", "cuda") and torch.cuda.is_available():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    path = Path(out or Path("runs", experiment.folder_name)).expanduser()
    # A run that has begun goes on even where nothing can compile.
    compile = None if (path / "run.json").exists() else how.compile
    requested = Execution.choose(device, how.precision, compile)
    with ranks.joined(requested.place), ExitStack() as stack:
        if ranks.own():  # Only the leader's folder is kept, so the machines need share none.
            path = Path(stack.enter_context(TemporaryDirectory(dir=cache_folder("scratch"))))
        folder = RunFolder(path, experiment.identity)
        results = _run_in(folder, experiment, location, requested, device, on_task_end)
    progress.note(f"The results, the report and the model are in {path}.")
    return results


def _location(data: Any) -> Path | OwnData | None:
    if isinstance(data, tuple | list) and len(data) == 2:
        return OwnData(*data)
    if data is None or isinstance(data, str | PathLike):
        return None if data is None else Path(data).expanduser()
    raise SrilError("data must be a path, or a pair: (training set, test set)")


def _run_in(
    folder: RunFolder,
    experiment: Experiment,
    data: Path | OwnData | None,
    requested: Execution,
    device: str | None,
    on_task_end: Callback | None,
) -> dict[str, Any]:
    protocol, chosen, how = experiment.protocol, experiment.settings, experiment.how
    model = Model.new(experiment.method, chosen, experiment.seed, None, experiment.make_backbone)
    if ranks.count() > 1:
        _require_divisible(model)
    side = model.record.backbone.image_size
    colours = folder.log["colours"]
    benchmark = load_benchmark(
        protocol.data,
        data,
        side,
        protocol.stream,
        colours,
        protocol.class_level,
        protocol.domains,
        protocol.bicubic_crop,
    )
    tasks = Tasks.of(benchmark, protocol, experiment.order, experiment.seed)
    chosen.require_room_for(tasks.ends[-1])
    chosen.require_room_for_tasks(len(tasks.ends))
    kept = {"preprocessing": tasks.preprocessing, "precision": how.precision}
    model.record = model.record.model_copy(update=kept)
    initial_weights = experiment.initial_weights()
    with folder.claimed():
        if folder.results.exists():
            folder.require_inputs(tasks, initial_weights, learned=len(tasks.data))
            progress.note("This run had finished, so it was not run again.")
            if "unrecorded" in folder.log and holds_model(folder.model):
                _record_framing(folder, tasks)
        else:
            saved = read_model(folder.model)[0] if holds_model(folder.model) else None
            folder.require_inputs(tasks, initial_weights, saved.record.tasks if saved else 0)
            steps = tasks.planned_steps(chosen)
            execution = _execution(folder, experiment, requested, device, sum(steps))
            shares = experiment.shares_first_task and ranks.count() == 1
            first_tasks = _first_tasks(tasks.preprocessing) if shares else None
            with board(folder.tensorboard if how.tensorboard else None) as plot:
                trainer = Trainer(
                    execution, folder.checkpoints, first_tasks, keeps_curves=True, plot=plot
                )
                if protocol.online:
                    trainer.online = EvenIntervals(tasks, steps, protocol.measurements, execution)
                if how.reuse_embeddings and ranks.count() == 1 and may_store_embeddings(model):
                    trainer = StoringTrainer(**vars(trainer), preprocessing=tasks.preprocessing)
                model = _learn_all(
                    model,
                    saved,
                    tasks,
                    steps,
                    folder,
                    trainer,
                    protocol.keep_models,
                    None if ranks.own() else on_task_end,
                )
            logged = folder.log["tasks"]
            write_json(
                folder.results,
                results_of(experiment, model, tasks, logged, execution, initial_weights),
            )
            folder.first_backbone.unlink(missing_ok=True)
        if protocol.keep_models and not (folder.models / "1").exists():
            progress.warn("this run began without keep_models; to keep all, choose another --out")
        results = folder.read_results()
        write_report(folder.report, results)
    return results


def _require_divisible(model: Model) -> None:
    if model.method.needs_identity:
        raise SrilError(f"{model.record.method} runs in one process; start it without torchrun")
    if (size := getattr(model.method.settings, "batch_size", 0)) % ranks.count():
        raise SrilError(f"batch_size = {size} does not divide among {ranks.count()} processes")


def _first_tasks(preprocessing: Preprocessing) -> Path:
    """A folder for each preprocessing, since a photo's key is the same under all of them."""
    return cache_folder(f"first-tasks/{preprocessing.framing}-{preprocessing.colours}")


def _execution(
    folder: RunFolder, experiment: Experiment, best: Execution, device: str | None, steps: int
) -> Execution:
    """The path that the run began on, as far as this machine has it: others round differently."""
    how, began = experiment.how, folder.log.get("execution")
    place = best.device
    if began and device is None:
        with suppress(SrilError):
            place = Execution.choose(began["device"]).device
    here = Execution.choose(place, how.precision)
    precision, compiles = (
        here.precision,
        here.compiles(steps) if how.compile is None else how.compile,
    )
    if began and here.place.type == torch.device(began["device"]).type:  # Any of the GPUs.
        precision = "float32" if began["precision"] == "float32" else here.precision
        compiles = began["compile"]
    execution = Execution(
        device=place, precision=precision, compile=compiles and here.compile is not False
    )
    if began and _rounding(Execution.parse(began)) != _rounding(execution):
        progress.warn(
            f"this run began {_rounding(Execution.parse(began))}; "
            f"it goes on {_rounding(execution)}, so not bit for bit"
        )
    folder.log["execution"] = execution.model_dump()
    folder.write_log()
    return execution


def _rounding(execution: Execution) -> str:
    step = "compiled" if execution.compile else "uncompiled"
    return f"{step} on {execution.place.type} in {execution.precision}"


def _record_framing(folder: RunFolder, tasks: Tasks) -> None:
    """A format 1 model does not say that its run cropped. One changed since is left alone."""
    if tasks.preprocessing.framing == "stretch":
        return
    model, undo_states, _ = read_model(folder.model)
    if model.record.preprocessing != tasks.preprocessing and not undo_states:
        model.record = model.record.model_copy(update={"preprocessing": tasks.preprocessing})
        write_states(folder.model, [model.state()], replaceable=None)
        progress.note("Its model now crops photos as the run did.")


def _add_seconds(model: Model, seconds: float) -> None:
    *earlier, last = model.record.history
    history = (*earlier, {**last, "seconds": last["seconds"] + seconds})
    model.record = model.record.model_copy(update={"history": history})


def _learn_all(
    model: Model,
    saved: Model | None,
    tasks: Tasks,
    steps: list[int],
    folder: RunFolder,
    trainer: Trainer,
    keep_models: bool,
    on_task_end: Callback | None,
) -> Model:
    scored, score, drift = folder.log["tasks"], Scorer(tasks, trainer), None
    if (untrained := model.method.trained_backbone()) and not model.method.needs_identity:
        test, largest = tasks.data[0].test, model.method.settings.largest_batch
        drift = Drift(untrained, folder.first_backbone, test, trainer.execution, largest)
    if saved:
        saved.record = saved.record.model_copy(update={"preprocessing": tasks.preprocessing})
        model = saved
        progress.note(f"Resuming after task {model.record.tasks}.")
    learned = model.record.tasks
    by_task = model.method.needs_identity
    names = [name for task in tasks.data[:learned] for name in task.names]
    expected = names if by_task else list(dict.fromkeys(names))
    if learned - len(scored) not in (0, 1) or list(model.record.classes) != expected:
        raise SrilError(f"{folder.model} was changed outside this run; choose another --out")
    with progress.bar("Whole run", sum(steps), sum(steps[:learned])) as advance:
        trainer.on_steps = advance
        for number in range(len(scored), len(tasks.ends)):
            if number == model.record.tasks:
                descriptor, train, _, taught = tasks.data[number]
                before_stop = seconds_checkpointed(folder.checkpoints, number)
                model.learn(train, taught, trainer, descriptor if by_task else None)
                _add_seconds(model, before_stop)
                write_states(folder.model, [model.state()], replaceable=None)
            if keep_models:
                write_states(folder.models / str(number + 1), [model.state()], replaceable=None)
            folder.clear_checkpoints()
            if drift and (backbone := model.method.trained_backbone()):
                is_last = number + 1 == len(tasks.ends)
                folder.add_analysis(drift.measure(backbone, number, is_last))
            entry, predictions = score(model)
            folder.write_predictions(number + 1, predictions)
            scored.append(entry)
            folder.write_log()
            overall = {name: score["overall"] for name, score in scored[-1]["scores"].items()}
            if trainer.plot:
                trainer.plot("Accuracy", number + 1, overall)
            figures = ", ".join(f"{name} {accuracy:.1f}%" for name, accuracy in overall.items())
            place = f"Task {number + 1} of {len(tasks.ends)}, {tasks.ends[number]} classes"
            progress.note(f"{place}: {figures}")
            if on_task_end:
                on_task_end(task_figures(scored, tasks))
    return model
