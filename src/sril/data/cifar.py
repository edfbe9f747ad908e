"""CIFAR-100 as its authors distribute it: the Python or binary version, packed or unpacked."""

import pickle
import tarfile
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from sril import progress
from sril.errors import SrilError, first_line
from sril.files import cache_folder
from sril.locks import waited_for

CLASSES = 100
_VERSIONS = (("train", "test", "meta"), ("train.bin", "test.bin", "fine_label_names.txt"))
_NAMES = ("cifar-100-python", "cifar-100-binary")
_ARRAY_PARTS = {"_reconstruct", "_frombuffer", "ndarray", "dtype"}
_IMAGE_BYTES = 3 * 32 * 32

Labelled = tuple[np.ndarray, np.ndarray]


def find_official(location: Path) -> Path | None:
    """The unpacked folder or the archive, if `location` is one or holds one."""
    if location.is_file():
        return location
    for folder in (location, *(location / name for name in _NAMES)):
        if any((folder / version[0]).is_file() for version in _VERSIONS):
            return folder
    archives = (location / f"{name}.tar.gz" for name in _NAMES)
    return next((archive for archive in archives if archive.is_file()), None)


def download() -> Path:
    from torchvision.datasets import CIFAR100
    from torchvision.datasets.utils import download_url

    archive = cache_folder("data") / CIFAR100.filename
    if not archive.exists():
        progress.note(f"Downloading CIFAR-100 (169 MB) to {archive}.")
    try:
        with waited_for(archive.with_suffix(".lock"), "downloading it"):
            download_url(CIFAR100.url, archive.parent, archive.name, CIFAR100.tgz_md5)
    except (OSError, RuntimeError) as error:
        raise SrilError(
            f"cannot download {CIFAR100.url} ({first_line(error)}); give a copy with --data"
        ) from None
    return archive


def read_official(location: Path) -> tuple[Labelled, Labelled, list[str]]:
    """The training set, the test set and the class names."""
    try:
        files = _files(location)
        if "train.bin" in files:
            train, test = (_from_binary(files[name]) for name in _VERSIONS[1][:2])
            names = files["fine_label_names.txt"].decode().split()
        else:
            train, test = (_from_pickle(files[name]) for name in _VERSIONS[0][:2])
            names = _ArraysOnly(BytesIO(files["meta"]), encoding="latin1").load()[
                "fine_label_names"
            ]
        for pixels, labels in (train, test):
            if len(pixels) != len(labels) or set(labels.tolist()) != set(range(len(names))):
                raise ValueError("its images, labels and class names do not match")
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise SrilError(f"{location} is not a whole copy of CIFAR-100: {problem}") from None
    return train, test, names


def _files(location: Path) -> dict[str, bytes]:
    wanted = {name for version in _VERSIONS for name in version}
    if location.is_dir():
        return {n: (location / n).read_bytes() for n in wanted if (location / n).is_file()}
    with tarfile.open(location) as archive:
        return {
            name: content.read()
            for member in archive
            if (name := Path(member.name).name) in wanted
            and (content := archive.extractfile(member))
        }


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not image data")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _from_pickle(content: bytes) -> Labelled:
    batch = _ArraysOnly(BytesIO(content), encoding="latin1").load()
    return _channels_last(batch["data"]), np.array(batch["fine_labels"])


def _from_binary(content: bytes) -> Labelled:
    """A record is the coarse label, the fine label and the pixels."""
    records = np.frombuffer(content, np.uint8).reshape(-1, 2 + _IMAGE_BYTES)
    return _channels_last(records[:, 2:]), records[:, 1]


def _channels_last(planes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), np.uint8)
