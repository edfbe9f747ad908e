"""Photos from concurrent requests go through the network together."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sril.runtime import Classifier, Prediction

_LARGEST_BATCH = 32
# While one batch waits for its slowest photo, the other keeps the cores busy.
_BATCHES_AT_ONCE = 2


class _Waiting(NamedTuple):
    question: tuple[Classifier, str | None]
    """The model and the task. Only photos that agree on both share a batch."""
    pixels: np.ndarray
    top: int
    answer: asyncio.Future[Prediction]


class Batcher:
    """A batch is whatever arrived while the network was busy, so a lone photo never waits.

    Only the event loop uses it. `on_batch` is told each batch's size.
    """

    def __init__(self, on_batch: Callable[[int], None]) -> None:
        self._on_batch = on_batch
        self._waiting: deque[_Waiting] = deque()
        self._running: set[asyncio.Task[None]] = set()
        self._threads = ThreadPoolExecutor(_BATCHES_AT_ONCE, "sril-predict")

    async def predict(
        self, classifier: Classifier, pixels: np.ndarray, top: int, task: str | None
    ) -> Prediction:
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting((classifier, task), pixels, top, answer))
        self._start_batches()
        prediction = await answer
        return replace(prediction, top=prediction.top[:top])

    def _start_batches(self) -> None:
        while self._waiting and len(self._running) < _BATCHES_AT_ONCE:
            question = self._waiting[0].question
            batch, rest = list[_Waiting](), deque[_Waiting]()
            for each in self._waiting:
                fits = each.question == question and len(batch) < _LARGEST_BATCH
                (batch if fits else rest).append(each)
            self._waiting = rest
            running = asyncio.create_task(self._answer(batch))
            self._running.add(running)
            running.add_done_callback(self._finished)

    def _finished(self, running: asyncio.Task[None]) -> None:
        self._running.remove(running)
        self._start_batches()

    async def _answer(self, batch: list[_Waiting]) -> None:
        self._on_batch(len(batch))
        classifier, task = batch[0].question
        pixels, top = [each.pixels for each in batch], max(each.top for each in batch)
        try:
            predictions = await asyncio.wrap_future(
                self._threads.submit(classifier.predict_pixels, pixels, top=top, task=task)
            )
        except Exception as error:
            for each in batch:
                if not each.answer.cancelled():
                    each.answer.set_exception(error)
        else:
            for each, prediction in zip(batch, predictions, strict=True):
                if not each.answer.cancelled():
                    each.answer.set_result(prediction)
