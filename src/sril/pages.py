"""Self-contained HTML pages. Every value is escaped, so users' text stays text."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sril.errors import SrilError
from sril.files import write_bytes

THUMBNAIL_SIDE = 128


def require_page_path(path: Path) -> None:
    """Catch a slip before the work is done, and before a photo or a CSV is written over."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise SrilError(f"a report must be a file that ends in .html, not {path}")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_page(path: Path, template: str, **values: Any) -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(loader=PackageLoader("sril"), autoescape=True, undefined=StrictUndefined)
    write_bytes(path, pages.get_template(template).render(values).encode(errors="replace"))


def thumbnail(pixels: np.ndarray) -> bytes:
    """A small JPEG, to embed in a page."""
    content = BytesIO()
    Image.fromarray(pixels).resize((THUMBNAIL_SIDE,) * 2).save(content, "JPEG", quality=80)
    return content.getvalue()
