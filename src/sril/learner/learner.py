"""The public `Learner`: teaching, predicting and forgetting."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sril.data import sources
from sril.data.loading import Relabelling, decoded_chunks, load_new
from sril.data.names import class_name, require_distinct
from sril.data.places import recorded_path
from sril.data.problems import Problems
from sril.data.uploads import uploaded_photos
from sril.errors import SrilError, count, first_line
from sril.learner import folder
from sril.learner.curation import rebuilding
from sril.learner.curation.rebuilding import Rebuilt
from sril.learner.curation.verbs import Curator, flattened
from sril.learner.evaluation import Evaluation, evaluate
from sril.learner.inventory import Inventory, inventoried
from sril.learner.keeper import AnyPath, exclusive
from sril.learner.ledger import Ledger
from sril.learner.model import Model
from sril.learner.prediction import TorchPredictor
from sril.learner.state import State
from sril.learner.tables import Table
from sril.learner.tensor_files import TensorFiles
from sril.learner.verdict import Verdict
from sril.methods.registry import DEFAULT_FOR_PHOTOS, MethodChoice, choose_for_photos
from sril.methods.resolver import resolve_settings
from sril.networks.catalogue import photo_backbone
from sril.networks.own_backbone import MakeNetwork, register_network
from sril.runtime.index import damaged
from sril.runtime.predictions import Prediction
from sril.training.execution import Execution
from sril.training.loop import Trainer

if TYPE_CHECKING:
    from sril.learner.export import Int8Changes


class Learner(Curator):
    """An image classifier that can be taught more at any time.

    `settings` are the method's own, such as `image_size` or `epochs`. `device`, `precision` and
    `compile` default to the fastest that this machine offers. A `precision` that you give is saved
    with the model. Threads may share a learner.
    """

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
        name = choose_for_photos(method, settings)
        model = Model.new(name, resolve_settings(name, settings), seed, None, photo_backbone)
        self._adopt(model, execution, precision, TensorFiles())

    @exclusive
    def classes_of(self, task: str | None) -> list[str]:
        """The classes that `predict` chooses among."""
        return self._model.classes_in(self._model.find_task(task))

    @exclusive
    def learn(
        self,
        photos: Any,
        labels: Any = None,
        *,
        task: str | None = None,
        max_drop: float | None = None,
        skip_bad: bool = False,
        relabel: bool = False,
        class_level: int | None = None,
        dry_run: bool = False,
        on_inventory: Callable[[Inventory], None] | None = None,
    ) -> Verdict:
        """Learn from a folder of class folders, a CSV, a data set, or images and their labels.

        `task` describes them in words, for `alice` and the other methods that work by task.
        Raises `SrilError`, and changes nothing, if a photo cannot be used (unless `skip_bad`) or
        if the old classes would lose more than `max_drop` points of accuracy.
        With `relabel`, a taught photo that comes under another label moves to it.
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
        taught, relabelling = model.class_of_each_photo(index), None
        if relabel:
            self._require_no_tasks("relabelling")
            key_at = {photo.path: photo.key for photo in self.taught_photos() if photo.path}
            relabelling = Relabelling(key_at, needs_pixels=not model.method.relabels_without_photos)
        loaded = load_new(found, side, taught, skip_bad, preprocessing, relabelling)
        verdict, outdated = Verdict(), model.taught.without_a_file(loaded.paths)
        paths = {key: path for key, path in loaded.paths.items() if key not in taught} | outdated
        if len(loaded.images) or loaded.moves:
            with self._update(), self._archive_in_use():
                trainer = Trainer(self._execution)
                verdict = model.learn(
                    loaded.images, loaded.class_names, trainer, task, loaded.moves
                )
                model.taught.record_paths(paths)
                if max_drop is not None:
                    verdict.require_drop_at_most(max_drop)
        elif not loaded.repeats:
            raise SrilError("there are no usable photos to learn from")
        elif outdated:
            model.taught.record_paths(outdated)
            self._publish()
        return replace(
            verdict,
            repeats=loaded.repeats,
            recorded_paths=len(outdated),
            skipped=list(loaded.problems),
            inventory=inventories[0],
        )

    def predict(
        self, images: Any, top: int = 5, *, task: str | None = None, explain: bool = False
    ) -> list[Prediction]:
        """One prediction for each path, PIL image or array; a folder gives one for each photo.

        `explain` adds `similar`, the nearest taught photos.
        """
        return Table(self.predict_each(images, top, task=task, explain=explain))

    def predict_each(
        self, images: Any, top: int = 5, *, task: str | None = None, explain: bool = False
    ) -> Iterator[Prediction]:
        """As `predict`, yielding predictions as they are made."""
        if explain:
            return self._explained(sources.unlabelled(images), top, task)
        return self._predictor(task).predict(sources.unlabelled(images), top)

    def embed(self, images: Any, *, task: str | None = None) -> np.ndarray:
        """float32 (images, width): what the classifier reads. It works before any `learn` too."""
        with self._lock:
            predictor = self._predictor(task) if self.classes else self._untaught_predictor()
        rows, problems = [], Problems()
        for chunk in predictor.decoded(sources.unlabelled(images)):
            for decoded in chunk:
                if decoded.problem:
                    problems.add(decoded.problem, decoded.cause)
            if not problems.messages:
                rows.append(predictor.embed([d.pixels for d in chunk if d.pixels is not None]))
        if problems.messages:
            raise problems.error("mend or remove each")
        if not rows:
            raise SrilError("there are no images to embed")
        return torch.cat(rows).numpy()

    def _untaught_predictor(self) -> TorchPredictor:
        if self._model.method.trains_weights:
            self._require_classes()
        return TorchPredictor(self._model.view(None), self._execution)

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

    @exclusive
    def forget(
        self, *classes: Any, photos: Iterable[Any] | AnyPath | None = None, task: str | None = None
    ) -> str:
        """Remove classes or single photos for good, and with them the undo history.

        With `task`, classes go from that task alone, and naming nothing removes all of it.
        Returns a summary, which says whether trained weights still carry a trace of them.
        """
        index = None if task is None else self._model.find_task(task)
        labels = {label for name in flattened(classes) for label in self._labels_named(name, index)}
        keys = set() if photos is None else self._keys_of(photos)
        if not labels and not keys:
            # A list that happens to be empty must not take the whole task with it.
            if index is None or classes or photos is not None:
                raise SrilError("name a class or a photo to forget")
            labels = set(self._model.labels_in(index))
        known = self._known_keys()
        with self._update(), self._archive_in_use():
            gone, emptied = self._model.forget(labels, keys, Trainer(self._execution))
        self._forgotten |= known - self._known_keys()
        self._earlier.clear()
        self._files.keep_only([self._model.state().tensors])
        trace = (
            "The trained weights still carry a trace of them; only a new model is free of it."
            if self._model.method.trains_weights
            else "Nothing computed from them remains."
        )
        what = f"{count(gone, 'photo')} and {count(emptied, 'class')}"
        return f"Forgot {what}, and cleared the undo history. {trace}"

    @exclusive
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

    @exclusive
    def rebuild(
        self,
        method: MethodChoice = DEFAULT_FOR_PHOTOS,
        backbone: AnyPath | None = None,
        **options: Any,
    ) -> Rebuilt:
        """Teach a new learner the same photos, from their recorded paths, and compare the two.

        The arguments are those of `Learner`. This learner is left as it is.
        """
        self._require_classes()
        model, photos = self._model, self.taught_photos()
        learner = Learner(method, backbone, **{"device": self._execution.device, **options})
        if learner._model.method.needs_identity != model.method.needs_identity:
            raise SrilError("either both methods must work by task, or neither")
        uploads = uploaded_photos(self._folder) if self._folder else {}
        found, missing = rebuilding.find_again(photos, uploads)
        for task in self.tasks or [None]:  # type: ignore[list-item]
            taught = model.class_of_each_photo(model.find_task(task))
            if keys := [key for key in taught if key in found]:
                learner.learn(
                    [found[key] for key in keys], [taught[key] for key in keys], task=task
                )
        return rebuilding.compared(model, learner, missing)

    @exclusive
    def export(
        self, path: AnyPath, *, task: str | None = None, int8: bool = False, photos: Any = None
    ) -> Int8Changes | None:
        """Write a self-contained ONNX file, checked against PyTorch in ONNX Runtime.

        With `int8` it is a quarter of the size, and the result says how many answers that changes:
        on `photos`, or else on some of those taught.
        """
        from sril.learner import export, trial

        self._require_classes()
        export.require_onnx_path(file := Path(path).expanduser())
        if photos is not None and not int8:
            raise SrilError("photos are only for comparing an int8 export; add --int8 (int8=True)")
        view, record = self._model.view(self._model.find_task(task)), self._model.record
        if not int8:
            export.export_float32(view, record, self.revision, file)
            return None
        if photos is None:
            tried = trial.taught_photos(view, self._model.taught.photos(record.classes))
        else:
            tried = trial.given_photos(view, photos)
        return export.export_int8(view, record, self.revision, file, tried)

    def _ledgers(self) -> tuple[Ledger, ...]:
        return self._model.taught, self._model.checks

    def _known_keys(self) -> set[bytes]:
        return {key for ledger in self._ledgers() for key in ledger.key_list()}

    def _keys_of(self, photos: Any) -> set[bytes]:
        """A file that cannot be read stands for the photos that were recorded at its path."""
        known = self._known_keys()
        recorded = defaultdict[str | None, set[bytes]](set)
        for ledger in self._ledgers():
            for path, key in zip(ledger.path_list(), ledger.key_list(), strict=True):
                recorded[path].add(key)
        recorded.pop(None, None)
        keys = set()
        for chunk in decoded_chunks(sources.unlabelled(photos), 1, "Reading photos", known):
            for photo, key, _, problem, _ in chunk:
                meant = recorded[recorded_path(photo.source)] if problem else {key} & known
                if not meant:
                    advice = "was never taught to this model; give the very file that was"
                    raise SrilError(problem or f"{photo.name} {advice}")
                keys |= meant
        return keys


