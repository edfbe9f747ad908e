"""One thread does all slow work on the model, in the order asked, and says how far it is."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from threading import get_ident
from typing import Any
from uuid import uuid4

from sril import progress
from sril.errors import SrilError, first_line
from sril.learner.acceptance import Threshold
from sril.runtime.server.refusals import try_again
from sril.teaching.editor import Editor
from sril.teaching.updates import Update

_MOST_UNFINISHED = 16
_FINISHED_KEPT = 16


@dataclass(frozen=True)
class Job:
    """An update, and what came of it."""

    id: str
    title: str
    finished: bool = False
    error: str | None = None
    summary: list[str] = field(default_factory=list)
    verdict: dict[str, Any] | None = None
    revision: str | None = None
    """The model's, when the job finished."""


class Jobs:
    """`on_change` is called after each update, before the update counts as finished."""

    def __init__(self, editor: Editor, on_change: Callable[[], None]) -> None:
        self._editor, self._on_change = editor, on_change
        self._worker = ThreadPoolExecutor(1, "sril-teach")
        self._thread = self._worker.submit(get_ident).result()
        self._title: str | None = None
        self._jobs: dict[str, Job] = {}

    def run[Result](self, title: str | None, work: Callable[[], Result]) -> Future[Result]:
        """Do `work` after all that was asked before it. The page shows `title` meanwhile."""

        def titled() -> Result:
            self._title = title
            try:
                return work()
            finally:
                self._title = None

        return self._worker.submit(titled)

    def start(self, update: Update) -> Job:
        finished = [job for job in self.recent() if job.finished]
        if len(self._jobs) - len(finished) >= _MOST_UNFINISHED:
            raise try_again(f"{_MOST_UNFINISHED} updates are already waiting")
        for old in finished[:-_FINISHED_KEPT]:
            del self._jobs[old.id]
        job = Job(uuid4().hex, update.title)
        self._jobs[job.id] = job
        self.run("Waiting for a command to finish", lambda: self._apply(update, job))
        return job

    def recent(self) -> list[Job]:
        return list(self._jobs.values())

    def activity(self) -> dict[str, Any] | None:
        if (title := self._title) is None:
            return None
        step, share = progress.of_thread(self._thread) or (None, None)
        return {"title": title, "step": step, "share": share}

    def finish(self) -> None:
        """Wait for the updates that have been accepted."""
        if not all(job.finished for job in self.recent()):
            progress.note("Finishing the page's update before stopping.")
        # An update queues more work as it ends, which a closed pool would refuse.
        self.run(None, lambda: None).result()
        self._worker.shutdown()

    def _apply(self, update: Update, job: Job) -> None:
        try:
            with self._editor.editing():
                self._title = update.title
                summary, verdict = update.apply(self._editor)
            self._on_change()
            if verdict and verdict.threshold:
                summary += Threshold.parse(verdict.threshold).lines()
            ended = replace(job, summary=summary, verdict=verdict.as_dict() if verdict else None)
        except SrilError as error:
            ended = replace(job, error=str(error))
        except Exception as error:
            logging.getLogger(__name__).exception("An update failed.")
            ended = replace(job, error=first_line(error))
        self._jobs[job.id] = replace(ended, finished=True, revision=self._editor.catalogue.revision)
