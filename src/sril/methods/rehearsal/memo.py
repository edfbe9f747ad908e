"""MEMO: Memory-efficient Expandable Model (Zhou et al., ICLR 2023), as in PyCIL."""

from collections.abc import Mapping

from torch import Tensor

from sril.methods.plugin import Offer
from sril.methods.rehearsal.pycil import PycilMethod, PycilSettings
from sril.networks.backbone import Backbone
from sril.networks.branching import Branched
from sril.networks.expansion import copies_saved, on_wider_backbone
from sril.networks.heads import LinearHead, Network
from sril.parts.auxiliary import WithAuxiliaryHead, auxiliary_targets
from sril.parts.heads import align_weights
from sril.training.objective import Objective
from sril.training.task import Task


class Memo(PycilMethod):
    summary = "Share a ResNet's early stages, and add a copy of its last for each task."
    offers = Offer.MEMORY

    def __init__(self, settings: PycilSettings, backbone: Backbone) -> None:
        super().__init__(settings, Branched.of(backbone))

    def train_task(self, task: Task) -> None:
        if not task.known_classes:
            self.add_classes(task)
            task.train(self.main_stage(task, Objective(self.network)))
            return
        backbone = self.backbone.with_branches(len(self.backbone.branches) + 1)
        self.network = on_wider_backbone(self.network, backbone, task.classes)
        task.train(self.main_stage(task, WithAuxiliaryHead(self.network, auxiliary_targets(task))))
        align_weights(self.network.head, task.known_classes)

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        backbone = self.backbone.with_branches(copies_saved(tensors, "network.backbone.branches"))
        self.network = Network(backbone, LinearHead(backbone.width))

    @property
    def backbone(self) -> Branched:
        assert isinstance(self.network.backbone, Branched)
        return self.network.backbone
