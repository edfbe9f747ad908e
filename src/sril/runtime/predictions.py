"""What a model says about one photo."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

_SHOWN_ONLY_WHEN_SET = ("error", "accepted", "similar")


class Candidate(NamedTuple):
    label: str
    score: float


@dataclass(frozen=True)
class Prediction:
    """For a photo that could not be read, `error` says why and the other results are None."""

    path: str | None
    label: str | None = None
    score: float | None = None
    unknown: bool | None = None
    top: list[Candidate] = field(default_factory=list)
    familiarity: float | None = None
    """Higher for photos more like what was taught. `unknown` is this against a threshold."""
    error: str | None = None
    accepted: bool | None = None
    """Whether the photo is known and its score reaches the model's threshold, if it has one."""
    similar: list[dict[str, Any]] | None = None
    """The nearest taught photos, when an explanation was asked for."""

    def as_dict(self) -> dict[str, Any]:
        values = {**vars(self), "top": [candidate._asdict() for candidate in self.top]}
        unset = [name for name in _SHOWN_ONLY_WHEN_SET if values[name] is None]
        return {name: value for name, value in values.items() if name not in unset}
