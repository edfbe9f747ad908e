"""A zip file, read in place. Its names are keys of an index, and never become paths on disk."""

import io
import re
import weakref
import zipfile
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import IO

from sril.data.content import LARGEST_FILE_BYTES
from sril.errors import SrilError, first_line

LARGEST_INDEX_BYTES = 2**27
MOST_EXPANSION = 100
ALWAYS_UNPACKED_BYTES = 2**28
DEEPEST_NESTING = 50
_IS_ENCRYPTED, _HAS_UTF8_NAME = 0x1, 0x800
# zipfile inflates bzip2 and LZMA without a bound, whatever size the member declares.
_SAFE_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_UNPACK = "unpack it and give the folder"

_Index = dict[str, "_Index | zipfile.ZipInfo"]


@dataclass(frozen=True, slots=True)
class Member:
    """A file or folder in a zip, with the few methods of `Path` that reading photos needs."""

    archive: _Archive
    inside: tuple[str, ...]

    def __str__(self) -> str:
        return "/".join([str(self.archive.path), *self.inside])

    def __truediv__(self, name: str) -> Member:
        return Member(self.archive, (*self.inside, name))

    @property
    def name(self) -> str:
        return self.inside[-1] if self.inside else self.archive.path.stem

    @property
    def parent(self) -> Member:
        return Member(self.archive, self.inside[:-1])

    def entries(self) -> list[tuple[str, bool]]:
        """Each name in this folder, and whether it is a folder itself."""
        index = self.archive.find(self.inside)
        assert isinstance(index, dict)
        return [(name, isinstance(entry, dict)) for name, entry in index.items()]

    def read_bytes(self) -> bytes:
        """Safe from any thread. Errors leave the member's name to the caller."""
        info = self.archive.find(self.inside)
        if not isinstance(info, zipfile.ZipInfo):
            raise SrilError("does not exist")
        if info.file_size > LARGEST_FILE_BYTES:
            raise SrilError(f"is larger than {LARGEST_FILE_BYTES // 2**30} GiB; shrink it")
        try:
            with self.archive.lock, self.archive.zip.open(info) as file:
                return file.read(info.file_size)
        except Exception as error:  # zipfile passes on the errors of zlib and of the disk.
            raise SrilError(f"is damaged: {first_line(error)}") from None


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def open_zip(path: Path) -> Member:
    """The top folder of a zip. The file stays open for as long as any of its members is in use."""
    return Member(_Archive(path), ())


def checked_zip(file: IO[bytes], name: object) -> zipfile.ZipFile:
    """Opens a zip only if it is safe to inflate. Nothing but its index is read."""
    size = file.seek(0, io.SEEK_END)
    bounded = _BoundedReads(file)
    try:
        opened = zipfile.ZipFile(bounded)  # type: ignore[call-overload]
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        raise SrilError(f"{name} is damaged or cut short: {first_line(error)}") from None
    except OverflowError:
        raise SrilError(f"{name} holds too many files to read in place; {_UNPACK}") from None
    opened.fp = file
    members = opened.infolist()
    unpacked = sum(info.file_size for info in members)
    if unpacked > max(ALWAYS_UNPACKED_BYTES, MOST_EXPANSION * size):
        raise SrilError(
            f"{name} would unpack to {unpacked // size:,} times its size, "
            f"which is past the limit of {MOST_EXPANSION}"
        )
    if any(info.flag_bits & _IS_ENCRYPTED for info in members):
        raise SrilError(f"{name} has a password; {_UNPACK}")
    if any(info.compress_type not in _SAFE_COMPRESSIONS for info in members):
        raise SrilError(f"{name} is compressed by a method other than Deflate; {_UNPACK}")
    return opened


class _BoundedReads:
    """zipfile reads the whole index in one call, so this refuses a huge one before it is parsed."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int = -1) -> bytes:
        if size > LARGEST_INDEX_BYTES:
            raise OverflowError
        return self._file.read(size)


class _Archive:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, Lock()
        file = path.open("rb")
        weakref.finalize(self, file.close)
        self.zip = checked_zip(file, path)
        self._index: _Index = {}
        for info in self.zip.infolist():
            self._add(info)

    def find(self, names: tuple[str, ...]) -> _Index | zipfile.ZipInfo | None:
        entry: _Index | zipfile.ZipInfo | None = self._index
        for name in names:
            entry = entry.get(name) if isinstance(entry, dict) else None
        return entry

    def _add(self, info: zipfile.ZipInfo) -> None:
        full_name = _name_of(info).replace("\\", "/")  # PowerShell writes backslashes.
        names = [name for name in full_name.split("/") if name not in ("", ".")]
        if ".." in names or len(names) > DEEPEST_NESTING:
            problem = "leads outside the zip" if ".." in names else "is nested too deeply"
            raise SrilError(f"{self.path}: the name {full_name!r:.100} {problem}")
        entries: list[_Index | zipfile.ZipInfo] = [{} for _ in names]
        if entries and not full_name.endswith("/"):
            entries[-1] = info
        folder = self._index
        for name, new in zip(names, entries, strict=True):
            entry = folder.setdefault(name, new)
            if isinstance(entry, dict) and isinstance(new, dict):
                if entry is new and re.search("[\udc80-\udcff]", name):
                    raise SrilError(
                        f"{self.path} names its folders in an encoding other than UTF-8; {_UNPACK}"
                    )
                folder = entry
            elif entry is not new:
                raise SrilError(f"{self.path} holds {full_name!r} twice; {_UNPACK}")


def _name_of(info: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without saying so, and zipfile then reads them as cp437."""
    if info.flag_bits & _HAS_UTF8_NAME or info.filename != info.orig_filename:
        return info.filename
    return info.filename.encode("cp437").decode("utf-8", "surrogateescape")
