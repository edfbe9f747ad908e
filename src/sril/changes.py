"""Settings as users type them: KEY=VALUE."""

import tomllib
from typing import Any

from sril.errors import SrilError


def parse_changes(changes: list[str] | None) -> dict[str, Any]:
    """Values are TOML; a bare word is text."""
    parsed = {}
    for change in changes or []:
        key, equals, text = (part.strip() for part in change.partition("="))
        if not (key and equals and text):
            raise SrilError(f"--set takes KEY=VALUE, not {change!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        parsed[key.replace("-", "_")] = value
    return parsed
