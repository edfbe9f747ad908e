"""The model as one ONNX file, checked against PyTorch before it is kept."""

import json
import logging
import warnings
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from sril.data.loading import chunks
from sril.data.preprocessing import CENTRE_SHARE
from sril.errors import SrilError, first_line
from sril.files import remove_abandoned, write_bytes
from sril.learner import int8
from sril.learner.model import View
from sril.learner.prediction import Decision
from sril.learner.state import Record
from sril.learner.trial import Trial
from sril.networks.backbone import as_images
from sril.networks.lora import merge_deltas
from sril.networks.portable import portable, suits_int8
from sril.runtime.dinov2.graph import encoder_graph
from sril.runtime.graph_builder import OPSETS
from sril.runtime.onnx_file import OnnxPredictor
from sril.runtime.predictor import Outputs, Pixels
from sril.runtime.sessions import new_session
from sril.training.randomness import generator
from sril.version import __version__

# The input is named for what it must hold, so that a script written for the other framing fails.
INPUT_FOR = {"stretch": "pixels", "centre-crop": "centre_crop", "bicubic-crop": "bicubic_crop"}
OUTPUTS = list(Outputs._fields)
_TOLERANCE = 2e-3
_LARGEST_FILE_BYTES = 2**31 - 2**24
_BATCH, _MADE_UP_PICTURES = 8, 32


class _FromPixels(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: Tensor) -> Tensor:
        return self.encoder(as_images(pixels))


class _Shipped(nn.Module):
    def __init__(self, view: View) -> None:
        super().__init__()
        self.encoder = _FromPixels(merge_deltas(deepcopy(view.encoder)))
        self.decision = deepcopy(Decision(view))
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.decision(self.encoder(pixels))


@dataclass(frozen=True)
class Int8Changes:
    """How an int8 export's answers differ from the model's in float32."""

    photos: int
    changed: int
    """How many get another label."""
    compared_on: str
    """Which photos they were, in words."""

    def __str__(self) -> str:
        return f"int8 changes {self.changed:,} of {self.photos:,} answers, on {self.compared_on}."


def require_onnx_path(path: Path) -> None:
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise SrilError(f"the export must be a file that ends in .onnx, not {path}")


def export_float32(view: View, record: Record, revision: str | None, path: Path) -> None:
    shipped, side = _Shipped(view), view.image_size
    model = _trace(shipped, _probe(2, side), _input_name(view), OUTPUTS)
    content = _with_metadata(model, view, record, revision)
    pixels = _probe(5, side)
    theirs = new_session(content).run(OUTPUTS, {_input_name(view): pixels.numpy()})
    for name, expected, found in zip(OUTPUTS, shipped(pixels), theirs, strict=True):
        # `unknown` is `familiarity` against a constant, and could flip right at the threshold.
        if name != "unknown" and not expected.allclose(torch.tensor(found), _TOLERANCE, _TOLERANCE):
            raise SrilError(f"ONNX Runtime and PyTorch disagree on {name}; nothing was written")
    _write(path, content)


def export_int8(
    view: View, record: Record, revision: str | None, path: Path, trial: Trial
) -> Int8Changes:
    """The encoder shrinks. The classifier stays in float32: it is small, and sensitive."""
    shipped, side, name = _Shipped(view), view.image_size, _input_name(view)
    example = _probe(2, side)
    if suits_int8(view.encoder) and (network := portable(view.encoder, may_quantise=True)):
        encoder = int8.photo_by_photo(encoder_graph(network.encoder, network.weights()), name, side)
    else:
        encoder = int8.shrink_weights(_trace(shipped.encoder, example, name, [int8.EMBEDDING]))
    decision = _trace(shipped.decision, shipped.encoder(example), int8.EMBEDDING, OUTPUTS)
    content = _with_metadata(int8.joined(encoder, decision), view, record, revision)
    changes = _compare(OnnxPredictor(new_session(content)), shipped, trial)
    _write(path, content)
    return changes


def _compare(exported: OnnxPredictor, shipped: _Shipped, trial: Trial) -> Int8Changes:
    def count_changes(batches: Iterable[Pixels]) -> list[bool]:
        differs = []
        for pixels in (batch for each in batches for batch in chunks(each, _BATCH)):
            expected = shipped(torch.from_numpy(np.stack(pixels)))[0].argmax(1).numpy()
            differs += (exported.outputs(pixels).probabilities.argmax(1) != expected).tolist()
        return differs

    differs, compared_on = count_changes(trial.batches), trial.description
    if not differs:
        differs = count_changes([list(_probe(_MADE_UP_PICTURES, exported.image_size).numpy())])
        compared_on = "made-up pictures; give --photos (photos=) to try real ones"
    return Int8Changes(len(differs), sum(differs), compared_on)


def _input_name(view: View) -> str:
    return INPUT_FOR[view.preprocessing.framing]


def _with_metadata(
    model: onnx.ModelProto, view: View, record: Record, revision: str | None
) -> bytes:
    crops = view.preprocessing.framing != "stretch"
    as_json = {
        "classes": view.classes,
        "image_size": view.image_size,
        "colours": view.preprocessing.colours,
        "framing": view.preprocessing.framing,
        "centre_share": CENTRE_SHARE if crops else None,
        "mean": record.backbone.mean,
        "std": record.backbone.std,
        "unknown_below": view.calibration.unknown_below,
        "accept_from": view.calibration.accept_from,
        "task": view.descriptor,
    }
    as_text = {"revision": revision or "", "method": record.method, "sril_version": __version__}
    onnx.helper.set_model_props(model, {k: json.dumps(v) for k, v in as_json.items()} | as_text)
    return model.SerializeToString()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path)
    write_bytes(path, content)


def _trace(
    module: nn.Module, example: Tensor, input_name: str, output_names: list[str]
) -> onnx.ModelProto:
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _LARGEST_FILE_BYTES:
        raise SrilError("this model is past the 2 GiB that one ONNX file can hold")
    # The exporter's warnings are about its own internals.
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[input_name],
                output_names=output_names,
                opset_version=OPSETS[""],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise SrilError(f"PyTorch cannot export this backbone to ONNX: {cause}") from None
    finally:
        for log, level in levels.items():
            log.setLevel(level)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this computer.
    return program.model_proto


def _probe(images: int, side: int) -> Tensor:
    """Smooth random pictures, which a network tells apart better than noise."""
    coarse = 255 * torch.rand(images, 3, 6, 6, generator=generator("export"))
    smooth = nn.functional.interpolate(coarse, side, mode="bilinear")
    return smooth.permute(0, 2, 3, 1).to(torch.uint8).contiguous()
