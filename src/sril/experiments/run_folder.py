"""The folder of a run, which belongs to one set of settings and one process at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sril.errors import SrilError
from sril.files import PARTIAL_SUFFIX, write_json

_FORMAT = "sril-run"
_FORMAT_VERSION = 1
_LOCK = ".sril-lock"


class RunFolder:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        """Refuses, before anything is written, a folder that is not this run's."""
        self.path = path
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self._file = path / "run.json"
        self._identity = json.loads(json.dumps(identity))
        self.log = self._read_log()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK).acquire(timeout=0)
        except Timeout:
            raise SrilError(f"another run is using {self.path}; choose another --out") from None
        with lock:
            self.log = self._read_log()
            yield

    def require_data(self, fingerprint: str) -> None:
        if self.log.setdefault("data", fingerprint) != fingerprint:
            raise SrilError(f"{self.path} holds a run on other images; choose another --out")

    def write_log(self) -> None:
        write_json(self._file, self.log)

    def clear_checkpoints(self) -> None:
        if self.checkpoints.exists():
            for pattern in ("*.safetensors", f"*{PARTIAL_SUFFIX}"):
                for checkpoint in self.checkpoints.glob(pattern):
                    checkpoint.unlink()
            if not any(self.checkpoints.iterdir()):
                self.checkpoints.rmdir()

    def read_results(self) -> dict[str, Any]:
        return self._read(self.results)

    def _read_log(self) -> dict[str, Any]:
        if not self._file.exists():
            if self.path.is_file() or any(not e.name.startswith(".") for e in self.path.glob("*")):
                raise SrilError(f"{self.path} is in use and holds no run; choose another --out")
            marks = {"format": _FORMAT, "format_version": _FORMAT_VERSION}
            return {**marks, "identity": self._identity, "tasks": []}
        log = self._read(self._file)
        if log.get("format") != _FORMAT:
            raise SrilError(f"{self.path} holds another program's run; choose another --out")
        if log["format_version"] > _FORMAT_VERSION:
            raise SrilError(f"{self.path} was written by a newer sril; upgrade sril")
        # A setting that a later release adds is absent here, and is no difference.
        for key, value in self._identity.items():
            if (earlier := log["identity"].get(key, value)) != value:
                raise SrilError(
                    f"{self.path} holds a run with {key} = {earlier!r}, not {value!r}; "
                    "choose another --out"
                )
        return log

    def _read(self, file: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError):
            raise SrilError(f"{file} is damaged; choose another --out") from None
