"""Embedding images in bounded batches, on the fast path."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from sril import progress
from sril.data.images import ImageSet
from sril.networks.backbone import as_images
from sril.networks.lora import merge_deltas
from sril.networks.portable import portable, suits_int8
from sril.networks.sharing import snapshot
from sril.runtime.dinov2.network import Network, open_network
from sril.training import ranks
from sril.training.execution import Execution, keep_freed_memory

# On a CPU, a batch whose activations stay in cache is faster than a large one.
_PIXELS_PER_BATCH = {"cpu": 2**18, "cuda": 2**23, "mps": 2**21}
_LARGEST_BATCH = 512
_INT8_BATCH = 128
Preparation = Callable[[Tensor], Tensor]
"""From a batch of pixels to a backbone's input."""


def mirrored(pixels: Tensor) -> Tensor:
    return as_images(pixels.flip(2))


# The preparations that the int8 engine can follow, as edits to the pixels.
_VIEWS: dict[Preparation, Callable[[np.ndarray], np.ndarray]] = {
    as_images: np.asarray,
    mirrored: lambda pixels: pixels[:, :, ::-1].copy(),
}


def _int8_network(encoder: nn.Module) -> Network | None:
    described = portable(encoder, may_quantise=True) if suits_int8(encoder) else None
    return open_network(described.encoder, described.weights) if described else None


class Embedder:
    """A frozen copy of an encoder (images to vectors), on the device and in its precision."""

    def __init__(
        self, encoder: nn.Module, execution: Execution, largest_batch: int | None = None
    ) -> None:
        keep_freed_memory()
        self._execution = execution
        self._largest_batch = min(largest_batch or _LARGEST_BATCH, _LARGEST_BATCH)
        self._in_int8 = _int8_network(encoder) if execution.may_quantise else None
        self._encoder = merge_deltas(snapshot(encoder, movable=True)).eval().requires_grad_(False)
        self._encoder.to(execution.place, memory_format=execution.memory_format)  # type: ignore[call-overload]
        if execution.precision == "bfloat16":
            for layer in self._encoder.modules():
                if type(layer) in (nn.Linear, nn.Conv2d):
                    layer.bfloat16()

    def batch_size(self, side: int) -> int:
        """How many images of this side suit the device, within the caller's limit."""
        if self._in_int8:  # It takes photos singly, so a batch only has to keep every core busy.
            return _INT8_BATCH
        return min(
            max(_PIXELS_PER_BATCH[self._execution.place.type] // side**2, 1), self._largest_batch
        )

    def __call__(
        self, images: ImageSet, prepare: Preparation = as_images, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """One row an image, on the CPU. `images` must not be empty. Ranks share the work."""
        if ranks.count() == 1 or len(images) < ranks.count():
            return self._embed(images, prepare, dtype)
        share = np.array_split(np.arange(len(images)), ranks.count())[ranks.own()]
        return torch.cat(ranks.gathered(self._embed(images[share], prepare, dtype)))

    def _embed(self, images: ImageSet, prepare: Preparation, dtype: torch.dtype) -> Tensor:
        batches = images.batches(self.batch_size(images.side))
        with progress.bar("Embedding", len(images)) as advance:
            rows, done = None, 0
            for vectors in self.stream(batches, prepare):
                if rows is None:
                    rows = torch.empty(len(images), vectors.shape[1], dtype=dtype)
                rows[done : done + len(vectors)] = vectors
                done += len(vectors)
                advance(len(vectors))
        assert rows is not None
        return rows

    @torch.no_grad()
    def stream(
        self, batches: Iterable[np.ndarray], prepare: Preparation = as_images
    ) -> Iterable[Tensor]:
        for pixels in batches:
            if self._in_int8 and prepare in _VIEWS and pixels.dtype == np.uint8:
                yield torch.from_numpy(self._in_int8.embed(_VIEWS[prepare](pixels)))
            else:
                yield self._encode(prepare(torch.from_numpy(pixels).to(self._execution.place)))

    def _encode(self, images: Tensor) -> Tensor:
        """If the device runs out of memory, batches are halved from then on until they fit."""
        while True:
            try:
                with self._execution.autocast():
                    parts = images.split(self._largest_batch)
                    return torch.cat([self._encoder(part).float().cpu() for part in parts])
            except RuntimeError as error:  # MPS raises no `OutOfMemoryError`.
                failed = min(len(images), self._largest_batch)
                if failed == 1 or "out of memory" not in str(error):
                    raise
                self._largest_batch = failed // 2
