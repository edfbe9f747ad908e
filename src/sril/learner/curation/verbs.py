"""The verbs of a learner that keep its catalogue healthy."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sril import progress
from sril.data import sources
from sril.data.images import no_images
from sril.data.loading import load_new
from sril.data.names import class_name, require_distinct
from sril.data.sources import Photos
from sril.errors import SrilError, count
from sril.learner.acceptance import Threshold
from sril.learner.curation import audit, sorting
from sril.learner.curation.audit import Suspect
from sril.learner.curation.health import ClassHealth, health
from sril.learner.curation.likeness import Explainer, sketch
from sril.learner.curation.sorting import Sorted
from sril.learner.keeper import AnyPath, ModelKeeper, exclusive
from sril.learner.ledger import TaughtPhoto
from sril.learner.tables import Table
from sril.learner.verdict import Verdict
from sril.pages import require_page_path
from sril.parts.closed_form.samples import Remembered
from sril.runtime.predictions import Prediction
from sril.training.loop import Trainer

SUGGESTED = 20


class Curator(ModelKeeper):
    @exclusive
    def taught_photos(self) -> list[TaughtPhoto]:
        """The `path`, `label` and `key` of each, in the order taught."""
        return self._model.taught.photos(self._model.record.classes)

    @exclusive
    def health(self, *, task: str | None = None) -> list[ClassHealth]:
        """Each class's size, accuracy and commonest confusion, as the last update measured them."""
        model = self._model
        labels = model.labels_in(model.find_task(task))
        return Table(health(model.taught, {label: model.record.classes[label] for label in labels}))

    @exclusive
    def audit(self, *, report: AnyPath | None = None) -> list[Suspect]:
        """Taught photos, the likeliest wrong label first. `report` names an HTML page of them."""
        page = None if report is None else Path(report).expanduser()
        if page:
            require_page_path(page)
        known, photos = self._remembered("audit"), self.taught_photos()
        suspects = Table(audit.audit(known, photos, self.classes))
        if self._model.method.trains_weights:
            reach = f"only the {count(len(known.keys), 'stored photo')} can be audited, and "
            progress.warn(
                f"{reach if len(known.keys) < len(photos) else ''}the network has been trained to "
                "agree with the labels; for a full audit, `rebuild` it with the default method"
            )
        if unjudged := len(known.keys) - len(suspects):
            progress.note(f"Not judged: {count(unjudged, 'photo')} whose class has no other shot.")
        if page:
            audit.write_report(page, suspects)
        return suspects

    @exclusive
    def merge(self, *classes: Any, into: Any = None) -> Verdict:
        """Join classes under one name, old or new. Without `into`, the last name is that one."""
        self._require_no_tasks("merge")
        names = [class_name(name) for name in flattened(classes)]
        target = names.pop() if into is None and names else class_name(into)
        labels = {label for name in names if name != target for label in self._labels_named(name)}
        model, known = self._model, self._model.record.classes
        if len(labels) < (1 if target in known else 2):
            raise SrilError("name two classes or more to merge; `rename` renames one")
        with self._update(), self._archive_in_use():
            if target not in known:  # One class takes the name, and keeps what it has learned.
                heir = min(labels)
                known = tuple(target if label == heir else name for label, name in enumerate(known))
                model.record = model.record.model_copy(update={"classes": known})
            joined = {known[label] for label in labels} - {target}
            require_distinct([name for name in known if name not in joined])
            moves = {
                key: target for key, name in model.class_of_each_photo().items() if name in joined
            }
            images = no_images(model.record.backbone.image_size)
            return model.learn(images, [], Trainer(self._execution), moves=moves, action="merge")

    def sort(
        self,
        pile: Any,
        *,
        suggest: int = SUGGESTED,
        out: AnyPath | None = None,
        task: str | None = None,
    ) -> list[Sorted]:
        """Label the sure photos, group the unknown ones, and rank `suggest` photos to label next.

        `out` names a new CSV file, which `learn` reads once you have corrected it.
        """
        if suggest < 0:
            raise SrilError(f"suggest must be 0 or more, not {suggest}")
        sheet = None if out is None else Path(out).expanduser()
        if sheet:
            sorting.require_new_sheet(sheet)
        with self._lock:
            predictor, model, sketches = self._predictor(task), self._model, None
            index = model.find_task(task)
            taught, calibration = model.class_of_each_photo(index), model.view(index).calibration
            if not model.method.trains_weights:
                sketches = torch.cat(list(map(sketch, self._remembered("sort").samples.in_parts())))
        photos = sources.unlabelled(pile)
        rows = sorting.sort_pile(
            predictor, photos, taught, sketches, suggest, calibration.photos > 0
        )
        if sheet:
            sorting.write_sheet(sheet, rows)
        return Table(rows)

    @exclusive
    def threshold(
        self,
        precision: float,
        photos: Any = None,
        labels: Any = None,
        *,
        skip_bad: bool = False,
        class_level: int | None = None,
    ) -> Threshold | None:
        """Make predictions say `accepted` where `precision` per cent of them are right.

        `photos` are labelled, untaught, and like those that the model will meet. Raises
        `SrilError`, and changes nothing, if that is out of reach. A precision of 0 removes it.
        """
        self._require_classes()
        self._require_no_tasks("threshold")
        if precision and not 1 < precision < 100:
            raise SrilError(f"precision is in per cent, above 1 and below 100, not {precision:g}")
        model, images, paths = self._model, None, {}
        if photos is not None:
            found = sources.labelled(photos, labels, "test", set(self.classes), class_level)
            inputs = model.record.backbone.image_size, model.class_of_each_photo()
            loaded = load_new(found, *inputs, skip_bad, model.record.preprocessing)
            label_of = {name: label for label, name in enumerate(self.classes)}
            known = np.array([label_of.get(name, -1) for name in loaded.class_names], np.int64)
            images, paths = loaded.images.relabelled(known), loaded.paths
            if not len(images := images[images.labels >= 0]):
                raise SrilError("give photos that the model was not taught, of classes that it was")
            if unused := loaded.repeats + len(loaded.images) - len(images):
                progress.note(
                    f"Left out {count(unused, 'photo')}: taught, repeated or of no class."
                )
        with self._update(), self._archive_in_use():
            model.set_threshold(precision, images, paths, Trainer(self._execution))
            if (result := model.record.threshold) and not result.accepted:
                advice = "ask for less, give more new photos, or teach more; the model is unchanged"
                raise SrilError(f"{result.out_of_reach()}; {advice}")
        return result

    def _explained(self, photos: Photos, top: int, task: str | None) -> Iterator[Prediction]:
        with self._lock:
            predictor, explainers = self._predictor(task), self._published.explainers
            if not explainers:
                known = self._remembered("explaining")
                explainers.append(Explainer(known, self.taught_photos(), predictor.classifier))
        return (
            guess if row is None else replace(guess, similar=explainers[0].similar(row))
            for _, guess, row in predictor.with_embeddings(photos, top)
        )

    def _remembered(self, verb: str) -> Remembered:
        self._require_classes()
        self._require_no_tasks(verb)
        with self._archive_in_use():
            known = self._model.remembered(Trainer(self._execution))
        if known is None:
            raise SrilError(
                f"{verb} needs photos or embeddings, and the method {self._model.record.method} "
                "keeps neither; `rebuild` the model with the default method"
            )
        return known


def flattened(names: tuple[Any, ...]) -> list[Any]:
    """Class names given one by one, or in lists."""
    return [name for item in names for name in (item if isinstance(item, list | tuple) else [item])]
