"""Empty files in folders, and what `learn` and `evaluate` would read from them."""

from pathlib import Path

from sril.data import sources


def touch(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def write(path, *lines):
    touch(path)
    Path(path).write_text("\n".join(lines) + "\n", "utf-8")


def read(source, split="train", known=(), level=None):
    return sources.labelled(source, None, split, known, level)


def found(source, split="train", known=(), level=None):
    """The label of each photo, by its path."""
    photos = read(source, split, known, level).items
    return {photo.name.replace("\\", "/"): photo.label for photo in photos}


def classes(source, split="train", known=(), level=None):
    return sorted(set(found(source, split, known, level).values()))
