"""A model folder as the runtime's `Classifier` sees it, computed by PyTorch."""

from pathlib import Path

from sril.learner.learner import load
from sril.runtime.predictor import OpenModel


def open_in_torch(folder: Path, device: str | None = None) -> OpenModel:
    learner = load(folder, device=device, compile=False)
    assert learner.revision is not None
    return OpenModel(learner.revision, learner.classes, learner.tasks, learner._predictor)
