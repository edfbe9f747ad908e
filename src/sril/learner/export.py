"""The model as one ONNX file, checked against PyTorch before it is kept."""

import json
import logging
import warnings
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from sril.data.preprocessing import CENTRE_SHARE
from sril.errors import SrilError, first_line
from sril.files import remove_abandoned, write_bytes
from sril.learner.model import View
from sril.learner.prediction import Decision
from sril.learner.state import Record
from sril.networks.backbone import as_images
from sril.networks.lora import merge_deltas
from sril.runtime.predictor import Outputs
from sril.runtime.sessions import new_session
from sril.training.randomness import generator
from sril.version import __version__

# The input is named for what it must hold, so that a script written for the other framing fails.
INPUT_FOR = {"stretch": "pixels", "centre-crop": "centre_crop"}
OUTPUTS = list(Outputs._fields)
_TOLERANCE = 2e-3
_LARGEST_FILE_BYTES = 2**31 - 2**24


class _Shipped(nn.Module):
    def __init__(self, view: View) -> None:
        super().__init__()
        self.encoder = view.encoder
        self.decision = Decision(view)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.decision(self.encoder(as_images(pixels)))


def export_onnx(view: View, record: Record, revision: str | None, path: Path) -> None:
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise SrilError(f"the export must be a file that ends in .onnx, not {path}")
    shipped = merge_deltas(deepcopy(_Shipped(view))).eval().requires_grad_(False)
    if sum(tensor.nbytes for tensor in shipped.state_dict().values()) > _LARGEST_FILE_BYTES:
        raise SrilError("this model is past the 2 GiB that one ONNX file can hold")
    side, preprocessing = record.backbone.image_size, record.preprocessing
    program = _trace(shipped, INPUT_FOR[preprocessing.framing], _probe(2, side))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this computer.
    program.model.metadata_props.update(
        classes=json.dumps(view.classes),
        image_size=str(side),
        colours=json.dumps(preprocessing.colours),
        centre_share=json.dumps(CENTRE_SHARE if preprocessing.framing == "centre-crop" else None),
        mean=json.dumps(record.backbone.mean),
        std=json.dumps(record.backbone.std),
        unknown_below=json.dumps(view.calibration.unknown_below),
        accept_from=json.dumps(view.calibration.accept_from),
        revision=revision or "",
        task=json.dumps(view.descriptor),
        method=record.method,
        sril_version=__version__,
    )
    content = program.model_proto.SerializeToString()
    _require_agreement(content, shipped, _probe(5, side))
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path)
    write_bytes(path, content)


def _trace(shipped: nn.Module, input_name: str, example: Tensor) -> "torch.onnx.ONNXProgram":
    # The exporter's warnings are about its own internals.
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnxscript"))}
    for log in levels:
        log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                shipped,
                (example,),
                input_names=[input_name],
                output_names=OUTPUTS,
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
    return program


def _probe(images: int, side: int) -> Tensor:
    """Smooth random pictures, which a network tells apart better than noise."""
    coarse = 255 * torch.rand(images, 3, 6, 6, generator=generator("export"))
    smooth = nn.functional.interpolate(coarse, side, mode="bilinear")
    return smooth.permute(0, 2, 3, 1).to(torch.uint8).contiguous()


def _require_agreement(content: bytes, shipped: nn.Module, pixels: Tensor) -> None:
    session = new_session(content)
    theirs = session.run(OUTPUTS, {session.get_inputs()[0].name: pixels.numpy()})
    for name, expected, found in zip(OUTPUTS, shipped(pixels), theirs, strict=True):
        # `unknown` is `familiarity` against a constant, and could flip right at the threshold.
        if name != "unknown" and not expected.allclose(torch.tensor(found), _TOLERANCE, _TOLERANCE):
            raise SrilError(f"ONNX Runtime and PyTorch disagree on {name}; nothing was written")
