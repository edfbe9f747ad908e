"""The model being served, which is replaced whenever its folder or file changes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Lock, Thread

from sril import progress
from sril.errors import count, first_line
from sril.runtime import Classifier
from sril.runtime.index import INDEX

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_BETWEEN_RETRIES = 30
_Stamp = tuple[int, int, int]


class LiveModel:
    """`classifier` is the last good model. `problem` says why a newer one cannot be opened.

    With `may_be_missing`, `classifier` is None until there is a model at `path`.
    """

    def __init__(
        self,
        path: Path,
        opener: Callable[[Path], Classifier] = Classifier,
        may_be_missing: bool = False,
    ) -> None:
        self.path, self._open = path, opener
        self._lock = Lock()
        self._opened = self._index_stamp()
        self._failed: tuple[set[_Stamp | None], float] = (set(), 0)
        self.problem: str | None = None
        self.classifier = None if may_be_missing and self._opened is None else opener(path)
        self.listeners: list[Callable[[], object]] = []
        """Each is called once an update is being served."""

    @contextmanager
    def following(self) -> Iterator[None]:
        """Look for updates in the background. Polling works on network shares, as events do not."""
        stopped = Event()

        def follow() -> None:
            while not stopped.wait(_SECONDS_BETWEEN_LOOKS):
                self.refresh()

        thread = Thread(target=follow, name="sril-follow")
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def refresh(self) -> None:
        """Open the model again if it has changed. Requests go on using the old one meanwhile."""
        with self._lock:
            stamp = self._index_stamp()
            if stamp == self._opened:
                self.problem = None
                return
            # A copy may bring `model.json` before its tensors, so any change is worth a new try.
            files, (failed_files, retry_at) = self._all_stamps(), self._failed
            if self.problem and files == failed_files and time.monotonic() < retry_at:
                return
            try:
                classifier = self._open(self.path)
            except Exception as error:  # Whatever is wrong with the update, serving goes on.
                self._failed = files, time.monotonic() + _SECONDS_BETWEEN_RETRIES
                if (problem := first_line(error)) != self.problem:
                    progress.warn(f"still serving the last good model, since {problem}")
                self.problem = problem
                return
            self.classifier, self._opened, self.problem = classifier, stamp, None
            for listener in self.listeners:
                listener()
            classes = count(len(classifier.classes), "class")
            progress.note(f"Now serving revision {classifier.revision}, with {classes}.")

    def _index_stamp(self) -> _Stamp | None:
        """Of the one file that every update replaces."""
        return _stamp(self.path / INDEX) or _stamp(self.path)

    def _all_stamps(self) -> set[_Stamp | None]:
        return {self._index_stamp(), *map(_stamp, self.path.glob("*.safetensors"))}


def _stamp(file: Path) -> _Stamp | None:
    with suppress(OSError):
        if file.is_file():
            status = file.stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None
