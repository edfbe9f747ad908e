"""Images and labels from data frames and Hugging Face data sets, without importing either."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from os import PathLike
from typing import Any

from sril.data.folders import is_photo
from sril.data.listing import NoLabelsError
from sril.data.manifest.columns import LABEL_HEADERS, PATH_HEADERS, Table, header_key
from sril.data.manifest.labels import LabelledRows, labelled_rows
from sril.data.manifest.rows import Row, cell_text
from sril.data.names import class_name
from sril.data.splits import Split, choices, describe_split, kind_of
from sril.errors import SrilError, listing

Pairs = list[tuple[Any, str]]


def is_frame(source: Any) -> bool:
    """True for the DataFrame of pandas or Polars."""
    return hasattr(source, "columns") and hasattr(source, "dtypes") and hasattr(source, "shape")


def is_hugging_face(source: Any) -> bool:
    return hasattr(source, "features") and hasattr(source, "cast_column")


def from_frame(frame: Any, split: Split, known: Collection[str]) -> tuple[Pairs, LabelledRows]:
    """A data frame is read as a manifest is, but its images need not be paths."""
    header = list(map(str, frame.columns))
    if len(set(header)) < len(header) or not len(frame):
        raise SrilError("the data frame needs some rows, and a different name for each column")
    columns = [frame[name].to_list() for name in frame.columns]
    at = _image_column(header, [column[0] for column in columns])
    texts = [[""] * len(frame) if n == at else map(_text, c) for n, c in enumerate(columns)]
    rows = [Row(number, list(cells)) for number, cells in enumerate(zip(*texts, strict=True))]
    table = Table("the data frame", header, rows, at, row_noun="row")
    label_columns = table.label_columns()
    chosen = labelled_rows(table, label_columns, len(label_columns) > 1, split, known)
    return [(_image(columns[at][row.line]), label) for row, label in chosen.rows], chosen


def choose_split(splits: Mapping[Any, Any], split: Split) -> tuple[Any, str | None]:
    """One data set of a `DatasetDict`, and the split's description. Passes over hidden labels."""
    names = [name for name in splits if isinstance(name, str)]
    candidates = choices(names, split, "the dictionary")
    if not candidates:
        wanted = "training" if split == "train" else "test or validation"
        raise SrilError(
            f"the dictionary has no {wanted} split, only {listing(map(str, splits))}; "
            "give one of its data sets, or a list of images and a list of labels"
        )
    name = next((name for name in candidates if _has_labels(splits[name])), candidates[0])
    return splits[name], describe_split(name, names)


def undecoded(dataset: Any) -> Any:
    """A Hugging Face data set that yields its files as they are, so they match those on disk."""
    dataset = dataset.with_format(None)
    for name, feature in (dataset.features or {}).items():
        if type(feature).__name__ == "Image":
            dataset = dataset.cast_column(name, type(feature)(decode=False))
    return dataset


def from_records(
    records: Iterable[Mapping[str, Any]], features: Mapping[str, Any], split: Split
) -> Iterator[tuple[Any, str]]:
    """Dictionaries with an image and a label. A `ClassLabel` in `features` names the numbers."""
    image_key = label_key = None
    for number, record in enumerate(records):
        if image_key is None or label_key is None:
            keys = list(record)
            image_key = keys[_image_column(list(map(str, keys)), list(record.values()))]
            label_key = _label_key([key for key in keys if key != image_key], features)
        if kind_of(str(record.get("split", ""))) not in (split, None):
            continue
        label, names = record.get(label_key), getattr(features.get(label_key), "names", None)
        if label is None or (names and label == -1):  # Hugging Face hides test labels as -1.
            raise NoLabelsError(f"the data set, row {number}: the label is missing")
        yield _image(record.get(image_key)), class_name(names[label] if names else label)


def _has_labels(dataset: Any) -> bool:
    if not is_hugging_face(dataset):
        return True
    try:
        next(from_records(undecoded(dataset), dataset.features or {}, "test"), None)
    except NoLabelsError:
        return False
    return True


def _label_key(keys: list[str], features: Mapping[str, Any]) -> str:
    with_names = [key for key in keys if hasattr(features.get(key), "names")]
    by_header = {header_key(str(key)): key for key in keys}
    named = [by_header[header] for header in LABEL_HEADERS if header in by_header]
    if named or len(with_names) == 1:
        return (named or with_names)[0]
    raise NoLabelsError(
        f"cannot tell which column of the data set holds the labels ({listing(map(str, keys))}); "
        "rename it to `label`"
    )


def _image_column(header: list[str], first_row: list[Any]) -> int:
    """Pictures come before paths, which beside them are often only a note of their origin."""
    keys = list(map(header_key, header))
    named = [keys.index(key) for key in PATH_HEADERS if key in keys]
    pictures = [at for at, value in enumerate(first_row) if _is_picture(value)]
    paths = [at for at, value in enumerate(first_row) if _is_photo_path(value)]
    candidates = pictures or paths or named
    if chosen := [at for at in named if at in candidates] or candidates[: len(candidates) == 1]:
        return chosen[0]
    raise SrilError(
        f"cannot tell which column holds the images ({listing(header)}); rename it to `image`"
    )


def _is_picture(value: Any) -> bool:
    is_stored = isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
    return is_stored or hasattr(value, "getbands") or getattr(value, "ndim", 0) >= 2


def _is_photo_path(value: Any) -> bool:
    return isinstance(value, str | PathLike) and is_photo(str(value))


def _image(value: Any) -> Any:
    """Hugging Face, and Parquet files made by it, store an image as its bytes or its path."""
    return value.get("bytes") or value.get("path") if isinstance(value, dict) else value


def _text(value: Any) -> str:
    return "" if _is_picture(value) else cell_text(value).strip()
