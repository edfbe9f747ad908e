"""Overrides of settings, as users type them after `--set`: KEY=VALUE."""

import tomllib
from typing import Any

from sril.errors import SrilError


def parse_overrides(typed: list[str] | None) -> dict[str, Any]:
    """Values are TOML; a bare word is text."""
    parsed = {}
    for override in typed or []:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals and text):
            raise SrilError(f"--set takes KEY=VALUE, not {override!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        parsed[key.replace("-", "_")] = value
    return parsed
