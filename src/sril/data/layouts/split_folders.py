"""Sibling folders that are a data set's splits, such as `train/` and `test/`."""

from collections.abc import Callable
from dataclasses import replace

from sril.data.folders import Folder
from sril.data.layouts.request import Request
from sril.data.listing import Listing, NoLabelsError
from sril.data.splits import (
    are_all_splits,
    choices,
    describe_split,
    kind_of,
    split_name,
    splits_among,
)


def find(folder: Folder, request: Request) -> list[Folder]:
    """The subfolders that are splits. Among other folders of photos, `train/` may be a class."""
    by_name = {each.name: each for each in folder.photo_folders}
    splits = [by_name[name] for name in splits_among(by_name)]
    if any(each.photo_folders and kind_of(each.name) == "train" for each in splits):
        return splits
    if any(name in each.files for each in splits for name in ("_classes.csv", "metadata.jsonl")):
        return splits
    return splits if are_all_splits(by_name) and not all(map(request.knows, splits)) else []


def candidates(folder: Folder, splits: list[Folder], request: Request) -> list[tuple[Folder, str]]:
    """The splits that could serve, best first, each with its description."""
    by_name = {each.name: each for each in splits}
    siblings = [each.name for each in folder.photo_folders]
    if not (names := choices(by_name, request.split, folder)):
        wanted = "training" if request.split == "train" else "test or validation"
        raise NoLabelsError(f"{folder} has no {wanted} split; give the subfolder to use")
    return [(by_name[name], describe_split(name, siblings)) for name in names]


def read(
    folder: Folder, request: Request, read_folder: Callable[[Folder, Request], Listing]
) -> Listing | None:
    """The first split that has labels: competitions publish `test/` without them."""
    if not (splits := find(folder, request)):
        return None
    failures = []
    for split, description in candidates(folder, splits, request):
        try:
            return replace(read_folder(split, request), split=description)
        except NoLabelsError as failure:
            failures.append(failure)
    raise failures[0]


def is_inside_a_namesake(folder: Folder) -> bool:
    """True for `test/test/` and `test/unlabeled/`, which are no classes. `train/train/` may be."""
    parent = folder.parent
    if not (parent and parent.parent and split_name(folder.name) and split_name(parent.name)):
        return False
    return len(parent.parent.photo_folders) > 1 and (
        folder.name == parent.name or kind_of(folder.name) is None
    )
