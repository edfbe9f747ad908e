"""Decoding many photos at once, each only once, and accounting for those that cannot be used."""

import os
from collections.abc import Container, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from sril import progress
from sril.data import decode
from sril.data.images import ImageSet, Spool, stack_keys
from sril.data.places import recorded_path
from sril.data.preprocessing import Preprocessing
from sril.data.problems import Problems
from sril.data.sources import Photo, Photos
from sril.errors import SrilError

_CHUNK = 128
_MOST_THREADS = 32


class Decoded(NamedTuple):
    photo: Photo
    key: bytes = b""
    pixels: np.ndarray | None = None
    problem: str | None = None
    cause: str = ""
    """The kind of `problem`, without the photo's name or the decoder's words."""


def chunks[Item](items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def own_cores() -> int:
    """This process's share of the cores. torch's count will not do: torchrun and Ray make it 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    share = (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return min(max(share, 1), _MOST_THREADS)


def decoding_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(own_cores())


def decoded_chunks(
    photos: Photos,
    side: int,
    label: str,
    skipped_keys: Container[bytes] = (),
    preprocessing: Preprocessing | None = None,
) -> Iterator[list[Decoded]]:
    """The photos in order, a bounded number at a time. Skipped ones are identified only."""

    def one(photo: Photo) -> Decoded:
        try:
            key, content = decode.identify(photo.source)
            if key in skipped_keys:
                return Decoded(photo, key)
            return Decoded(photo, key, decode.to_pixels(content, side, preprocessing))
        except SrilError as error:
            cause = str(error).partition(":")[0]
            return Decoded(photo, problem=f"{photo.name} {error}", cause=cause)

    with decoding_pool() as pool, progress.bar(label, photos.expected) as advance:
        for chunk in chunks(photos.items, _CHUNK):
            yield list(pool.map(one, chunk))
            advance(len(chunk))


@dataclass(frozen=True)
class Loaded:
    images: ImageSet
    """Labelled by position in `class_names`."""
    class_names: list[str]
    repeats: int = 0
    problems: tuple[str, ...] = ()
    paths: dict[bytes, str] = field(default_factory=dict)
    """By key, for every usable file, repeats included."""
    moves: dict[bytes, str] = field(default_factory=dict)
    """The new class of each taught photo that is to be relabelled."""


class Relabelling(NamedTuple):
    """Lets a taught photo come under another label."""

    key_at: Mapping[str, bytes]
    """By recorded path, for a photo whose file is gone."""
    needs_pixels: bool


class _Seen(NamedTuple):
    name: str
    label: str
    path: str | None
    row: int | None
    """Its place in the spool, if it is to be learned."""


def load_all(photos: Photos, side: int, preprocessing: Preprocessing | None = None) -> Loaded:
    """Every photo in the order given, repeats included, as a benchmark needs."""
    spool, keys, names, problems = Spool(side), [], [], Problems()
    for chunk in decoded_chunks(photos, side, "Reading photos", (), preprocessing):
        for photo, key, pixels, problem, cause in chunk:
            if pixels is None:
                problems.add(str(problem), cause)
            else:
                spool.append(pixels)
                keys.append(key)
                names.append(photo.label)
    if problems.messages:
        raise problems.error("mend or remove each")
    return _assemble(spool, side, list(range(len(keys))), keys, names)


def load_new(
    photos: Photos,
    side: int,
    taught: Mapping[bytes, str],
    skip_bad: bool,
    preprocessing: Preprocessing,
    relabelling: Relabelling | None = None,
) -> Loaded:
    """The photos that are not yet `taught`, once each, in an order that ignores file names."""
    spool, spooled, repeats, problems = Spool(side), 0, 0, Problems()
    seen, disputed = dict[bytes, _Seen](), set[bytes]()
    undecoded = () if relabelling and relabelling.needs_pixels else taught
    for chunk in decoded_chunks(photos, side, "Reading photos", undecoded, preprocessing):
        for (source, name, label), key, pixels, problem, cause in chunk:
            path = recorded_path(source)
            if problem and relabelling and path and path in relabelling.key_at:
                key, problem = relabelling.key_at[path], None
            if problem:
                problems.add(problem, cause)
            elif taught.get(key, label) != label and not relabelling:
                problems.add(
                    f"{name} is labelled {label!r} but was taught as {taught[key]!r}; "
                    "pass --relabel (relabel=True) to move it",
                    "relabelled",
                )
            elif key in seen and (twin := seen[key]).label != label:
                disputed.add(key)
                message = f"{name} ({label!r}) is the same photo as {twin.name} ({twin.label!r})"
                problems.add(message, "two labels")
            elif key in seen or taught.get(key) == label:
                repeats += 1
                seen.setdefault(key, _Seen(name, label, path, None))
            else:
                seen[key] = _Seen(name, label, path, None if pixels is None else spooled)
                if pixels is not None:
                    spool.append(pixels)
                    spooled += 1
    problems.report(skip_bad)
    usable = {key: seen[key] for key in sorted(seen.keys() - disputed)}
    rows = {key: each.row for key, each in usable.items() if each.row is not None}
    names = [usable[key].label for key in rows]
    return replace(
        _assemble(spool, side, list(rows.values()), list(rows), names),
        repeats=repeats,
        problems=tuple(problems.messages),
        paths={key: each.path for key, each in usable.items() if each.path},
        moves={
            k: each.label for k, each in usable.items() if taught.get(k, each.label) != each.label
        },
    )


def _assemble(
    spool: Spool, side: int, rows: list[int], keys: list[bytes], names: list[str]
) -> Loaded:
    index = {name: position for position, name in enumerate(sorted(set(names)))}
    labels = np.array([index[name] for name in names], np.int64)
    images = ImageSet(spool, side, np.array(rows, np.int64), labels, stack_keys(keys))
    return Loaded(images, list(index))
