"""Opening a model folder without torch, by the `summary` that a save leaves in `model.json`.

A summary only repeats what PyTorch would work out from the states. Where it is missing or out of
date, or the model is of a kind that only PyTorch runs, the functions here return None.
"""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from sril.data.preprocessing import Preprocessing
from sril.errors import SrilError, first_line
from sril.runtime.classifiers import CLASSIFIERS, Scores
from sril.runtime.dinov2.encoder import Encoder
from sril.runtime.dinov2.network import Network, open_network
from sril.runtime.index import damaged, is_archived, name_for, read_index
from sril.runtime.leftovers import finish_interrupted_save
from sril.runtime.predictor import OpenModel, Outputs, Pixels, Predictor
from sril.runtime.sessions import one_to_a_core
from sril.runtime.tasks import refuse_task
from sril.settings import Settings

Json = dict[str, Any]
_ReadTensors = Callable[[dict[str, str]], dict[str, np.ndarray]]


class Wiring(Settings):
    """Which stored tensors predict, and how. A dictionary maps each role to a tensor's name."""

    encoder: Encoder
    encoder_tensors: dict[str, str]
    classifier: str
    """A key of `CLASSIFIERS`."""
    classifier_tensors: dict[str, str]


def stamped(summary: Json, states: list[Json]) -> Json:
    """`summary` with a checksum of itself and of the states that it was made from."""
    content = {key: value for key, value in summary.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps([content, states]).encode())
    return {**content, "checksum": digest.hexdigest()[:32]}


def read_info(folder: Path) -> Json | None:
    """What `Learner.info` gives."""
    return _read(folder, "info", lambda index, _: index["summary"]["info"])


def open_folder(folder: Path) -> OpenModel | None:
    return _read(folder, "wiring", _opened)


def _opened(index: Json, read_tensors: _ReadTensors) -> OpenModel:
    wiring = Wiring.parse(index["summary"]["wiring"], "entry")
    network = open_network(wiring.encoder, partial(read_tensors, wiring.encoder_tensors))
    classifier = partial(CLASSIFIERS[wiring.classifier], **read_tensors(wiring.classifier_tensors))
    predictor = _FolderPredictor(index["states"][0], network, classifier)

    def for_task(task: str | None) -> Predictor:
        refuse_task(task)
        return predictor

    return OpenModel(index["revision"], predictor.classes, [], for_task)


class _FolderPredictor(Predictor):
    def __init__(
        self, state: Json, network: Network, classifier: Callable[[np.ndarray], Scores]
    ) -> None:
        side, preprocessing = state["backbone"]["image_size"], state["preprocessing"]
        self._calibration = state["calibration"]
        accept_from = self._calibration["accept_from"]
        super().__init__(state["classes"], side, Preprocessing.parse(preprocessing), accept_from)
        self._network, self._classifier = network, classifier

    def outputs(self, pixels: Pixels) -> Outputs:
        return Outputs(*one_to_a_core(self._outputs_of, pixels))

    def _outputs_of(self, photo: np.ndarray) -> Outputs:
        logits, familiarity = self._classifier(self._network.embed_one(photo))
        odds = np.exp((logits - logits.max(1, keepdims=True)) / self._calibration["temperature"])
        threshold = self._calibration["unknown_below"]
        unknown = familiarity < (-np.inf if threshold is None else threshold)
        return Outputs(odds / odds.sum(1, keepdims=True), unknown, familiarity)


def _read[Result](
    folder: Path, part: str, use: Callable[[Json, _ReadTensors], Result]
) -> Result | None:
    """Check the current state's files, and `use` them if the summary has that `part`."""
    index = read_index(folder)
    summary = index.get("summary")
    is_current = isinstance(summary, dict) and summary == stamped(summary, index["states"])
    if not is_current or not index["summary"].get(part):
        return None
    try:
        with ExitStack() as opened:
            file_of: dict[str, Any] = {}
            for name in index["states"][0]["files"]:
                file = opened.enter_context(safe_open(folder / name, "numpy"))
                if not all(map(is_archived, file.keys())) and name_for(folder / name) != name:
                    raise SrilError(f"{name} fails its checksum")
                file_of |= dict.fromkeys(file.keys(), file)
            result = use(
                index, lambda names: {r: file_of[n].get_tensor(n) for r, n in names.items()}
            )
    except FileNotFoundError:
        if read_index(folder)["revision"] != index["revision"]:  # A save overtook this read.
            return _read(folder, part, use)
        raise damaged(folder, f"{name} is missing") from None
    except SafetensorError:
        raise damaged(folder, f"{name} fails its checksum") from None
    except (SrilError, KeyError) as error:
        raise damaged(folder, first_line(error)) from None
    finish_interrupted_save(folder)
    return result
