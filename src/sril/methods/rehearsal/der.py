"""DER: Dynamically Expandable Representation (Yan et al., CVPR 2021), as in PyCIL: no pruning."""

from collections.abc import Mapping

from torch import Tensor

from sril.methods.plugin import Offer
from sril.methods.rehearsal.pycil import PycilMethod
from sril.networks.expansion import expanded, shaped_like
from sril.parts.auxiliary import WithAuxiliaryHead, auxiliary_targets
from sril.parts.heads import align_weights
from sril.training.objective import Objective
from sril.training.task import Task


class Der(PycilMethod):
    summary = "Freeze the backbones so far and add another for each task."
    offers = Offer.MEMORY

    def train_task(self, task: Task) -> None:
        if not task.known_classes:
            self.add_classes(task)
            task.train(self.main_stage(task, Objective(self.network)))
            return
        self.network = expanded(self.network, task.classes)
        task.train(self.main_stage(task, WithAuxiliaryHead(self.network, auxiliary_targets(task))))
        align_weights(self.network.head, task.known_classes)

    def make_room(self, tensors: Mapping[str, Tensor]) -> None:
        self.network = shaped_like(tensors, "network", self.network.backbone)
