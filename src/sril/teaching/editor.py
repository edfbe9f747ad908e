"""Changing a model folder that commands may be changing too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sril.errors import SrilError
from sril.learner import folder
from sril.learner.learner import Learner, load
from sril.methods.registry import method_named
from sril.runtime.index import read_index
from sril.teaching.catalogue import Catalogue
from sril.teaching.photo_store import PhotoStore


class Editor:
    """Any thread may read `learner` and `catalogue`. Only one at a time may call the methods.

    `new_learner` makes the learner for a folder that has no model yet.
    """

    def __init__(self, model: Path, new_learner: Callable[[], Learner], device: str | None) -> None:
        self.model = model.expanduser().resolve()
        self.store = PhotoStore(self.model)
        self._new_learner, self._device = new_learner, device
        self._open()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Keep other writers out, and take up whatever they have saved."""
        with folder.locked(self.model):
            self.catch_up()
            yield

    def catch_up(self) -> None:
        # A model that has been deleted is an error, and not a reason to start a new one.
        is_saved = self.catalogue.revision is not None or folder.holds_model(self.model)
        revision = read_index(self.model)["revision"] if is_saved else None
        if self._has_unsaved_changes or revision != self.catalogue.revision:
            self._open()

    @contextmanager
    def changing(self) -> Iterator[Learner]:
        """Within `editing`: save what the block does to the learner."""
        yield self.learner  # A verb that fails has changed nothing.
        self._has_unsaved_changes = True
        self.learner.save(self.model)
        self.catalogue = Catalogue.of(self.learner)
        self._has_unsaved_changes = False

    def _open(self) -> None:
        exists = folder.holds_model(self.model)
        learner = load(self.model, device=self._device) if exists else self._new_learner()
        if method_named(learner.info()["method"]).needs_identity:
            raise SrilError(
                "the page cannot teach a model that works by task; "
                "leave --teach out, and use `sril learn --task`"
            )
        self.learner, self.catalogue = learner, Catalogue.of(learner)
        self._has_unsaved_changes = False
