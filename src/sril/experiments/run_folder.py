"""The folder of a run, which belongs to one set of settings and one process at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from sril import progress
from sril.code_identity import package_digest
from sril.errors import SrilError
from sril.experiments.run_migration import (
    FORMAT_VERSION,
    current_log,
    current_results,
    identity_as_recorded,
)
from sril.experiments.tasks import Tasks
from sril.files import PARTIAL_SUFFIX, replacing, write_json
from sril.training import ranks

_FORMAT = "sril-run"
_NEEDED_IN_RESULTS = {"method", "protocol", "settings", "class_names", "average_accuracy"}
_LOCK = ".sril-lock"


class RunFolder:
    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        """Refuses, before anything is written, a folder that is not this run's."""
        self.path = path
        self.model = path / "model"
        self.models = path / "models"
        self.checkpoints = path / "checkpoints"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self.analysis = path / "analysis.json"
        self.first_backbone = path / "first-backbone.safetensors"
        self.tensorboard = path / "tensorboard"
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
            self._mirror_leader()
            self.log = self._read_log()
            yield

    def _mirror_leader(self) -> None:
        """Give every rank the leader's files, so that all resume from one place."""
        if ranks.count() == 1:
            return
        files = [*self.path.glob("*.*"), *self.model.glob("*.*"), *self.checkpoints.glob("*.*")]
        for name in ranks.broadcast([f.relative_to(self.path) for f in files if f.name[0] != "."]):
            content = ranks.broadcast(None if ranks.own() else (self.path / name).read_bytes())
            if ranks.own():
                (self.path / name).parent.mkdir(exist_ok=True)
                (self.path / name).write_bytes(content)

    def require_inputs(self, tasks: Tasks, initial_weights: str | None, learned: int) -> None:
        """Refuse other images or weights. Photos of a task after those `learned` may be mended."""
        if self.log.setdefault("data", tasks.fingerprint) != tasks.fingerprint:
            raise self._taken("on other images")
        # Not refused, since runs must outlast an upgrade.
        if self.log["sril_code"] != package_digest():
            progress.warn(
                f"sril's own code has changed since the run in {self.path} began; "
                "to run it with today's code, choose another --out"
            )
        if "unrecorded" in self.log:
            if unknown := " or ".join(self.log["unrecorded"]):
                progress.warn(
                    f"the run in {self.path} did not record {unknown}; "
                    "after any change there, choose another --out"
                )
            return
        if self.log.setdefault("initial_weights", initial_weights) != initial_weights:
            raise self._taken("from other pretrained weights")
        now = {
            "train": [task.train.fingerprint() for task in tasks.data],
            "test": [task.test.fingerprint() for task in tasks.data],
        }
        then = self.log.get("content", now)
        for split, used in (("train", learned), ("test", len(self.log["tasks"]))):
            if now[split][:used] != then[split][:used]:
                raise self._taken("on other images")
        if now["train"][learned:][:1] != then["train"][learned:][:1]:
            self.clear_checkpoints()
        self.log["content"] = now

    def write_log(self) -> None:
        write_json(self._file, self.log)

    def write_predictions(self, task: int, arrays: dict[str, Any]) -> None:
        file = self.path / "predictions" / f"{task}.npz"
        file.parent.mkdir(exist_ok=True)
        with replacing(file) as partial, partial.open("wb") as opened:
            np.savez_compressed(opened, **arrays)

    def add_analysis(self, found: dict[str, Any]) -> None:
        if found:
            write_json(
                self.analysis, (_read(self.analysis) if self.analysis.exists() else {}) | found
            )

    def clear_checkpoints(self) -> None:
        if self.checkpoints.exists():
            for pattern in ("*.safetensors", f"*{PARTIAL_SUFFIX}"):
                for checkpoint in self.checkpoints.glob(pattern):
                    checkpoint.unlink()
            if not any(self.checkpoints.iterdir()):
                self.checkpoints.rmdir()

    def read_results(self) -> dict[str, Any]:
        return _read_results(self.results)

    def _read_log(self) -> dict[str, Any]:
        if not self._file.exists():
            if self.path.is_file() or any(not e.name.startswith(".") for e in self.path.glob("*")):
                raise SrilError(f"{self.path} is in use and holds no run; choose another --out")
            marks = {"format": _FORMAT, "format_version": FORMAT_VERSION}
            made_with = {"sril_code": package_digest(), "colours": "srgb"}
            return {**marks, "identity": self._identity, **made_with, "tasks": []}
        log = _read_run_log(self._file)
        for key, value in identity_as_recorded(self._identity, log).items():
            if (earlier := log["identity"].get(key)) != value:
                raise self._taken(f"with {key} = {earlier!r}, not {value!r}")
        return log

    def _taken(self, difference: str) -> SrilError:
        return SrilError(f"{self.path} holds a run {difference}; choose another --out")


def holds_run(path: Path) -> bool:
    """Other programs write a `run.json` too. Ours begins with its format."""
    with (path / "run.json").open("rb") as file:
        return _FORMAT.encode() in file.read(100)


def read_run(path: Path) -> dict[str, Any]:
    """A finished run's results, with its `analysis`, and `sril_code`: a hash of sril's source."""
    code = _read_run_log(path / "run.json")["sril_code"]
    results, analysis = _read_results(path / "results.json"), path / "analysis.json"
    return {**results, "sril_code": code, "analysis": _read(analysis) if analysis.exists() else {}}


def _read_run_log(file: Path) -> dict[str, Any]:
    log = _read(file)
    if log.get("format") != _FORMAT:
        raise SrilError(f"{file.parent} holds another program's run; name another folder")
    if log["format_version"] > FORMAT_VERSION:
        raise SrilError(f"{file.parent} was written by a newer sril; upgrade sril")
    return current_log(log)


def _read_results(file: Path) -> dict[str, Any]:
    results = _read(file)
    if missing := _NEEDED_IN_RESULTS - results.keys():
        raise SrilError(f"{file} is damaged: it has no {min(missing)}")
    return current_results(results)


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except ValueError, TypeError:
        raise SrilError(f"{file} is damaged; move that run away") from None
