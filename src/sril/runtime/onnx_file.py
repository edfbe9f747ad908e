"""Opening a file that `sril export` wrote."""

import hashlib
import json
from functools import partial
from pathlib import Path
from typing import Any

from sril.data.preprocessing import Preprocessing
from sril.errors import SrilError
from sril.runtime.predictor import OpenModel, Outputs, Pixels, Predictor
from sril.runtime.sessions import new_session, one_to_a_core, run
from sril.runtime.tasks import refuse_task, task_index


def is_onnx_file(path: Path) -> bool:
    return path.is_file() or (path.suffix.lower() == ".onnx" and not path.is_dir())


class OnnxPredictor(Predictor):
    def __init__(self, session: Any) -> None:
        about = session.get_modelmeta().custom_metadata_map
        # Files from 0.1.0 name no preprocessing, and their models read colours as stored.
        unnamed: Any = "centre-crop" if json.loads(about.get("centre_share", "null")) else "stretch"
        preprocessing = Preprocessing(
            colours=json.loads(about.get("colours", '"as-stored"')),
            framing=json.loads(about["framing"]) if "framing" in about else unnamed,
        )
        accept_from = json.loads(about.get("accept_from", "null"))
        classes = json.loads(about["classes"])
        super().__init__(classes, int(about["image_size"]), preprocessing, accept_from)
        self._session = session

    def outputs(self, pixels: Pixels) -> Outputs:
        return Outputs(*one_to_a_core(partial(run, self._session), pixels))


def open_onnx_file(path: Path) -> OpenModel:
    if not path.exists():
        raise SrilError(f"{path} does not exist; give a file that `sril export` wrote")
    content = path.read_bytes()
    try:
        session = new_session(content)
    except SrilError as error:
        raise SrilError(f"{path} is damaged, or is not an ONNX file: {error}") from None
    about = session.get_modelmeta().custom_metadata_map
    if "sril_version" not in about:
        raise SrilError(f"{path} is another program's ONNX file; give one that `sril export` wrote")
    try:
        predictor, descriptor = OnnxPredictor(session), json.loads(about.get("task", "null"))
    except KeyError, ValueError:
        raise SrilError(f"{path} is damaged: its metadata is incomplete; export it again") from None
    tasks = [] if descriptor is None else [descriptor]

    def for_task(task: str | None) -> Predictor:
        """A file holds at most one task, so it need not be named."""
        if tasks and task is not None:
            task_index(tasks, task)
        else:
            refuse_task(task)
        return predictor

    revision = about.get("revision") or hashlib.sha256(content).hexdigest()[:32]
    return OpenModel(revision, predictor.classes, tasks, for_task)
