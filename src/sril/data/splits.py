"""The names that people give to the training and held-out parts of a data set."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Literal, NamedTuple

from sril.errors import SrilError, listing

Split = Literal["train", "test"]
_IN_ORDER_OF_CHOICE: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training", "trainval"),
    "test": (
        "test",
        "testing",
        "val",
        "valid",
        "validation",
        "eval",
        "evaluation",
        "holdout",
        "dev",
    ),
}
_NEITHER = ("pred", "predict", "prediction", "unlabeled", "unlabelled", "extra")
_KINDS = {word: kind for kind, words in _IN_ORDER_OF_CHOICE.items() for word in words}
_FILLERS = ("set", "data", "dataset", "split", "images", "image", "img", "imgs", "photos", "list")
_SPLIT_WORD = re.compile(f"({'|'.join([*_KINDS, *_NEITHER])})(?:{'|'.join(_FILLERS)})?")


class SplitName(NamedTuple):
    """`seg_train_set` has the word "train" and the rest ("seg",)."""

    word: str
    rest: tuple[str, ...]

    @property
    def kind(self) -> Split | None:
        return _KINDS.get(self.word)


def words_in(name: str) -> list[str]:
    """`trainLabels_2` gives "train" and "labels"."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())


@lru_cache(maxsize=1024)
def split_name(name: str) -> SplitName | None:
    words = [word for word in words_in(name) if word not in _FILLERS]
    for at, word in enumerate(words):
        if match := _SPLIT_WORD.fullmatch(word):
            return SplitName(match[1], (*words[:at], *words[at + 1 :]))
    return None


def kind_of(name: str) -> Split | None:
    parsed = split_name(name)
    return parsed.kind if parsed else None


def are_all_splits(names: Collection[str]) -> bool:
    """True for `cars_train` and `cars_test`; false for `bullet_train` and `test_tube`."""
    parsed = [each for each in map(split_name, names) if each]
    if len(parsed) < len(names) or not any(each.kind for each in parsed):
        return False
    return len({each.rest for each in parsed}) == 1 < len({each.word for each in parsed})


def splits_among(names: Collection[str]) -> list[str]:
    """Those that are splits. A class may be called "train", so a split is known by its partner."""
    if are_all_splits(names):
        return list(names)
    parsed = {name: each for name in names if (each := split_name(name)) and each.kind}
    trained = {each.rest for each in parsed.values() if each.kind == "train"}
    paired = trained & {each.rest for each in parsed.values() if each.kind == "test"}
    return [name for name, each in parsed.items() if each.rest in paired]


def choices(names: Collection[str], split: Split, where: object) -> list[str]:
    """The names that could serve as `split`, best first: `test` comes before `val`."""
    order = _IN_ORDER_OF_CHOICE[split]
    ranked: dict[tuple[int, bool], str] = {}
    for name in sorted(names):
        if (parsed := split_name(name)) and parsed.kind == split:
            rank = order.index(parsed.word), name.casefold() != parsed.word
            rival = ranked.setdefault(rank, name)
            if (
                rival != name
                and rank == min(ranked)
                and parsed.word not in map(str.casefold, names)
            ):
                raise SrilError(f"{where} has both {rival} and {name}; give the one to use")
    return [ranked[rank] for rank in sorted(ranked)]


def describe_split(chosen: str, names: Collection[str]) -> str:
    others = [name for name in names if name != chosen]
    return f"{chosen}; kept out: {listing(others)}" if others else chosen
