"""The errors a user can mend, and the wording they share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

_LONGEST_LISTING = 20
_LONGEST_QUOTE = 500
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class SrilError(Exception):
    """A problem with the input or the environment. The message names the cause and the mend.

    `details` lists every instance, such as each unusable photo. Where they are too many to
    print, `shown` stands for them in the message.
    """

    def __init__(
        self, message: str, details: Iterable[str] = (), shown: Iterable[str] | None = None
    ) -> None:
        self.details = list(details)
        self.lines = [message, *(f"  {line}" for line in shown or self.details)]
        super().__init__("\n".join(self.lines))


class TooLargeError(SrilError):
    """A photo has more pixels than the limit."""


def unknown(kind: str, name: str, known: Iterable[str], meant: Iterable[str] = ()) -> SrilError:
    """The error for a name that does not exist, with those probably `meant`, or the nearest."""
    by_folded = {option.casefold(): option for option in sorted(known)}
    spelled_alike = get_close_matches(str(name).casefold(), by_folded, n=3)
    close = list(meant) or [by_folded[match] for match in spelled_alike]
    if close:
        hint = "did you mean " + " or ".join(map(repr, close)) + "?"
    else:
        hint = "choose from " + listing(by_folded.values())
    return SrilError(f"unknown {kind} {name!r}; {hint}")


def listing(options: Iterable[str], longest: int = _LONGEST_LISTING) -> str:
    listed = list(options)
    return ", ".join(listed[:longest]) + (", ..." if listed[longest:] else "")


def first_line(error: BaseException) -> str:
    """A library's error on one line. A line that ends in a colon runs on into its reason."""
    text = re.sub(r":\s*\n\s*", ": ", str(error).strip())
    line = next(iter(text.splitlines()), type(error).__name__)
    if len(line) <= _LONGEST_QUOTE:
        return line
    return f"{line[: _LONGEST_QUOTE // 2]} ... {line[-_LONGEST_QUOTE // 2 :]}"


def count(number: int, noun: str) -> str:
    """'1 class', '2 classes'."""
    plural = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def printable(text: object) -> str:
    """Users' text with control characters spelled out, so that a terminal does not obey them."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def as_cell(text: str | None) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads."""
    return ("'" if (text or "").startswith(_FORMULA_STARTS) else "") + printable(text or "")


def from_cell(cell: str) -> str:
    """Without the apostrophe that `as_cell` added, if a spreadsheet has left it there."""
    return cell.removeprefix("'") if cell[1:].startswith(_FORMULA_STARTS) else cell
