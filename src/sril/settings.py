"""The base of every typed group of settings."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sril.errors import SrilError, unknown


class Settings(BaseModel):
    """Immutable, validated values that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(
        cls,
        values: Mapping[str, Any],
        kind: str = "setting",
        sources: Mapping[str, str] | None = None,
    ) -> Self:
        """Validate `values`. The first mistake becomes a `SrilError`, which names any source."""
        for key in values:
            if key not in cls.model_fields:
                raise unknown(kind, key, cls.model_fields)
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            if not problem["loc"]:
                raise SrilError(reason) from None
            key = str(problem["loc"][0])
            if problem["type"] == "missing":
                raise SrilError(f"{kind} {key!r} is missing") from None
            source = f", from {sources[key]}" if sources and key in sources else ""
            raise SrilError(f"{kind} {key} = {values[key]!r}{source}: {reason}") from None
