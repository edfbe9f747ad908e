"""What every verb of a learner stands on: all-or-nothing updates, undo, saving and threads."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import wraps
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple, cast

from sril.data.names import class_name
from sril.data.uploads import remove_uploads
from sril.errors import SrilError, unknown
from sril.learner import descriptors, folder
from sril.learner.curation.likeness import Explainer
from sril.learner.model import Model
from sril.learner.prediction import TorchPredictor
from sril.learner.state import Record, State, tensors_of
from sril.learner.tensor_files import TensorFiles
from sril.learner.wiring import wiring_of
from sril.runtime.index import is_archived
from sril.training.execution import Execution

UNDO_DEPTH = 3
AnyPath = str | PathLike[str]


def exclusive[Verb: Callable[..., Any]](verb: Verb) -> Verb:
    """The verb waits for any other thread that is reading or changing the model."""

    @wraps(verb)
    def locked(learner: ModelKeeper, /, *arguments: Any, **options: Any) -> Any:
        with learner._lock:
            return verb(learner, *arguments, **options)

    return cast(Verb, locked)


class _Published(NamedTuple):
    """The last finished state, which answers predictions while another thread makes the next."""

    record: Record
    predictors: dict[int | None, TorchPredictor]
    """By task, each made on first use."""
    explainers: list[Explainer]
    """Empty until one is needed."""
    revision: str | None = None


class ModelKeeper:
    """Holds a model, the states before it, and the predictors made from it."""

    _published: _Published

    def _adopt(
        self, model: Model, execution: Execution, precision: str | None, files: TensorFiles
    ) -> None:
        self._model = model
        self._execution = execution
        self._chosen_precision = None if precision in (None, "auto") else execution.precision
        self._files = files
        self._earlier: list[State] = []
        self._revisions: set[str] = set()
        self._folder: Path | None = None
        self._forgotten: set[bytes] = set()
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

    @exclusive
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
            "stored_paths": sum(map(bool, self._model.taught.path_list())),
            "threshold_photos": len(self._model.checks),
            "threshold": record.threshold and record.threshold.model_dump(),
            "trained_weights": method.trains_weights,
            "calibration": record.calibration.model_dump(),
            "undo_steps": len(self._earlier),
            "settings": dict(record.settings),
            "history": [dict(event) for event in record.history],
        }

    @exclusive
    def undo(self) -> None:
        """Go back to before the last `learn`, `rename`, `merge` or `threshold`."""
        if not self._earlier:
            raise SrilError(
                f"there is nothing to undo; a model keeps its last {UNDO_DEPTH} updates, "
                "and `forget` clears them"
            )
        tensors = self._earlier[0].tensors
        self._files.verify(tensor for name, tensor in tensors.items() if not is_archived(name))
        self._model.restore(self._earlier.pop(0))
        self._publish()

    @exclusive
    def save(self, path: AnyPath, *, overwrite: bool = False) -> None:
        """Write the model folder, all or nothing.

        A model there that this learner did not load or save is replaced only with `overwrite`.
        """
        self._require_classes()
        states = [self._model.state(), *self._earlier]
        replaceable = None if overwrite else self._revisions
        place = Path(path).expanduser()
        summary = {"info": self.info(), "wiring": wiring_of(self._model)}
        revision = folder.write_states(place, states, replaceable, self._files, summary)
        self._folder = place.absolute()
        if self._forgotten:
            remove_uploads(place, self._forgotten - set(self._model.taught.key_list()))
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
        self._model.record, self._published = record, _Published(record, {}, [])

    @contextmanager
    def _archive_in_use(self) -> Iterator[None]:
        """A loaded model's stored embeddings are checked only when needed, and beside the work."""
        archived = [tensor for name, tensor in tensors_of(self._model).items() if is_archived(name)]
        with ThreadPoolExecutor(1) as pool:
            checking = pool.submit(self._files.verify, archived)
            try:
                yield
            finally:  # Damage is the true cause of any other error.
                checking.result()

    def _predictor(self, task: str | None) -> TorchPredictor:
        self._require_classes()
        record, predictors, *_ = self._published
        if predictor := predictors.get(descriptors.find(record, task, may_be_new=False)):
            return predictor
        with self._lock:
            index, predictors = self._model.find_task(task), self._published.predictors
            if index not in predictors:
                predictors.clear()  # Each holds a copy of the network.
                predictors[index] = TorchPredictor(self._model.view(index), self._execution)
            return predictors[index]

    def _require_no_tasks(self, verb: str) -> None:
        if self._model.method.needs_identity:
            method = self._model.record.method
            raise SrilError(
                f"{verb} needs what the method {method}, which works by task, does not keep; "
                "make a model with the default method for each task"
            )

    def _require_classes(self) -> None:
        if not self.classes:
            raise SrilError("this learner knows no classes yet; call learn() first")

    def _labels_named(self, label: Any, task: int | None = None) -> set[int]:
        name, model = class_name(label), self._model
        labels = {each for each in model.labels_in(task) if model.record.classes[each] == name}
        if not labels:
            raise unknown("class", name, model.classes_in(task))
        return labels
