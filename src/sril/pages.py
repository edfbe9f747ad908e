"""Self-contained HTML pages. Every value is escaped, so users' text stays text."""

from pathlib import Path
from typing import Any

from sril.errors import SrilError
from sril.files import write_bytes


def require_page_path(path: Path) -> None:
    """Catch a slip before the work is done, and before a photo or a CSV is written over."""
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise SrilError(f"a report must be a file that ends in .html, not {path}")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_page(path: Path, template: str, **values: Any) -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    pages = Environment(loader=PackageLoader("sril"), autoescape=True, undefined=StrictUndefined)
    write_bytes(path, pages.get_template(template).render(values).encode(errors="replace"))
