"""The hardware and software behind a figure."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from sril.training import ranks
from sril.training.execution import Execution
from sril.version import __version__


def hardware(execution: Execution) -> dict[str, Any]:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", details.read_text() if details.exists() else "")
    on_gpu = execution.place.type == "cuda"
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": named[1] if named else platform.processor(),
        "threads": torch.get_num_threads(),
        "processes": ranks.count(),
        "gpu": torch.cuda.get_device_name(execution.place) if on_gpu else None,
    }


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "timm", "numpy")}
    return {"sril": __version__, "python": platform.python_version(), **libraries}
