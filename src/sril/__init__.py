"""Teach an image classifier new classes without forgetting the old ones."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sril.errors import SrilError
from sril.version import __version__

if TYPE_CHECKING:
    from sril.conformance import check
    from sril.estimator import IncrementalClassifier
    from sril.experiments.runner import run
    from sril.experiments.tuning import tune
    from sril.learner.learner import Learner, load
    from sril.reports import report
    from sril.sweeps import sweep

__all__ = [
    "IncrementalClassifier",
    "Learner",
    "SrilError",
    "__version__",
    "check",
    "load",
    "report",
    "run",
    "sweep",
    "tune",
]

# Imported on first use, so that `sril --help` does not wait for torch.
_HOMES = {
    "IncrementalClassifier": "sril.estimator",
    "Learner": "sril.learner.learner",
    "check": "sril.conformance",
    "load": "sril.learner.learner",
    "report": "sril.reports",
    "sweep": "sril.sweeps",
    "run": "sril.experiments.runner",
    "tune": "sril.experiments.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sril' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
