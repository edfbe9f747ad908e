"""Decoding many photos at once, each only once, and accounting for those that cannot be used."""

from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from sril import progress
from sril.data import decode
from sril.data.images import ImageSet, Spool, stack_keys
from sril.data.sources import Photo, Photos
from sril.errors import SrilError, count

_CHUNK = 128
_MOST_THREADS = 16
Item = TypeVar("Item")


class Decoded(NamedTuple):
    photo: Photo
    key: bytes = b""
    pixels: np.ndarray | None = None
    problem: str | None = None


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def decoded_chunks(
    photos: Photos, side: int, label: str, skipped_keys: Container[bytes] = ()
) -> Iterator[list[Decoded]]:
    """The photos in order, a bounded number at a time. Skipped ones are identified only."""
    one = partial(_decode, side=side, skipped_keys=skipped_keys)
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool, progress.bar(label, photos.expected) as advance:
        for chunk in chunks(photos.items, _CHUNK):
            with decode.decoders():
                decoded = list(pool.map(one, chunk))
            yield decoded
            advance(len(chunk))


def _decode(photo: Photo, side: int, skipped_keys: Container[bytes]) -> Decoded:
    try:
        key, content = decode.identify(photo.source)
        return Decoded(photo, key, None if key in skipped_keys else decode.to_pixels(content, side))
    except SrilError as error:
        return Decoded(photo, problem=f"{photo.name} {error}")


@dataclass(frozen=True)
class Loaded:
    images: ImageSet
    """Labelled by position in `class_names`."""
    class_names: list[str]
    repeats: int = 0
    problems: tuple[str, ...] = ()


def load_all(photos: Photos, side: int) -> Loaded:
    """Every photo in the order given, repeats included, as a benchmark needs."""
    spool, keys, names, problems = Spool(side), [], [], []
    for chunk in decoded_chunks(photos, side, "Reading photos"):
        for photo, key, pixels, problem in chunk:
            if pixels is None:
                problems.append(problem)
            else:
                spool.append(pixels)
                keys.append(key)
                names.append(photo.label)
    if problems:
        others = f" (and {count(len(problems) - 1, 'other')})" if problems[1:] else ""
        raise SrilError(f"{problems[0]}{others}; mend or remove it")
    return _assemble(spool, side, list(range(len(keys))), keys, names)


def load_new(photos: Photos, side: int, taught: Mapping[bytes, str], skip_bad: bool) -> Loaded:
    """The photos that are not yet `taught`, once each, in an order that ignores file names."""
    spool, repeats = Spool(side), 0
    first_seen: dict[bytes, tuple[int, str, str]] = {}
    disputed: set[bytes] = set()
    problems: list[str] = []
    for chunk in decoded_chunks(photos, side, "Reading photos", taught):
        for (_, name, label), key, pixels, problem in chunk:
            if problem:
                problems.append(problem)
            elif taught.get(key, label) != label:
                problems.append(
                    f"{name} is labelled {label!r} but was taught as {taught[key]!r}; "
                    "forget that photo first to relabel it"
                )
            elif key in first_seen and first_seen[key][2] != label:
                _, twin, twin_label = first_seen[key]
                disputed.add(key)
                problems.append(f"{name} ({label!r}) is the same photo as {twin} ({twin_label!r})")
            elif pixels is None or key in first_seen:
                repeats += 1
            else:
                first_seen[key] = (len(first_seen), name, label)
                spool.append(pixels)
    report_problems(problems, skip_bad)
    keys = sorted(first_seen.keys() - disputed)
    rows, names = [first_seen[key][0] for key in keys], [first_seen[key][2] for key in keys]
    loaded = _assemble(spool, side, rows, keys, names)
    return Loaded(loaded.images, loaded.class_names, repeats, tuple(problems))


def report_problems(problems: list[str], skip_bad: bool) -> None:
    if problems and not skip_bad:
        raise SrilError(
            f"{count(len(problems), 'photo')} cannot be used; mend or remove each, "
            "or pass --skip-bad (skip_bad=True)",
            details=problems,
        )
    for problem in problems:
        progress.warn(f"skipped: {problem}")


def _assemble(
    spool: Spool, side: int, rows: list[int], keys: list[bytes], names: list[str]
) -> Loaded:
    index = {name: position for position, name in enumerate(sorted(set(names)))}
    labels = np.array([index[name] for name in names], np.int64)
    images = ImageSet(spool, side, np.array(rows, np.int64), labels, stack_keys(keys))
    return Loaded(images, list(index))
