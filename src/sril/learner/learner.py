"""The public `Learner`: the verbs, with undo and all-or-nothing updates."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple, TypeVar, cast

from sril.data import sources
from sril.data.loading import decoded_chunks, load_new
from sril.data.names import class_name, require_distinct
from sril.errors import SrilError, count, first_line, unknown
from sril.learner import descriptors, folder
from sril.learner.evaluation import Evaluation, evaluate
from sril.learner.inventory import Inventory, inventoried
from sril.learner.model import Model
from sril.learner.prediction import TorchPredictor
from sril.learner.state import Record, State, tensors_of
from sril.learner.tensor_files import TensorFiles, is_archived
from sril.learner.verdict import Verdict
from sril.methods.registry import DEFAULT_FOR_PHOTOS, MethodChoice, choose_method
from sril.methods.resolver import resolve_settings
from sril.runtime.index import damaged
from sril.runtime.predictions import Prediction
from sril.training.execution import Execution
from sril.training.loop import Trainer

UNDO_DEPTH = 3
AnyPath = str | PathLike[str]
_Verb = TypeVar("_Verb", bound=Callable[..., Any])


def _exclusive(verb: _Verb) -> _Verb:
    """The verb waits for any other thread that is reading or changing the model."""

    @wraps(verb)
    def locked(learner: "Learner", /, *arguments: Any, **options: Any) -> Any:
        with learner._lock:
            return verb(learner, *arguments, **options)

    return cast(_Verb, locked)


class _Published(NamedTuple):
    """The last finished state, which answers predictions while another thread makes the next."""

    record: Record
    predictors: dict[int | None, TorchPredictor]
    """By task, each made on first use."""
    revision: str | None = None


class Learner:
    """An image classifier that can be taught more at any time.

    `settings` are the method's own, such as `image_size` or `epochs`. `device`, `precision` and
    `compile` default to the fastest that this machine offers. A `precision` that you give is saved
    with the model. Threads may share a learner.
    """

    _published: _Published

    def __init__(
        self,
        method: MethodChoice = DEFAULT_FOR_PHOTOS,
        backbone: AnyPath | None = None,
        *,
        seed: int = 1,
        device: str | None = None,
        precision: str | None = None,
        compile: bool | None = None,
        **settings: Any,
    ) -> None:
        execution = Execution.choose(device, precision, compile)
        settings["backbone"] = backbone
        for key in ("backbone", "weights"):
            if (location := settings.pop(key, None)) is not None:
                settings[key] = str(location)
        name = choose_method(method)
        model = Model.new(name, resolve_settings(name, settings), seed)
        self._adopt(model, execution, precision, TensorFiles())

    def _adopt(
        self, model: Model, execution: Execution, precision: str | None, files: TensorFiles
    ) -> None:
        self._model = model
        self._execution = execution
        self._chosen_precision = None if precision in (None, "auto") else execution.precision
        self._files = files
        self._earlier: list[State] = []
        self._revisions: set[str] = set()
        self._lock = RLock()
        self._publish()

    def __getstate__(self) -> dict[str, Any]:
        """For `copy` and `pickle`, which can take neither a lock nor a mapped file."""
        with self._lock:
            states = [self._model.state(), *self._earlier]
            self._files.verify(tensor for state in states for tensor in state.tensors.values())
            unshared = ("_lock", "_files", "_published")
            return {name: value for name, value in vars(self).items() if name not in unshared}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=RLock(), _files=TensorFiles())
        self._publish()

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(self._published.record.classes))

    @property
    def tasks(self) -> list[str]:
        """The descriptors taught, if the method works by task."""
        return [task.descriptor for task in self._published.record.known_tasks]

    @property
    def revision(self) -> str | None:
        """That of the folder last loaded or saved, or None if the model has changed since."""
        return self._published.revision

    @_exclusive
    def classes_of(self, task: str | None) -> list[str]:
        """The classes that `predict` chooses among."""
        return self._model.classes_in(self._model.find_task(task))

    @_exclusive
    def learn(
        self,
        photos: Any,
        labels: Any = None,
        *,
        task: str | None = None,
        max_drop: float | None = None,
        skip_bad: bool = False,
        class_level: int | None = None,
        dry_run: bool = False,
        on_inventory: Callable[[Inventory], None] | None = None,
    ) -> Verdict:
        """Learn from a folder of class folders, a CSV, a data set, or images and their labels.

        `task` describes them in words, for `alice` and the other methods that work by task.
        Raises `SrilError`, and changes nothing, if a photo cannot be used (unless `skip_bad`) or
        if the old classes would lose more than `max_drop` points of accuracy.
        `class_level` says which level of nested folders holds the classes, counting from 1.
        `on_inventory` is told what was found before learning begins, and a `dry_run` stops there.
        """
        if max_drop is not None and not 0 <= max_drop <= 100:
            raise SrilError(f"max_drop is in points of accuracy, 0 to 100, not {max_drop}")
        model = self._model
        index = model.find_task(task, may_be_new=True)
        found = sources.labelled(photos, labels, "train", set(self.classes), class_level)
        known, inventories = set(model.classes_in(index)), list[Inventory]()
        if dry_run:
            return Verdict(inventory=Inventory.of(found, known), dry_run=True)

        def report(inventory: Inventory) -> None:
            inventories.append(inventory)
            if on_inventory:
                on_inventory(inventory)

        found = inventoried(found, known, report)
        side, preprocessing = model.record.backbone.image_size, model.record.preprocessing
        loaded = load_new(found, side, model.class_of_each_photo(index), skip_bad, preprocessing)
        verdict = Verdict()
        if len(loaded.images):
            self._verify_archive()
            with self._update():
                trainer = Trainer(self._execution)
                verdict = model.learn(loaded.images, loaded.class_names, trainer, task)
                if max_drop is not None:
                    verdict.require_drop_at_most(max_drop)
        elif not loaded.repeats:
            raise SrilError("there are no usable photos to learn from")
        skipped = list(loaded.problems)
        return replace(verdict, repeats=loaded.repeats, skipped=skipped, inventory=inventories[0])

    def predict(self, images: Any, top: int = 5, *, task: str | None = None) -> list[Prediction]:
        """One prediction for each path, PIL image or array; a folder gives one for each photo."""
        return list(self.predict_each(images, top, task=task))

    def predict_each(
        self, images: Any, top: int = 5, *, task: str | None = None
    ) -> Iterator[Prediction]:
        """As `predict`, yielding predictions as they are made."""
        return self._predictor(task).predict(sources.unlabelled(images), top)

    def evaluate(
        self,
        photos: Any,
        labels: Any = None,
        *,
        task: str | None = None,
        skip_bad: bool = False,
        report: AnyPath | None = None,
        class_level: int | None = None,
    ) -> Evaluation:
        """Measure accuracy on labelled photos. `report` names an HTML page of the confusions."""
        with self._lock:
            predictor, known = self._predictor(task), set(self.classes)
            taught = self._model.class_of_each_photo()
        found = sources.labelled(photos, labels, "test", known, class_level)
        page = None if report is None else Path(report).expanduser()
        return evaluate(predictor, found, taught, skip_bad, page)

    @_exclusive
    def info(self) -> dict[str, Any]:
        record, method = self._model.record, self._model.method
        per_class = Counter(record.classes[label] for label in self._model.taught.labels.tolist())
        return {
            "method": record.method,
            "backbone": method.settings.backbone,
            "image_size": record.backbone.image_size,
            "preprocessing": record.preprocessing.model_dump(),
            "precision": record.precision,
            "seed": record.seed,
            "classes": self.classes,
            "photos_per_class": {name: per_class[name] for name in self.classes},
            "tasks": [
                {**task.model_dump(), "classes": self._model.classes_in(index)}
                for index, task in enumerate(record.known_tasks)
            ],
            "stored_images": method.stored_images,
            "stored_embeddings": method.stored_embeddings,
            "uncounted_buffers": list(method.uncounted_buffers()),
            "trained_weights": method.trains_weights,
            "calibration": record.calibration.model_dump(),
            "undo_steps": len(self._earlier),
            "settings": dict(record.settings),
            "history": [dict(event) for event in record.history],
        }

    @_exclusive
    def forget(
        self, *classes: Any, photos: Iterable[Any] | AnyPath | None = None, task: str | None = None
    ) -> str:
        """Remove classes or single photos for good, and with them the undo history.

        With `task`, classes go from that task alone, and naming nothing removes all of it.
        Returns a summary, which says whether trained weights still carry a trace of them.
        """
        listed = [
            c for item in classes for c in (item if isinstance(item, list | tuple) else [item])
        ]
        index = None if task is None else self._model.find_task(task)
        labels = {label for name in listed for label in self._labels_named(name, index)}
        keys = set() if photos is None else self._keys_of(photos, self._model.class_of_each_photo())
        if not labels and not keys:
            # A list that happens to be empty must not take the whole task with it.
            if index is None or classes or photos is not None:
                raise SrilError("name a class or a photo to forget")
            labels = set(self._model.labels_in(index))
        self._verify_archive()
        with self._update():
            gone, emptied = self._model.forget(labels, keys, Trainer(self._execution))
        self._earlier.clear()
        self._files.keep_only([self._model.state().tensors])
        trace = (
            "The trained weights still carry a trace of them; only a new model is free of it."
            if self._model.method.trains_weights
            else "Nothing computed from them remains."
        )
        what = f"{count(gone, 'photo')} and {count(emptied, 'class')}"
        return f"Forgot {what}, and cleared the undo history. {trace}"

    @_exclusive
    def rename(self, old: Any, new: Any, *, task: str | None = None) -> None:
        """In every task that has the class, unless `task` names one."""
        index, new = None if task is None else self._model.find_task(task), class_name(new)
        renamed = self._labels_named(old, index)
        if new in self._model.classes_in(index):
            raise SrilError(f"there is already a class {new!r}")
        names = enumerate(self._model.record.classes)
        classes = tuple(new if label in renamed else name for label, name in names)
        require_distinct(classes)
        with self._update():
            self._model.note("rename", {"classes": classes})

    @_exclusive
    def undo(self) -> None:
        """Go back to before the last `learn` or `rename`."""
        if not self._earlier:
            raise SrilError(
                f"there is nothing to undo; a model keeps its last {UNDO_DEPTH} updates, "
                "and `forget` clears them"
            )
        tensors = self._earlier[0].tensors
        self._files.verify(tensor for name, tensor in tensors.items() if not is_archived(name))
        self._model.restore(self._earlier.pop(0))
        self._publish()

    @_exclusive
    def export(self, path: AnyPath, *, task: str | None = None) -> None:
        """Write a self-contained ONNX file, checked against PyTorch in ONNX Runtime."""
        from sril.learner.export import export_onnx

        self._require_classes()
        view = self._model.view(self._model.find_task(task))
        export_onnx(view, self._model.record, self.revision, Path(path).expanduser())

    @_exclusive
    def save(self, path: AnyPath, *, overwrite: bool = False) -> None:
        """Write the model folder, all or nothing.

        A model there that this learner did not load or save is replaced only with `overwrite`.
        """
        self._require_classes()
        states = [self._model.state(), *self._earlier]
        replaceable = None if overwrite else self._revisions
        place = Path(path).expanduser()
        revision = folder.write_states(place, states, replaceable, self._files)
        self._revisions.add(revision)
        self._published = self._published._replace(revision=revision)

    @contextmanager
    def _update(self) -> Iterator[None]:
        before = self._model.state()
        try:
            yield
        except BaseException:
            self._model.restore(before)
            raise
        if before.record.classes:
            self._earlier = [before, *self._earlier][:UNDO_DEPTH]
        self._publish()

    def _publish(self) -> None:
        record = self._model.record.model_copy(update={"precision": self._chosen_precision})
        self._model.record, self._published = record, _Published(record, {})

    def _verify_archive(self) -> None:
        """A loaded model's stored embeddings are read, and checked, only when they are needed."""
        tensors = tensors_of(self._model)
        self._files.verify(tensor for name, tensor in tensors.items() if is_archived(name))

    def _predictor(self, task: str | None) -> TorchPredictor:
        self._require_classes()
        record, predictors, _ = self._published
        if predictor := predictors.get(descriptors.find(record, task, may_be_new=False)):
            return predictor
        with self._lock:
            index, predictors = self._model.find_task(task), self._published.predictors
            if index not in predictors:
                predictors.clear()  # Each holds a copy of the network.
                predictors[index] = TorchPredictor(self._model.view(index), self._execution)
            return predictors[index]

    def _require_classes(self) -> None:
        if not self.classes:
            raise SrilError("this learner knows no classes yet; call learn() first")

    def _labels_named(self, label: Any, task: int | None) -> set[int]:
        name, model = class_name(label), self._model
        labels = {each for each in model.labels_in(task) if model.record.classes[each] == name}
        if not labels:
            raise unknown("class", name, model.classes_in(task))
        return labels

    def _keys_of(self, photos: Any, taught: dict[bytes, str]) -> set[bytes]:
        keys = set()
        for chunk in decoded_chunks(sources.unlabelled(photos), 1, "Reading photos", taught):
            for photo, key, _, problem, _ in chunk:
                if key not in taught:
                    advice = "was never taught to this model; give the very file that was"
                    raise SrilError(problem or f"{photo.name} {advice}")
                keys.add(key)
        return keys


def load(
    path: AnyPath,
    *,
    device: str | None = None,
    precision: str | None = None,
    compile: bool | None = None,
) -> Learner:
    """Open a model folder. `precision` replaces the one saved with it, and "auto" clears that."""
    files = TensorFiles()
    model, earlier, revision = read_model(Path(path).expanduser(), files)
    precision = precision or model.record.precision
    learner = Learner.__new__(Learner)
    learner._adopt(model, Execution.choose(device, precision, compile), precision, files)
    learner._earlier, learner._revisions = earlier, {revision}
    learner._published = learner._published._replace(revision=revision)
    return learner


def read_model(path: Path, files: TensorFiles | None = None) -> tuple[Model, list[State], str]:
    """The model in a folder, the states before it, and its revision.

    A caller that gives `files` must `verify` archived and earlier tensors before it uses them.
    """
    known = files or TensorFiles()
    (current, *earlier), revision = folder.read_states(path, known)
    if files is None:
        known.verify(tensor for state in (current, *earlier) for tensor in state.tensors.values())
    try:
        return Model.from_state(current), earlier, revision
    except ValueError as error:
        raise damaged(path, first_line(error)) from None
