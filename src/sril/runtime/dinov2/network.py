"""An encoder that is ready to embed, built once and shared by all who use the same weights."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from threading import Lock
from weakref import WeakValueDictionary

import numpy as np

from sril.errors import SrilError
from sril.runtime.dinov2.encoder import Encoder, Weights, checksum
from sril.runtime.dinov2.graph import encoder_graph
from sril.runtime.graph_cache import cached_graph
from sril.runtime.predictor import Pixels
from sril.runtime.sessions import new_session, one_to_a_core, run

_in_use: WeakValueDictionary[Encoder, Network] = WeakValueDictionary()
_opening = Lock()


class Network:
    def __init__(self, graph: bytes) -> None:
        self._session = new_session(graph)

    def embed(self, pixels: Pixels | np.ndarray) -> np.ndarray:
        """float32 (photos, width). Threads may call it at once."""
        return one_to_a_core(lambda photo: [self.embed_one(photo)], pixels)[0]

    def embed_one(self, photo: np.ndarray) -> np.ndarray:
        """float32 (1, width), computed in the calling thread."""
        return run(self._session, photo)[0]


def open_network(encoder: Encoder, read_weights: Callable[[], Weights]) -> Network:
    """The weights are read only if no graph of them is at hand."""

    def build() -> bytes:
        weights = read_weights()
        if checksum(weights) != encoder.checksum:
            raise SrilError("the backbone's weights fail their checksum")
        return encoder_graph(encoder, weights)

    with _opening:
        if (network := _in_use.get(encoder)) is None:
            # Trained weights carry a trace of photos, which must not outlive the model.
            graph = cached_graph(_key(encoder), build) if encoder.pretrained_only else build()
            network = _in_use[encoder] = Network(graph)
        return network


def _key(encoder: Encoder) -> str:
    """Covers the code that builds a graph too, so that an upgrade never finds a stale one."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.with_name("graph_builder.py")]
    content = b"".join([encoder.model_dump_json().encode(), *map(Path.read_bytes, sources)])
    return hashlib.sha256(content).hexdigest()[:32]
