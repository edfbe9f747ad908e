"""A model folder that only PyTorch can run, kept in a child process so that this one needs none."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sril.errors import SrilError
from sril.runtime.index import read_index
from sril.runtime.predictor import OpenModel, Outputs, Pixels, Predictor


def require_torch(folder: Path) -> None:
    read_index(folder)
    if find_spec("torch") is None:
        raise SrilError(
            f"the model in {folder} needs PyTorch, which is not installed here; on a full install "
            "of sril, run `sril export` and use that file"
        )


def open_in_child_process(folder: Path) -> OpenModel:
    """The child ends when nothing refers to the result any more."""
    require_torch(folder)
    from loky import ProcessPoolExecutor

    child, place = ProcessPoolExecutor(1), folder.resolve()
    revision, classes, tasks = child.submit(_facts, place).result()
    predictors = cache(lambda task: _Remote(child, place, task))
    return OpenModel(revision, classes, tasks, predictors)


class _Remote(Predictor):
    def __init__(self, child: Any, folder: Path, task: str | None) -> None:
        super().__init__(*child.submit(_facts_of_task, folder, task).result())
        self._child, self._folder, self._task = child, folder, task

    def outputs(self, pixels: Pixels) -> Outputs:
        return self._child.submit(_outputs, self._folder, self._task, pixels).result()


# The rest runs in the child.


@cache
def _model(folder: Path) -> OpenModel:
    return import_module("sril.learner.opening").open_in_torch(folder)


def _facts(folder: Path) -> tuple[str, list[str], list[str]]:
    return _model(folder)[:3]


def _facts_of_task(folder: Path, task: str | None) -> tuple[Any, ...]:
    predictor = _model(folder).predictor(task)
    return predictor.classes, predictor.image_size, predictor.preprocessing, predictor.accept_from


def _outputs(folder: Path, task: str | None, pixels: Pixels) -> Outputs:
    return _model(folder).predictor(task).outputs(pixels)
