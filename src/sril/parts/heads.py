"""Choosing the trained head, and aligning its rows after training."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field

from sril.networks.heads import CosineHead, Head, LinearHead, LocalSimilarityHead
from sril.parts.base import PartSettings

_OF_PROXIES = ("proxies", "head_radius", "lsc_margin")
_OF_COSINES = ("head_scale", "learn_head_scale")


class HeadSettings(PartSettings):
    head: Literal["linear", "lsc"] = "linear"
    proxies: int = Field(10, ge=1, le=1000)
    head_radius: float = Field(1.0, gt=0)
    head_scale: float = Field(1.0, gt=0)
    learn_head_scale: bool = True
    lsc_margin: float | None = Field(None, ge=0)

    pretrained_defaults: ClassVar[dict[str, Any]] = {"head_scale": 8.0}

    def unused(self) -> dict[str, str]:
        idle = {"linear": _OF_PROXIES + _OF_COSINES, "cosine": _OF_PROXIES, "lsc": ()}[self.head]
        return super().unused() | dict.fromkeys(idle, f"head = {self.head!r}")

    def new_head(self, width: int) -> Head:
        """A head with no classes yet, for embeddings of this width."""
        scale = self.head_scale, self.learn_head_scale
        if self.head == "lsc":
            return LocalSimilarityHead(
                width, self.proxies, self.head_radius, *scale, self.lsc_margin
            )
        return LinearHead(width) if self.head == "linear" else CosineHead(width, *scale)


@torch.no_grad()
def align_weights(head: Head, known_classes: int) -> None:
    """Scale the added classes' rows to the earlier ones' mean length (Zhao et al., 2020)."""
    old, new = head.get_parameter("weight")[: head.classes].tensor_split([known_classes])
    if len(old) and len(new):
        new *= old.norm(dim=1).mean() / new.norm(dim=1).mean()
