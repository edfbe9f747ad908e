"""(image, label) pairs from a torch `Dataset` or any other collection, with their class names."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from sril.data.names import class_name
from sril.errors import SrilError

_GIVE_NAMES = "have it yield class names, or give it a `classes` list that matches its labels"


def items_of(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Sized) and not isinstance(dataset, Iterable):
        return map(dataset.__getitem__, range(len(dataset)))  # type: ignore[index]
    return iter(dataset)


def named_pairs(dataset: Any, items: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """Each image with the name of its class. Numbers alone would clash from one call to the next.

    A third member of an item, such as Avalanche's task number, is passed over.
    """
    names_by_label: dict[tuple[int, str], str] = {}
    for index, item in enumerate(items):
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise SrilError("labels are missing: give (image, label) pairs, or a second argument")
        image, label = item[:2]
        name = class_name(label)
        owner, at, is_wrapped = _owner_of(dataset, index)
        if owner is not None and not isinstance(label, str) and not name.isalpha():
            named = _class_of(owner, at, is_wrapped, int(name))
            if (other := names_by_label.setdefault((id(owner), name), named)) != named:
                raise SrilError(
                    f"the data set gives {other!r} and {named!r} the same label, {name}; "
                    + _GIVE_NAMES
                )
            name = named
        yield image, name


def _owner_of(dataset: Any, index: int | None) -> tuple[Any, int | None, bool]:
    """The data set inside any wrappers that has `classes`, and the item's index there if known.

    The last value is true if a wrapper is not torch's own, and so may have changed the label.
    """
    is_wrapped = False
    while not hasattr(dataset, "classes"):
        is_wrapped |= type(dataset).__name__ not in ("Subset", "ConcatDataset")
        if hasattr(dataset, "cumulative_sizes") and index is not None:
            part = bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        elif hasattr(dataset, "dataset"):
            if hasattr(dataset, "indices") and index is not None:
                index = int(dataset.indices[index]) % len(dataset.dataset)
            elif _length(dataset) is None or _length(dataset) != _length(dataset.dataset):
                index = None
            dataset = dataset.dataset
        elif any(hasattr(part, "classes") for part in getattr(dataset, "datasets", ())):
            raise SrilError(
                f"cannot tell which part of the data set a label is from; {_GIVE_NAMES}"
            )
        else:
            return None, None, False
    return (dataset if _length(dataset.classes) else None), index, is_wrapped


def _class_of(owner: Any, index: int | None, is_wrapped: bool, label: int) -> str:
    """`classes` follows the stored targets, which a transform or a wrapper may have renumbered."""
    classes, transform = owner.classes, getattr(owner, "target_transform", None)
    if (transform is not None or is_wrapped) and not _has_new_classes(owner):
        stored = None if index is None else _stored_target(owner, index)
        if stored is not None:
            label = stored
        elif transform is not None and not _leaves_alone(transform, label):
            raise SrilError(f"`target_transform` changes the data set's labels; {_GIVE_NAMES}")
    if label >= len(classes) and label in classes and set(classes).isdisjoint(range(len(classes))):
        return str(label)  # `classes` lists the labels themselves, such as 50 to 59.
    if not 0 <= label < len(classes):
        raise SrilError(
            f"the data set yields the label {label} but has {len(classes)} classes; {_GIVE_NAMES}"
        )
    return class_name(classes[label])


def _has_new_classes(owner: Any) -> bool:
    """torchvision keeps the names twice, so a difference shows that the user replaced `classes`."""
    original = getattr(owner, "class_to_idx", None)
    return isinstance(original, dict) and list(original) != list(owner.classes)


def _stored_target(owner: Any, index: int) -> int | None:
    if hasattr(owner, "class_to_idx") and hasattr(owner, "samples"):
        return int(owner.samples[index][1])  # ImageFolder reads these, and not its `targets`.
    for name in ("targets", "_labels"):
        if _length(targets := getattr(owner, name, None)) == _length(owner) is not None:
            return None if isinstance(targets[index], str) else int(targets[index])  # type: ignore[index]
    return None


def _leaves_alone(transform: Any, label: int) -> bool:
    try:
        return class_name(transform(label)) == str(label)
    except LookupError, SrilError:
        return False


def _length(collection: Any) -> int | None:
    return len(collection) if isinstance(collection, Sized) else None
