"""The settings and the outline of methods whose cosine head is imprinted and then balanced."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from sril.methods.plugin import Offer
from sril.methods.rehearsal.base import Rehearsal, RehearsalSettings
from sril.parts.imprinting import BalancingSettings, balance, imprint, k_means_centres
from sril.training.task import Task


class ImprintingSettings(RehearsalSettings, BalancingSettings):
    head: Literal["lsc"] = "lsc"
    memory: int = Field(20, ge=1)
    imprint_first_task: bool = False

    pretrained_defaults: ClassVar[dict[str, Any]] = {"imprint_first_task": True}


class Imprinting(Rehearsal):
    """PODNet's stages, for a method that brings only its `increment`."""

    Settings = ImprintingSettings
    settings: ImprintingSettings
    offers = Rehearsal.offers | Offer.IMPRINTED_HEAD

    def add_classes(self, task: Task) -> None:
        super().add_classes(task)
        if task.known_classes or self.settings.imprint_first_task:
            imprint(self.network, task, k_means_centres)

    def after_increment(self, task: Task) -> None:
        if self.settings.finetune_epochs:
            balance(self.network, task, self.exemplars(task), self.settings)
