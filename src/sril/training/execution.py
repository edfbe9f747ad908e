"""Which device, precision and compiler a job uses."""

import ctypes
import os
import platform
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field

from sril import progress
from sril.errors import SrilError, first_line
from sril.settings import Settings

Precision = Literal["bfloat16", "float32"]
STEPS_THAT_REPAY_COMPILING = 2000


class Execution(Settings):
    device: str
    precision: Precision
    compile: bool | None
    """None leaves the choice to each stage's length."""
    may_quantise: bool = Field(default=False, exclude=True)
    """True on a CPU, unless a precision was chosen: a backbone that allows int8 then uses it."""

    @classmethod
    def choose(
        cls, device: str | None = None, precision: str | None = None, compile: bool | None = None
    ) -> Execution:
        """The fastest path on this machine, apart from what the caller fixes."""
        place = _device(device)
        if not _has_compiler(place):
            if compile:
                raise SrilError(f"no compiler for {place} was found; leave `compile` unset")
            compile = False
        may_quantise = place.type == "cpu" and precision in (None, "auto")
        if precision in (None, "auto"):
            precision = "bfloat16" if _has_bfloat16(place) else "float32"
        chosen = {"precision": precision, "compile": compile, "may_quantise": may_quantise}
        return cls.parse({"device": str(place), **chosen})

    @property
    def place(self) -> torch.device:
        return torch.device(self.device)

    @property
    def memory_format(self) -> torch.memory_format:
        """Channels-last is faster, but on MPS it gives batch norm and pooling wrong gradients."""
        return torch.contiguous_format if self.place.type == "mps" else torch.channels_last

    def compiles(self, steps: int) -> bool:
        return steps >= STEPS_THAT_REPAY_COMPILING if self.compile is None else self.compile

    def autocast(self) -> torch.autocast:
        # Cached casts would outlive the weights that a step updates.
        enabled = self.precision == "bfloat16"
        return torch.autocast(self.place.type, torch.bfloat16, enabled, cache_enabled=False)


def _device(name: str | None) -> torch.device:
    present = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count, "cpu": lambda: 1}
    if name in (None, "auto"):
        fastest = torch.device(next(kind for kind, count in present.items() if count()))
        if problem := _why_unusable(fastest):
            progress.warn(f"PyTorch cannot use the GPU, so the CPU works instead: {problem}")
        return torch.device("cpu") if problem else fastest
    kind, _, index = str(name).partition(":")
    if kind not in present or not (index or "0").isdecimal():
        raise SrilError(f"unknown device {name!r}; use cpu, cuda, cuda:N or mps")
    if int(index or 0) >= present[kind]():
        raise SrilError(f"this machine has no device {name!r}; try --device cpu")
    if problem := _why_unusable(device := torch.device(str(name))):
        raise SrilError(f"PyTorch cannot use the device {name!r} ({problem}); try --device cpu")
    return device


def _why_unusable(device: torch.device) -> str | None:
    """A card is counted even if its driver or its architecture is too old for this PyTorch."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return first_line(error)
    return None


def _has_bfloat16(device: torch.device) -> bool:
    """Only native support counts: emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _has_compiler(device: torch.device) -> bool:
    if device.type == "mps" or platform.system() == "Windows":
        return False
    if device.type == "cuda" and not (
        find_spec("triton") and torch.cuda.get_device_capability(device)[0] >= 7
    ):
        return False
    default = "clang++" if platform.system() == "Darwin" else "g++"
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return bool(shutil.which(os.environ.get("CXX", default))) and headers.exists()


@cache
def keep_freed_memory() -> None:
    """Stop glibc handing each step's activations back to the kernel and faulting them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 * 2**20)
        libc.mallopt(trim_threshold, 2**30)
