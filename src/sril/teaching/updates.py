"""The changes that the page can ask for. Each is applied to the model as it is by then."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter

from sril.data.images import KEY_BYTES
from sril.data.names import class_name
from sril.errors import SrilError, count
from sril.learner.verdict import Verdict
from sril.teaching.editor import Editor

KEY_PATTERN = f"^[0-9a-f]{{{2 * KEY_BYTES}}}$"
Key = Annotated[str, Field(pattern=KEY_PATTERN)]
Name = Annotated[str, AfterValidator(class_name)]
_ELSEWHERE = "in another tab or by a command, so nothing was done; look again, and repeat it"


class Outcome(NamedTuple):
    summary: list[str]
    """A headline, and any further sentences."""
    verdict: Verdict | None = None


class Answer(BaseModel):
    key: Key
    label: Name | None
    """None discards a waiting photo."""
    was: str | None
    """The label that the user saw it have. None for a waiting photo."""


class Label(BaseModel):
    """Teach waiting photos, move taught ones, and discard those that are not wanted."""

    title: ClassVar[str] = "Teaching"
    action: Literal["label"]
    answers: list[Answer] = Field(min_length=1)
    confirm: bool = False
    """Whether each photo was judged by itself, so that the queue need not ask about it again."""

    def apply(self, editor: Editor) -> Outcome:
        before = editor.catalogue
        answers = {bytes.fromhex(answer.key): answer for answer in self.answers}
        if stale := sum(before.label_of(k) not in (a.was, a.label) for k, a in answers.items()):
            raise SrilError(f"{count(stale, 'photo')} changed {_ELSEWHERE}")
        labels = {key: a.label for key, a in answers.items() if a.label is not None}
        changed = {key: label for key, label in labels.items() if label != before.label_of(key)}
        verdict = None
        if changed:
            files = _files(editor, list(changed))
            with editor.changing() as learner:
                verdict = learner.learn(files, list(changed.values()), relabel=True)
        discarded = answers.keys() - labels.keys() - before.photos.keys()
        editor.store.discard(discarded, editor.catalogue)
        for key in labels if self.confirm else ():
            editor.store.confirm(key, labels[key])
        moved = len(changed.keys() & before.photos.keys())
        done = {
            "Learned {}": len(changed) - moved,
            "Moved {} to another class": moved,
            "Kept the label of {}": len(labels) - len(changed),
            "Discarded {}": len(discarded),
        }
        summary = [text.format(count(n, "photo")) for text, n in done.items() if n]
        if verdict and verdict.added_classes:
            summary.append(f"Added {count(len(verdict.added_classes), 'class')}")
        return Outcome(summary or ["Nothing changed"], verdict)


class Rename(BaseModel):
    title: ClassVar[str] = "Renaming"
    action: Literal["rename"]
    old: Name
    new: Name

    def apply(self, editor: Editor) -> Outcome:
        with editor.changing() as learner:
            learner.rename(self.old, self.new)
        return Outcome([f"Renamed {self.old} to {self.new}"])


class Merge(BaseModel):
    title: ClassVar[str] = "Merging"
    action: Literal["merge"]
    name: Name
    into: Name

    def apply(self, editor: Editor) -> Outcome:
        if self.into == self.name or self.into not in editor.learner.classes:
            raise SrilError("choose another of the model's classes to merge into")
        with editor.changing() as learner:
            verdict = learner.merge(self.name, self.into, into=self.into)
        return Outcome([f"Merged {self.name} into {self.into}"], verdict)


class ForgetClass(BaseModel):
    title: ClassVar[str] = "Forgetting"
    action: Literal["forget-class"]
    name: Name
    revision: str

    def apply(self, editor: Editor) -> Outcome:
        _require_revision(editor, self.revision)
        with editor.changing() as learner:
            summary = learner.forget(self.name)
        return Outcome([f"Forgot {self.name}", summary])


class ForgetPhotos(BaseModel):
    title: ClassVar[str] = "Forgetting"
    action: Literal["forget-photos"]
    keys: list[Key] = Field(min_length=1)

    def apply(self, editor: Editor) -> Outcome:
        keys = list(set(map(bytes.fromhex, self.keys)))
        if gone := sum(key not in editor.catalogue.photos for key in keys):
            raise SrilError(f"{count(gone, 'photo')} left the model {_ELSEWHERE}")
        files = _files(editor, keys)
        with editor.changing() as learner:
            summary = learner.forget(photos=files)
        return Outcome([f"Forgot {count(len(keys), 'photo')}", summary])


class Undo(BaseModel):
    title: ClassVar[str] = "Undoing"
    action: Literal["undo"]
    revision: str

    def apply(self, editor: Editor) -> Outcome:
        _require_revision(editor, self.revision)
        waiting = len(editor.store.waiting(editor.catalogue))
        with editor.changing() as learner:
            learner.undo()
        summary = ["Undid the last update"]
        if (returned := len(editor.store.waiting(editor.catalogue)) - waiting) > 0:
            summary.append(f"Moved {count(returned, 'uploaded photo')} to Review")
        return Outcome(summary)


Update = Label | Rename | Merge | ForgetClass | ForgetPhotos | Undo
UPDATE = TypeAdapter[Update](Annotated[Update, Field(discriminator="action")])


def _require_revision(editor: Editor, seen: str) -> None:
    """Undoing or forgetting must not take away work that the user has not seen."""
    if seen != editor.catalogue.revision:
        raise SrilError(f"the model was changed {_ELSEWHERE}")


def _files(editor: Editor, keys: list[bytes]) -> list[Path]:
    """The learner knows a taught photo by its path even when the file is gone."""
    store, catalogue, files = editor.store, editor.catalogue, []
    for key in keys:
        if (file := store.file(key, catalogue)) is None:
            raise SrilError(f"a photo was discarded {_ELSEWHERE}")
        if file.exists() and store.read(key, catalogue) is None:
            raise SrilError(f"{file} is no longer the photo that was taught; put that one back")
        files.append(file)
    return files
