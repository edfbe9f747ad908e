"""Running Pillow on files that may be huge or damaged, from any number of threads."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock

import pi_heif
from PIL import Image, UnidentifiedImageError

from sril.errors import SrilError, TooLargeError, first_line

MOST_PIXELS = 260_000_000

pi_heif.register_heif_opener()
# Such photos are read upright, and the warning does not say which one it means.
warnings.filterwarnings("ignore", "(possibly )?corrupt EXIF data", module="PIL")
# libvips remarks on harmless oddities, such as unknown TIFF tags.
logging.getLogger("pyvips").addHandler(logging.NullHandler())


class _LiftedPixelLimit:
    """Phone cameras have passed Pillow's pixel limit, which can only be set for the whole process.

    It stands at ours while any thread decodes, and the last one to finish puts it back.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._decoding = 0
        self._original: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._decoding:
                self._original = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = self._original and max(self._original, MOST_PIXELS)
            self._decoding += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._decoding -= 1
            if not self._decoding:
                Image.MAX_IMAGE_PIXELS = self._original


_lifted_pixel_limit = _LiftedPixelLimit()


@contextmanager
def guarded() -> Iterator[None]:
    """Allow `MOST_PIXELS`, and turn any failure into a `SrilError` that names its cause."""
    try:
        with _lifted_pixel_limit:
            yield
    except SrilError:
        raise
    except UnidentifiedImageError:
        raise SrilError("is damaged, or is not a photo") from None
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except Exception as error:  # Each decoder fails on damaged input in its own way.
        if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
            raise SrilError("needs more memory to decode than is free; shrink it") from None
        raise SrilError(f"is damaged: {first_line(error)}") from None


def too_many_pixels(limit: int = MOST_PIXELS) -> SrilError:
    return TooLargeError(f"has more than {limit / 10**6:g} megapixels; shrink it")
