"""The files behind the page's photos: uploads, and the files that the model was taught from.

Requests name a photo by its key, never by a path. An upload that is not taught is waiting.
"""

from contextlib import suppress
from pathlib import Path, PurePath

from sril.data.content import read_encoded
from sril.data.decode import PHOTO_SUFFIXES
from sril.data.images import key_of
from sril.data.places import path_opener
from sril.data.uploads import CONFIRMED, UPLOADS, remove_uploads, uploaded_photos
from sril.errors import SrilError
from sril.files import write_bytes
from sril.teaching.catalogue import Catalogue


class PhotoStore:
    def __init__(self, model: Path) -> None:
        self._model = model
        self.folder = model / UPLOADS

    def keep(self, content: bytes, name: str | None) -> tuple[bytes, bool]:
        """Returns the photo's key, and whether the folder lacked it."""
        key, suffix = key_of(content), PurePath(name or "").suffix.lower()
        if self._upload(key):
            return key, False
        self.folder.mkdir(parents=True, exist_ok=True)
        # The suffix is for people who browse the folder: decoding goes by the content.
        write_bytes(self._named(key, suffix if suffix in PHOTO_SUFFIXES else ".jpg"), content)
        return key, True

    def waiting(self, catalogue: Catalogue) -> dict[bytes, Path]:
        uploads = uploaded_photos(self._model)
        return {key: uploads[key] for key in sorted(uploads.keys() - catalogue.photos.keys())}

    def discard(self, keys: set[bytes], catalogue: Catalogue) -> None:
        """Delete waiting photos. A taught one stays until it is forgotten."""
        remove_uploads(self._model, keys - catalogue.photos.keys())

    def file(self, key: bytes, catalogue: Catalogue) -> Path | None:
        """Where the photo is, or was when it was taught."""
        recorded = catalogue.photos[key].path if key in catalogue.photos else None
        return self._upload(key) or (Path(recorded) if recorded else None)

    def read(self, key: bytes, catalogue: Catalogue) -> bytes | None:
        """None if the file is gone, or now holds anything but that photo."""
        if file := self.file(key, catalogue):
            with suppress(SrilError, OSError):
                content = read_encoded(path_opener()(str(file)))
                return content if key_of(content) == key else None
        return None

    def confirm(self, key: bytes, label: str) -> None:
        """Somebody has checked this label, so the queue need not ask about it again."""
        self.folder.mkdir(exist_ok=True)
        write_bytes(self._named(key, CONFIRMED), label.encode())

    def is_confirmed(self, key: bytes, label: str) -> bool:
        file = self._named(key, CONFIRMED)
        return file.is_file() and file.read_bytes() == label.encode()

    def _upload(self, key: bytes) -> Path | None:
        files = (self._named(key, suffix) for suffix in PHOTO_SUFFIXES)
        return next(filter(Path.is_file, files), None)

    def _named(self, key: bytes, suffix: str) -> Path:
        return self.folder / f"{key.hex()}{suffix}"
