"""Reading a model folder's `model.json`, and checking the tensor files that it names."""

import hashlib
import json
import mmap
import re
from pathlib import Path
from typing import Any

from sril.errors import SrilError

FORMAT = "sril-model"
FORMAT_VERSION = 3
INDEX = "model.json"
LOCK = ".sril-lock"
TENSOR_FILE = re.compile(r"sril-[0-9a-f]{32}\.safetensors")


def is_archived(tensor_name: str) -> bool:
    """Stored embeddings are large, and prediction does without them."""
    return tensor_name.startswith(("method.archive.", "checks.embeddings"))


def damaged(folder: Path, problem: str) -> SrilError:
    return SrilError(f"the model in {folder} is damaged: {problem}; restore it from a copy")


def read_index(folder: Path) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        problem = f"has no {INDEX}" if folder.exists() else "does not exist"
        raise SrilError(f"{folder} {problem}; give a folder that `sril learn` or `sril run` made")
    try:
        index = json.loads((folder / INDEX).read_bytes())
    except ValueError:
        raise damaged(folder, f"{INDEX} is not valid JSON") from None
    if not isinstance(index, dict) or index.get("format") != FORMAT:
        raise SrilError(f"{folder} is not a sril model: its {INDEX} is another program's")
    version = index.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise SrilError(
            f"{folder} has model format {version}, and this sril reads up to {FORMAT_VERSION}; "
            "upgrade sril"
        )
    states = index.get("states")
    whole = isinstance(states, list) and states and all(_names_files(entry) for entry in states)
    if version not in range(1, FORMAT_VERSION + 1) or not whole or "revision" not in index:
        raise damaged(folder, f"{INDEX} is incomplete")
    return index


def _names_files(entry: Any) -> bool:
    files = entry.get("files") if isinstance(entry, dict) else None
    return isinstance(files, list) and all(TENSOR_FILE.fullmatch(str(name)) for name in files)


def name_for(content: mmap.mmap | Path) -> str:
    if isinstance(content, Path):
        with content.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    else:
        digest = hashlib.sha256(content)
    return f"sril-{digest.hexdigest()[:32]}.safetensors"
