"""The answers, as the OpenAPI schema describes them."""

from typing import Literal

from pydantic import BaseModel, Field


class Candidate(BaseModel):
    label: str
    score: float


class Answer(BaseModel):
    """A line of `sril predict --json`, and the revision that gave it."""

    path: str | None = Field(description="The file's name, if it came in a form.")
    label: str
    score: float = Field(description="The chance that the label is right, for a known class.")
    unknown: bool = Field(description="Whether the photo is unlike all that was taught.")
    top: list[Candidate]
    familiarity: float = Field(description="Higher for photos more like what was taught.")
    accepted: bool = Field(False, description="Given once `sril threshold` has been run.")
    revision: str


class Health(BaseModel):
    status: Literal["ok", "stale", "empty"] = Field(
        description="`stale` if the latest update cannot be opened; `empty` before any teaching."
    )
    revision: str | None
    classes: list[str]
    tasks: list[str]
    problem: str | None = Field(description="Why the model is stale.")
