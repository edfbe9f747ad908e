"""Elastic Weight Consolidation (Kirkpatrick et al., 2017) with no task identity, as in PyCIL."""

from dataclasses import replace

import torch
from pydantic import Field
from torch import Tensor

from sril.methods.rehearsal.pycil import MemorylessSettings, PycilMethod
from sril.networks.backbone import Backbone
from sril.networks.heads import Network
from sril.parts.fisher import Fisher, fixed_copies
from sril.parts.increment import competing_classes
from sril.parts.losses import cross_entropy_among
from sril.parts.optimisation import Share
from sril.training.objective import Batch, Gradients, Objective, Signals
from sril.training.stage import Schedule
from sril.training.task import Task


class ClassEwcSettings(MemorylessSettings):
    lambda_ewc: float = Field(1000.0, ge=0)
    max_fisher: float = Field(1e-4, gt=0)
    epochs: int = Field(180, ge=1)
    lr_drops: tuple[Share, ...] = (70 / 180, 120 / 180, 150 / 180)

    tuned = ("lambda_ewc",)


class Consolidating(Objective):
    """Classification plus `strength / 2 * sum(Fisher * change^2)`.

    The penalty's gradient is added by hand, so that the squares of the other can be summed.
    """

    competing: Tensor

    def __init__(
        self, network: Network, competing: Tensor, fisher: Fisher, strength: float
    ) -> None:
        super().__init__(network)
        self.register_buffer("competing", competing.clone())
        self.anchors = fixed_copies(self.trained_parameters().values())
        self.stiffnesses = fixed_copies(strength * each for each in fisher.diagonals())
        self.squares = fixed_copies(map(torch.zeros_like, self.anchors))

    def changes(self) -> list[Tensor]:
        pairs = zip(self.trained_parameters().values(), self.anchors, strict=True)
        return [weight.detach() - anchor for weight, anchor in pairs]

    def forward(self, batch: Batch) -> Signals:
        logits = self.network(batch.images).logits
        pairs = zip(self.stiffnesses, self.changes(), strict=True)
        penalty = torch.stack([(k * change.square()).sum() for k, change in pairs]).sum() / 2
        loss = cross_entropy_among(logits, batch.labels, self.competing).mean() + penalty
        return {"loss": loss, "penalty": penalty}

    def edit_gradients(self, gradients: Gradients, batch: Batch) -> Gradients:
        own = list(gradients.values())
        torch._foreach_addcmul_(list(self.squares), own, own)
        pulled = torch._foreach_addcmul(own, list(self.stiffnesses), self.changes())
        return dict(zip(gradients, pulled, strict=True))


class ClassEwc(PycilMethod):
    Settings = ClassEwcSettings
    settings: ClassEwcSettings
    summary = "ewc with no task identity: hold weights by their Fisher information."

    def __init__(self, settings: ClassEwcSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.fisher = Fisher(self.network)

    def train_task(self, task: Task) -> None:
        chosen, network = self.settings, self.network
        self.add_classes(task)
        self.fisher.follow(network.head)
        competing = competing_classes(network.head, task)
        objective = Consolidating(network, competing, self.fisher, chosen.lambda_ewc)
        task.train(stage := self.main_stage(task, objective))
        if not task.online:  # There, the one pass has to serve for measuring too.
            objective = Consolidating(network, network.head.active, self.fisher, 0)
            still = Schedule(epochs=1, batch_size=chosen.batch_size, lr=0)
            stage = replace(self.stage("fisher", objective, task.images, still), schedule=still)
            task.train(stage)
        measured = ((each / stage.steps).clamp(max=chosen.max_fisher) for each in objective.squares)
        kept = task.known_classes / (task.known_classes + len(task.taught_classes))
        self.fisher.add(measured, kept, task.classes)