def load(
    path: AnyPath,
    *,
    device: str | None = None,
    precision: str | None = None,
    compile: bool | None = None,
    backbone: MakeNetwork | None = None,
) -> Learner:
    """Open a model folder. `precision` replaces the one saved with it, and "auto" clears that.

    `backbone` is the function that `sril.run` was given, if it was given one.
    """
    files = TensorFiles()
    model, earlier, revision = read_model(Path(path).expanduser(), files, backbone)
    precision = precision or model.record.precision
    learner = Learner.__new__(Learner)
    learner._adopt(model, Execution.choose(device, precision, compile), precision, files)
    learner._earlier, learner._revisions = earlier, {revision}
    learner._folder = Path(path).expanduser().absolute()
    learner._published = learner._published._replace(revision=revision)
    return learner


def read_model(
    path: Path, files: TensorFiles | None = None, backbone: MakeNetwork | None = None
) -> tuple[Model, list[State], str]:
    """The model in a folder, the states before it, and its revision.

    A caller that gives `files` must `verify` archived and earlier tensors before it uses them.
    """
    known = files or TensorFiles()
    (current, *earlier), revision = folder.read_states(path, known)
    if backbone is not None:
        register_network(backbone, current.record.backbone.architecture)
    if files is None:
        known.verify(tensor for state in (current, *earlier) for tensor in state.tensors.values())
    try:
        return Model.from_state(current), earlier, revision
    except ValueError as error:
        raise damaged(path, first_line(error)) from None
