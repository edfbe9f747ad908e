"""Which level of nested folders holds the classes: `2024-01/cat/` or `cat/2024-01/`."""

import re
from collections import Counter

from sril.data.folders import Folder
from sril.data.layouts import split_folders
from sril.data.layouts.request import Request, level_option
from sril.data.splits import split_name
from sril.errors import SrilError, listing

_YEAR, _MONTH, _DAY = r"(?:19[89]|20[0-4])\d", r"(?:0?[1-9]|1[0-2])", r"(?:0?[1-9]|[12]\d|3[01])"
_MONTH_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_GAP = "[-_. ]"
_DATE_FORMS = (
    rf"{_YEAR}{_GAP}?(?:[qw]\d\d?|{_MONTH_NAME})",
    rf"{_YEAR}{_GAP}{_MONTH}(?:{_GAP}{_DAY}(?:[-_ t][\d\-_.:]+)?)?",
    rf"{_YEAR}(?:0[1-9]|1[0-2])(?:[0-3]\d(?:[-_ t]\d+)?)?",
    rf"(?:{_DAY}{_GAP})?{_DAY}{_GAP}{_YEAR}",
    rf"(?:{_DAY}{_GAP}?)?{_MONTH_NAME}(?:{_GAP}?\d{{1,4}}){{0,2}}",
    rf"{_YEAR}年\d\d?月(?:\d\d?日)?",
    _YEAR,
)
_DATE = re.compile(rf"(?<![a-z\d])(?:{'|'.join(_DATE_FORMS)})(?![a-z\d])")


def descend(folder: Folder, level: int | None, request: Request) -> tuple[list[Folder], str | None]:
    """The folders whose subfolders are the classes, and the split that was taken on the way."""
    parents, split = [folder], None
    while parents[0].level + 1 != level:
        splits = [split_folders.find(parent, request) for parent in parents]
        if level is None and not any(splits) and _are_classes(_children(parents), request):
            break
        below = []
        for parent, its_splits in zip(parents, splits, strict=True):
            if its_splits:
                chosen, split = split_folders.candidates(parent, its_splits, request)[0]
            below += [chosen] if its_splits else parent.photo_folders
        if not below:
            raise SrilError(f"{folder} has no folders of photos at level {level}")
        parents = below
    return parents, split


def _children(folders: list[Folder]) -> list[Folder]:
    return [child for folder in folders for child in folder.photo_folders]


def _are_classes(outer: list[Folder], request: Request) -> bool:
    """True for `outer`, false for the level below it, and a refusal if it could be either."""
    inner = _children(outer)
    nested = [folder for folder in outer if len(folder.photos) < 2 and folder.photo_folders]
    if 2 * len(nested) <= len(outer) or all(map(request.knows, outer)):
        return True
    places = Counter(folder.name.casefold() for folder in inner)
    repeated = [count for count in places.values() if count > 1]
    is_crossed = len(repeated) > 1 and 2 * sum(repeated) >= len(inner)
    outer_known, inner_known = any(map(request.knows, outer)), sum(map(request.knows, inner))
    if not outer_known and inner_known > (0 if is_crossed else len(inner) / 2):
        return False
    if outer_known and not inner_known:
        return True
    if not _are_batches(outer):
        if not is_crossed or _are_batches(inner):
            return True
    elif _are_batches(inner):
        if all(folder.photo_folders for folder in inner):
            return False
    elif repeated:
        return False
    level = outer[0].level
    raise SrilError(
        f"in {outer[0].parent}, the classes may be {_names(outer)} or {_names(inner)}; "
        f"choose {level_option(level)} for the first, or {level_option(level + 1)} for the second"
    )


def _are_batches(folders: list[Folder]) -> bool:
    """True if the names differ only by a date or a split: `shoot 2024-01`, `shoot 2024-02`."""
    names = {folder.name for folder in folders}
    splits = [each for each in map(split_name, names) if each and each.kind]
    if len(splits) == len(names) and len({each.rest for each in splits}) == 1:
        return True
    undated = [_DATE.subn("", name.casefold()) for name in names]
    return all(dates for _, dates in undated) and len({rest for rest, _ in undated}) == 1


def _names(folders: list[Folder]) -> str:
    return f"({listing(dict.fromkeys(folder.name for folder in folders), 4)})"
