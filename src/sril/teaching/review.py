"""The review queue: waiting photos that the model doubts, and taught labels that look wrong."""

import math
from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from sril.errors import SrilError, count
from sril.learner.curation.audit import Suspect
from sril.teaching.editor import Editor

_MOST_WAITING = 500
_MOST_SUSPECTS = 100


class Item(BaseModel):
    key: str
    kind: Literal["doubtful", "unknown", "suspect", "sure"]
    label: str | None = None
    """What a suspect was taught as."""
    suggestion: str | None = None
    group: int | None = None
    """Equal for unknown photos that seem to show one new class."""


class Review(BaseModel):
    items: list[Item] = []
    notes: list[str] = []


class Reviewer:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._sorted_for: object = None
        self._sorted = list[Item]()
        self._audited_at: str | None = None
        self._doubted = list[Suspect]()

    def review(self) -> Review:
        """What is most worth an answer comes first, and sure photos come last."""
        editor, notes = self._editor, []
        editor.catch_up()
        waiting = editor.store.waiting(editor.catalogue)
        if (later := len(waiting) - _MOST_WAITING) > 0:
            notes.append(f"The queue is full, with {count(later, 'more photo')} to follow.")
        pile = dict(islice(waiting.items(), _MOST_WAITING))
        # Sorting runs the network on the whole pile, and every tab asks after every change.
        if self._sorted_for != (wanted := (editor.catalogue.revision, pile)):
            self._sorted, self._sorted_for = self._sort(pile), wanted
        try:
            items = self._sorted + self._suspects()
        except SrilError as error:
            items = self._sorted
            notes.append(f"Taught labels are not checked: {error}.")
        return Review(items=sorted(items, key=lambda item: item.kind == "sure"), notes=notes)

    def _sort(self, pile: dict[bytes, Path]) -> list[Item]:
        learner = self._editor.learner
        if not pile or not learner.classes:
            return [Item(key=key.hex(), kind="unknown") for key in pile]
        rows = zip(pile, learner.sort(list(pile.values()), suggest=len(pile)), strict=True)
        return [
            Item(
                key=key.hex(),
                kind=row.status if row.status in ("sure", "doubtful") else "unknown",
                suggestion=row.guess,
                group=row.group,
            )
            for key, row in sorted(rows, key=lambda pair: pair[1].rank or math.inf)
        ]

    def _suspects(self) -> list[Item]:
        editor = self._editor
        if self._audited_at != editor.catalogue.revision:
            judged = editor.learner.audit()
            self._doubted = [each for each in judged if each.path and each.suggestion != each.label]
            self._audited_at = editor.catalogue.revision
        suspects = (
            Item(key=each.key.hex(), kind="suspect", label=each.label, suggestion=each.suggestion)
            for each in self._doubted
            if not editor.store.is_confirmed(each.key, each.label)
        )
        return list(islice(suspects, _MOST_SUSPECTS))
