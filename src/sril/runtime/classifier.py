"""The public `Classifier`."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from sril.data import decode, sources
from sril.data.pillow_guard import MOST_PIXELS
from sril.errors import SrilError
from sril.runtime.child_process import open_in_child_process
from sril.runtime.model_folder import open_folder
from sril.runtime.onnx_file import is_onnx_file, open_onnx_file
from sril.runtime.predictions import Prediction
from sril.runtime.predictor import OpenModel, Pixels


class Classifier:
    """A model folder or an ONNX export, as it was when opened. Threads may share it."""

    def __init__(self, path: str | PathLike[str] | OpenModel) -> None:
        self._model = path if isinstance(path, OpenModel) else _open(Path(path).expanduser())
        any_task = self._model.predictor(next(iter(self._model.tasks), None))
        self.image_size = any_task.image_size
        self.preprocessing = any_task.preprocessing
        self.has_threshold = any_task.accept_from is not None

    @property
    def classes(self) -> list[str]:
        return list(self._model.classes)

    @property
    def tasks(self) -> list[str]:
        """The descriptors taught, if the model works by task."""
        return list(self._model.tasks)

    @property
    def revision(self) -> str:
        """Changes with every update of the model."""
        return self._model.revision

    def classes_of(self, task: str | None) -> list[str]:
        """The classes that `predict` chooses among."""
        return list(self._model.predictor(task).classes)

    def predict(self, images: Any, top: int = 5, task: str | None = None) -> list[Prediction]:
        """One prediction for each path, bytes, open file, PIL image or RGB array.

        A folder gives one for each of its photos. An unusable photo's prediction has an `error`.
        """
        return list(self.predict_each(images, top, task))

    def predict_each(
        self, images: Any, top: int = 5, task: str | None = None
    ) -> Iterator[Prediction]:
        """As `predict`, yielding predictions as they are made."""
        return self._model.predictor(task).predict(sources.unlabelled(images), top)

    def decode(self, image: Any, most_pixels: int = MOST_PIXELS) -> np.ndarray:
        """One image as `predict_pixels` takes it, decoded in the calling thread.

        Raises `SrilError` for an unusable image, and `TooLargeError` for one past `most_pixels`.
        """
        try:
            _, content = decode.identify(Path(image) if isinstance(image, str) else image)
            return decode.to_pixels(content, self.image_size, self.preprocessing, None, most_pixels)
        except SrilError as error:
            raise type(error)(f"the image {error}") from None

    def predict_pixels(
        self, pixels: Pixels, top: int = 5, task: str | None = None
    ) -> list[Prediction]:
        """One prediction for each result of `decode`."""
        shape = (self.image_size, self.image_size, 3)
        if any(np.shape(each) != shape or each.dtype != np.uint8 for each in pixels):
            raise SrilError(f"pixels must be uint8 of shape {shape}, as decode() gives them")
        return self._model.predictor(task).predict_pixels(pixels, top)


def _open(path: Path) -> OpenModel:
    if is_onnx_file(path):
        return open_onnx_file(path)
    return open_folder(path) or open_in_child_process(path)
