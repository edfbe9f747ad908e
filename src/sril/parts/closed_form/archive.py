"""Stored embeddings in blocks that never change, so that an update writes only what it adds."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

_LARGEST_MERGED_BLOCK = 1024


class Embeddings(nn.Module):
    """A (photos, width) matrix in half precision, whose rows are in order of arrival."""

    def __len__(self) -> int:
        return sum(len(block) for block in self.buffers())

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), next(self.buffers()).shape[1]

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.read(rows.numpy())

    def read(self, rows: np.ndarray, columns: slice = slice(None)) -> Tensor:
        blocks = [block.numpy()[:, columns] for block in self.buffers()]
        found, start = np.empty((len(rows), blocks[0].shape[1]), np.float16), 0
        for block in blocks:
            inside = (rows >= start) & (rows < start + len(block))
            found[inside] = block[rows[inside] - start]
            start += len(block)
        return torch.from_numpy(found)

    def append(self, rows: Tensor) -> None:
        """Small blocks merge as a binary counter carries, so many small updates leave few files."""
        blocks = list(self.buffers())
        while blocks and len(blocks[-1]) <= min(len(rows), _LARGEST_MERGED_BLOCK - len(rows)):
            rows = torch.cat([blocks.pop(), rows])
        self._hold([*blocks, rows])

    def keep(self, rows: np.ndarray) -> None:
        """Keep only `rows`, in that order."""
        kept = torch.empty(len(rows), self.shape[1], dtype=torch.float16)
        for start in range(0, len(rows), _LARGEST_MERGED_BLOCK):
            part = slice(start, start + _LARGEST_MERGED_BLOCK)
            kept[part] = self.read(rows[part])
        self._hold([kept])

    def make_room(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        """Expect as many blocks as `tensors` has under `prefix`."""
        self._hold([torch.zeros(0, 0).half() for name in tensors if name.startswith(prefix)])

    def _hold(self, blocks: list[Tensor]) -> None:
        self._buffers.clear()
        for number, block in enumerate(blocks):
            self.register_buffer(str(number), block)
