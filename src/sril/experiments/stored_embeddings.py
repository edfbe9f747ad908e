"""A frozen backbone's embeddings, kept in the cache for later runs.

A file holds the rows of one call and their images' keys. Its name starts with a hash of all else
that decides those rows. Images are found one by one, so another order or split finds them too.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from sril import progress
from sril.code_identity import digest, package_digest
from sril.data.images import ImageSet, split_keys
from sril.data.preprocessing import Preprocessing
from sril.files import cache_folder, remove_abandoned, write_bytes
from sril.learner.model import Model
from sril.networks.backbone import as_images
from sril.networks.own_backbone import is_own
from sril.networks.sharing import frozen_weights
from sril.training.execution import Execution
from sril.training.inference import Embedder, Preparation
from sril.training.loop import Trainer

MOST_BYTES = 2 * 2**30
_LIBRARIES = ("torch", "timm", "pillow", "numpy")


def may_store_embeddings(model: Model) -> bool:
    """Only if sril's own code computes them: a user's could depend on anything."""
    is_built_in = type(model.method).__module__.startswith("sril.") and not model.method.plugins
    is_known = is_built_in and not is_own(model.record.backbone.architecture)
    return is_known and not model.method.trains_weights


@dataclass
class StoringTrainer(Trainer):
    preprocessing: Preprocessing = field(kw_only=True)
    _hashed: dict[int, tuple[Tensor, str]] = field(default_factory=dict, init=False)
    """Frozen weights by id, each held so that no later tensor takes that id."""

    def embedder(self, encoder: nn.Module, largest_batch: int | None) -> Embedder:
        for weight in frozen_weights(encoder).values():
            if id(weight) not in self._hashed:
                self._hashed[id(weight)] = weight, _hash(weight)
        tensors = {
            name: self._hashed[id(tensor)][1] if id(tensor) in self._hashed else _hash(tensor)
            for name, tensor in (*encoder.named_parameters(), *encoder.named_buffers())
        }
        # Two architectures can differ in nothing else than a backbone's spec, such as their heads.
        network = repr(encoder), [getattr(part, "spec", None) for part in encoder.modules()]
        how = self.execution.place.type, self.execution.precision, self.execution.may_quantise
        code = package_digest(), [*map(version, _LIBRARIES)]
        key = digest(tensors, network, self.preprocessing, how, code)
        return _StoringEmbedder(encoder, self.execution, largest_batch, key)


def _hash(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest()


class _StoringEmbedder(Embedder):
    def __init__(
        self, encoder: nn.Module, execution: Execution, largest_batch: int | None, key: str
    ) -> None:
        super().__init__(encoder, execution, largest_batch)
        self._key = key

    def __call__(
        self, images: ImageSet, prepare: Preparation = as_images, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        if prepare is not as_images:
            return super().__call__(images, prepare, dtype)
        folder, prefix = cache_folder("embeddings"), digest(self._key, images.side, dtype)[:32]
        keys = split_keys(images.keys)
        found = _read(folder, prefix, set(keys))
        if (missing := np.array([key not in found for key in keys])).any():
            new = images[missing]
            rows = super().__call__(new, prepare, dtype)
            _write(folder / f"{prefix}-{uuid4().hex}.safetensors", new.keys, rows)
            if missing.all():
                return rows
            found |= zip(split_keys(new.keys), rows, strict=True)
        return torch.stack([found[key] for key in keys])


def _read(folder: Path, prefix: str, wanted: set[bytes]) -> dict[bytes, Tensor]:
    found: dict[bytes, Tensor] = {}
    for path in sorted(folder.glob(f"{prefix}-*.safetensors")):
        # Another run may have just removed it. The rows of a damaged one are computed again.
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            keys = split_keys(file.get_tensor("keys").numpy())
            if useful := [row for row, key in enumerate(keys) if key in wanted]:
                rows = file.get_tensor("rows")[useful]
                found |= zip((keys[row] for row in useful), rows, strict=True)
                os.utime(path)
    return found


def _write(path: Path, keys: np.ndarray, rows: Tensor) -> None:
    """First makes room, by removing the files that were used longest ago."""
    content = save({"keys": torch.tensor(keys), "rows": rows})
    if len(content) > MOST_BYTES:
        return
    try:
        remove_abandoned(path)
        stored = {}
        for file in path.parent.glob("*.safetensors"):
            with suppress(FileNotFoundError):
                stored[file] = file.stat()
        total = len(content)
        for file in sorted(stored, key=lambda each: -stored[each].st_mtime_ns):
            total += stored[file].st_size
            if total > MOST_BYTES:
                file.unlink(missing_ok=True)
        write_bytes(path, content)
    except OSError as error:
        progress.warn(f"the embeddings were not cached: {error.strerror}")
