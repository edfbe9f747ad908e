"""DER++: Dark Experience Replay (Buzzega et al., NeurIPS 2020), as in Mammoth."""

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from sril.methods.rehearsal.replaying import Replaying, ReplayingSettings
from sril.networks.backbone import Backbone
from sril.networks.heads import ABSENT, Head, PresizedHead
from sril.parts.losses import logit_mse
from sril.training.objective import Batch, Objective, Signals
from sril.training.task import Task


class DerppSettings(ReplayingSettings):
    lambda_logits: float = Field(0.1, ge=0)
    """The paper's alpha."""
    lambda_labels: float = Field(0.5, ge=0)
    """The paper's beta."""
    total_classes: int | None = Field(None, ge=1, le=2**16)
    """How many classes the head trains from the start. None is only those that have come."""

    tuned = ("lambda_logits", "lambda_labels")


class DarkExperience(Objective):
    """One batch from memory keeps the logits that it had when stored, and another its labels."""

    def __init__(self, method: Derpp) -> None:
        super().__init__(method.network)
        self.stored_logits = method.memory.extra("logits")
        self.alpha, self.beta = method.settings.lambda_logits, method.settings.lambda_labels

    def logits(self, images: Tensor) -> Tensor:
        head = self.network.head
        assert isinstance(head, PresizedHead)
        return head.with_classes_to_come(self.network(images).embedding)

    def forward(self, batch: Batch) -> Signals:
        first, second = batch.replayed
        logits, stored = self.logits(batch.images), self.stored_logits.of(first)
        new = F.cross_entropy(logits, batch.labels)
        matching = first.weight * logit_mse(self.logits(first.images), stored, stored > ABSENT)
        old = second.weight * F.cross_entropy(self.logits(second.images), second.labels)
        self.stored_logits.keep(batch, logits)
        loss = new + self.alpha * matching + self.beta * old
        return {"loss": loss, "classification": new, "logits": matching, "labels": old}


class Derpp(Replaying):
    Settings = DerppSettings
    settings: DerppSettings
    summary = "DER++: replay a reservoir's labels, and the logits that it was stored with."
    draws = 2

    def __init__(self, settings: DerppSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.memory.add_extra("logits")

    def make_head(self, width: int) -> Head:
        return PresizedHead(width, self.settings.total_classes or 0)

    def replay_objective(self, task: Task) -> Objective:
        return DarkExperience(self)
