"""ILSVRC 2012 as it is distributed: which files belong to which class."""

import csv
import json
import tarfile
from pathlib import Path

from sril.data.folders import Place, photos_under, stem_of
from sril.errors import SrilError, count, first_line

CLASSES = {"imagenet100": 100, "imagenet100-lucir": 100, "imagenet1000": 1000}
_DEVKIT = "ILSVRC2012_devkit_t12"
Files = dict[str, list[Place]]


def listed_classes(name: str) -> list[str]:
    """A subset's WordNet ids. Other data sets have no list."""
    return json.loads(Path(__file__).with_name("imagenet_subsets.json").read_bytes()).get(name, [])


def find_files(name: str, location: Path) -> tuple[Files, Files]:
    """The training and validation photos, by class. Exactly enough classes serve as they are."""
    places = (location, location / "ILSVRC/Data/CLS-LOC", location / "Data/CLS-LOC")
    root = next((place for place in places if (place / "train").is_dir()), location)
    held_out = next((root / split for split in ("val", "test") if (root / split).is_dir()), None)
    if held_out is None or not (root / "train").is_dir():
        _refuse_packed_classes(root, [])
        _refuse_packed_classes(root / "train", [each.name for each in root.glob("train/*/")])
        raise SrilError(f"{location} has no train/ and val/; unpack ImageNet's archives there")
    present = sorted(folder.name for folder in (root / "train").glob("[!._]*") if folder.is_dir())
    wanted = present if len(present) == CLASSES[name] else listed_classes(name)
    if not wanted or not set(wanted) <= set(present):
        _refuse_packed_classes(root / "train", present)
        raise SrilError(
            f"{root / 'train'} has {len(present)} class folders, without all of {name}'s; "
            "for other images add --set data=folders --set stream=true"
        )
    train = _in_class_folders(root / "train", wanted)
    is_sorted = any(held_out.glob("[!._]*/"))
    val = _in_class_folders(held_out, wanted) if is_sorted else _flat(held_out, wanted)
    for split, files in ((root / "train", train), (held_out, val)):
        if missing := [wnid for wnid in wanted if not files[wnid]]:
            raise SrilError(f"{split} has no photos of {missing[0]}")
    return train, val


def _refuse_packed_classes(folder: Path, unpacked: list[str]) -> None:
    """The official training archive unpacks to one more archive for each class."""
    if packed := sorted({file.stem for file in folder.glob("n[0-9]*.tar")} - set(unpacked)):
        raise SrilError(
            f"{folder} holds {count(len(packed), 'class')} still packed; unpack each into a folder "
            f"of its name in train/, such as {packed[0]}.tar into train/{packed[0]}/"
        )


def _in_class_folders(split: Path, wanted: list[str]) -> Files:
    return {wnid: photos_under(split / wnid) if (split / wnid).is_dir() else [] for wnid in wanted}


def _flat(split: Path, wanted: list[str]) -> Files:
    labels = _validation_labels(split.parent)
    files: Files = {wnid: [] for wnid in wanted}
    for path in photos_under(split):
        if stem_of(path.name) not in labels:
            raise SrilError(f"{path} is not in ImageNet's list of validation labels")
        files.get(labels[stem_of(path.name)], []).append(path)
    return files


def _validation_labels(root: Path) -> dict[str, str]:
    """From Kaggle's solution file, or from the official development kit."""
    for folder in (root, *root.resolve().parents[:3]):
        solution, kit = folder / "LOC_val_solution.csv", folder / f"{_DEVKIT}.tar.gz"
        try:
            if solution.is_file():
                rows = csv.DictReader(solution.read_text("utf-8-sig").splitlines())
                return {row["ImageId"]: row["PredictionString"].split()[0] for row in rows}
            if kit.is_file():
                return _from_kit(kit)
        except (KeyError, IndexError, ValueError, EOFError, tarfile.TarError) as error:
            raise SrilError(
                f"the validation labels in {folder} are damaged: {first_line(error)}"
            ) from None
    raise SrilError(
        f"{root / 'val'} has no class folders; "
        f"put {_DEVKIT}.tar.gz or LOC_val_solution.csv beside it"
    )


def _from_kit(file: Path) -> dict[str, str]:
    from scipy.io import loadmat

    with tarfile.open(file) as kit:
        meta, truth = (
            kit.extractfile(f"{_DEVKIT}/data/{name}")
            for name in ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
        )
        assert truth
        wnids = {int(row[0]): str(row[1]) for row in loadmat(meta, squeeze_me=True)["synsets"]}
        numbers = enumerate(truth.read().split(), start=1)
        return {f"ILSVRC2012_val_{at:08}": wnids[int(number)] for at, number in numbers}
