"""What a run measures for the paper's figures: how far the features move from the first task's."""

from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional as F

from sril.data.images import ImageSet
from sril.files import write_bytes
from sril.networks.backbone import Backbone, as_grid, unit
from sril.networks.encoders import UnitEmbedding
from sril.parts.losses import channel_distances
from sril.parts.memory import trimmed
from sril.training.execution import Execution
from sril.training.inference import Embedder

_PROBES = 500
_LARGEST_GRID = 8
_CLASSES_SHOWN = 10
_DIMENSIONS_KEPT = 16


def linear_cka(first: Tensor, second: Tensor) -> float:
    """The similarity of two (sample, feature) matrices (Kornblith et al., 2019)."""
    centred = (each.double() - each.mean(0) for each in (first, second))
    one, other = (unit((each @ each.T).flatten()) for each in centred)
    return float(one @ other)


class _Maps(nn.Module):
    """Each map, pooled to a small grid, end to end."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def grids(self, images: Tensor) -> list[Tensor]:
        view, skipped = self.backbone.by_position, self.backbone.class_tokens
        maps = (
            as_grid(view(each)[:, skipped:]).movedim(3, 1) for each in self.backbone(images).maps
        )
        return [
            F.avg_pool2d(each, -(-each.shape[2] // _LARGEST_GRID)).flatten(2).mT for each in maps
        ]

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([each.flatten(1) for each in self.grids(images)], 1)


class Drift:
    """Compares later backbones with the first task's, on some of that task's test images."""

    def __init__(
        self,
        untrained: Backbone,
        file: Path,
        test: ImageSet,
        execution: Execution,
        largest_batch: int | None,
    ) -> None:
        self._first, self._file = deepcopy(untrained).eval(), file
        self._embedder = partial(Embedder, execution=execution, largest_batch=largest_batch)
        classes = int(test.labels.max()) + 1
        self._probes = trimmed(test, np.full(classes, max(_PROBES // classes, 1)))
        shown = np.arange(classes) < _CLASSES_SHOWN
        self._shown = trimmed(test, shown * (_PROBES // _CLASSES_SHOWN))

    @torch.no_grad()
    def measure(self, backbone: Backbone, task: int, is_last: bool) -> dict[str, Any]:
        if task == 0:
            write_bytes(
                self._file, save({n: t.contiguous() for n, t in backbone.state_dict().items()})
            )
        if task == 0 or not (task == 1 or is_last) or not self._file.exists():
            return {}
        self._first.load_state_dict(load_file(self._file))
        pairs = list(zip(self._maps(backbone), self._maps(self._first), strict=True))
        found: dict[str, Any] = {}
        if task == 1:
            found["channel_change"] = _listed(
                torch.cat([channel_distances(*pair).mean(0) for pair in pairs])
            )
        if is_last:
            found["cka"] = [linear_cka(now.flatten(1), then.flatten(1)) for now, then in pairs]
            embeddings = self._embedder(UnitEmbedding(backbone))(self._shown)
            left, lengths, _ = torch.linalg.svd(
                embeddings - embeddings.mean(0), full_matrices=False
            )
            found["embeddings"] = _listed((left * lengths)[:, :_DIMENSIONS_KEPT])
            found["labels"] = self._shown.labels.tolist()
        return found

    def _maps(self, backbone: Backbone) -> list[Tensor]:
        """The probes' maps, each as (sample, position, channel)."""
        shapes = [
            each[0].shape
            for each in _Maps(self._first).grids(torch.zeros(1, 3, *[self._probes.side] * 2))
        ]
        parts = self._embedder(_Maps(backbone))(self._probes).split([s.numel() for s in shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _listed(values: Tensor) -> list[Any]:
    return values.double().round(decimals=3).tolist()
