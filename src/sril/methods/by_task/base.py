"""What task-incremental methods share: a head and layers for each task, and no stored images."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from sril.data.images import ImageSet
from sril.methods.base import Method, TrainedSettings
from sril.networks.backbone import Backbone
from sril.networks.classifiers import Classifier, Linear
from sril.networks.heads import LinearHead, Network
from sril.networks.junctions import JunctionNetwork
from sril.networks.sharing import frozen_weights, snapshot
from sril.parts.by_task.consolidation import Importance, Importances
from sril.parts.by_task.task_layers import TaskLayers
from sril.parts.by_task.within_task import BesideClassMeans, WithinTask
from sril.parts.closed_form.samples import Samples
from sril.parts.hold_out import hold_out, validate
from sril.parts.validation import Validation
from sril.training.objective import Objective, paused
from sril.training.stage import Schedule
from sril.training.task import Identity, Task

Span = tuple[float, float]
"""Where a stage starts and ends, as shares of the task's one run of the learning rate."""


class TaskSettings(TrainedSettings):
    epochs: int = Field(100, ge=1)
    batch_size: int = Field(64, ge=2, le=2**16)
    lr: float = Field(0.05, gt=0)
    least_steps: int = Field(120, ge=0)
    settling: float = Field(0.2, gt=0, lt=1)
    task_layers: bool = True
    inhibition: bool = True
    contextual: bool = True

    benchmark_defaults: ClassVar[dict[str, Any]] = {"least_steps": 0}
    pretrained_defaults: ClassVar[dict[str, Any]] = {
        "epochs": 8,
        "lr": 0.02,
    }

    def unused(self) -> dict[str, str]:
        junctions = () if self.task_layers else ("inhibition", "contextual")
        return super().unused() | dict.fromkeys(junctions, "task_layers = false")

    def schedule_for(self, images: int, first_task: bool, part: Span = (0, 1)) -> Schedule:
        schedule = self.schedule(first_task)
        enough = math.ceil(self.least_steps / schedule.steps_per_epoch(images))
        return replace(schedule, epochs=max(schedule.epochs, enough), part=part)

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        return self.schedule_for(new_images, not old_classes).steps(new_images)


class _Encoder(nn.Module):
    def __init__(self, network: Network, with_gains: bool = False) -> None:
        super().__init__()
        self.network = network
        self.with_gains = with_gains

    def forward(self, images: Tensor) -> Tensor:
        embedding, maps = self.network.features(images)
        return torch.cat([embedding, *maps], 1) if self.with_gains else embedding


class TaskMethod(Method):
    """Subclasses write `train_task`. A class belongs to one task, whatever its name."""

    Settings: ClassVar[type[TaskSettings]] = TaskSettings
    settings: TaskSettings
    trains_weights = True
    validated_by = "held-out photos"
    needs_identity = True
    network: Network
    task_of_class: Tensor
    class_means: Tensor
    class_counts: Tensor
    channel_gains: Tensor
    """For each task, the mean gain that inhibition gives each channel on its images."""
    importances: Any
    consolidated: Tensor
    """How many times `importances` have been added to."""

    def __init__(self, settings: TaskSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.network = self.new_network(backbone)
        self.layers = TaskLayers(self.network)
        self.width = self.network.head.get_parameter("weight").shape[1]
        channels = backbone.map_width if settings.task_layers else 0
        self.register_buffer("task_of_class", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("class_means", torch.zeros(0, self.width))
        self.register_buffer("class_counts", torch.zeros(0))
        self.register_buffer("channel_gains", torch.zeros(0, channels))

    def new_network(self, backbone: Backbone) -> Network:
        if self.settings.task_layers:
            return JunctionNetwork(backbone, self.settings.inhibition, self.settings.contextual)
        return Network(backbone, LinearHead(backbone.width))

    def train_task(self, task: Task, index: int) -> None:
        """Run the stages. The network holds task `index`'s layers, and the head its classes."""
        raise NotImplementedError

    def may_retrain(self, index: int, arrived: Tensor) -> bool:
        """Whether `arrived`, the photos of each class, is enough to train task `index`'s layers.

        Training on fewer photos of a class than it has had would undo what those taught.
        """
        return bool((arrived >= self.class_counts)[self.task_of_class == index].all())

    def shared_weights(self) -> dict[str, nn.Parameter]:
        """The weights that all tasks train, by their names in an objective."""
        unshared = {*self.layers.names, *frozen_weights(self.network)}
        return {
            f"network.{name}": weight
            for name, weight in self.network.named_parameters()
            if name not in unshared and not name.startswith("head.")
        }

    def hold_importances(self, rotatable: bool = False) -> None:
        """Give a method that tethers its shared weights an `Importance` for each, at zero."""
        shared = self.shared_weights().values()
        self.importances = Importances(Importance(weight, rotatable) for weight in shared)
        self.register_buffer("consolidated", torch.tensor(0))

    def consolidate(self, measured: list[Tensor], kept: float = 1.0) -> None:
        self.importances.add(measured, kept)
        self.consolidated += 1

    def within_task(self, index: int | None) -> WithinTask:
        return WithinTask(self.network, self.task_of_class, index)

    def train_part(
        self,
        task: Task,
        name: str,
        objective: Objective,
        part: Span,
        images: ImageSet | None = None,
    ) -> None:
        """Train one stage, over the span `part` of the task's learning-rate schedule."""
        images = task.images if images is None else images
        schedule = self.settings.schedule_for(len(images), not task.number, part)
        task.train(self.settings.stage(name, objective, images, schedule))

    def train_and_settle(self, task: Task, objective: Objective) -> None:
        """The schedule ends with batch-norm statistics fixed, as they will be at prediction."""
        turn = 1 - self.settings.settling
        self.train_part(task, "main", objective, (0, turn))
        self.network.eval()
        self.train_part(task, "settling", objective, (turn, 1))

    def learn(self, task: Task) -> Validation | None:
        assert task.identity
        index = task.identity.index
        self.open_task(task, task.identity)
        held = hold_out(task, self.network.backbone, np.full(task.classes, self.settings.holdout))
        arrived = torch.from_numpy(task.images.labels).bincount(minlength=task.classes)
        if self.may_retrain(index, arrived):
            self.train_task(task, index)
            self.layers.take_from(self.network, index)
            self._summarise(task, index, arrived)
        else:
            self._extend_head(task, index, arrived)
        encoder, classifiers = self.for_task(index)
        found = validate(task, encoder, classifiers["cnn"], held)
        return found and found._replace(predicted=self.labels_of(index)[found.predicted])

    def can_validate(self, classes: int) -> bool:
        return self.settings.holdout > 0

    def forget(self, new_label_of: np.ndarray, photos: set[bytes], task: Task) -> Validation | None:
        kept = torch.from_numpy(np.flatnonzero(new_label_of >= 0))
        self.network.head.keep_classes(kept)
        self.class_means, self.class_counts = self.class_means[kept], self.class_counts[kept]
        kept_tasks, self.task_of_class = self.task_of_class[kept].unique(return_inverse=True)
        self.channel_gains = self.channel_gains[kept_tasks]
        self.layers.keep_tasks(kept_tasks)
        self.layers.put_into(self.network, -1)
        return super().forget(new_label_of, photos, task)

    def for_task(self, index: int | None) -> tuple[nn.Module, dict[str, Classifier]]:
        assert index is not None
        network, rows = snapshot(self.network), self.labels_of(index)
        self.layers.put_into(network, index)
        weight, bias = (network.head.get_parameter(name)[rows] for name in ("weight", "bias"))
        return _Encoder(network), {"cnn": Linear(weight, bias)}

    def labels_of(self, index: int) -> Tensor:
        return (self.task_of_class == index).nonzero()[:, 0]

    @property
    def known_tasks(self) -> int:
        return len(self.channel_gains)

    def trained_backbone(self) -> Backbone:
        return self.network.backbone

    def also_reported(self) -> dict[str, Any]:
        """How many weights are shared and how many each task has, and the gains of inhibition."""
        names = set(self.layers.names)
        own = sum(w.numel() for name, w in self.network.named_parameters() if name in names)
        shared = sum(weight.numel() for weight in self.shared_weights().values())
        with_heads = own + (self.width + 1) * self.task_of_class.bincount()
        inhibits = self.settings.task_layers and self.settings.inhibition
        gains = self.channel_gains.double().round(decimals=3).tolist() if inhibits else []
        return {
            "parameters": {"shared": shared, "per_task": with_heads.tolist()},
            "channel_gains": gains,
        }

    @torch.no_grad()
    def open_task(self, task: Task, identity: Identity) -> None:
        """Add the task's new classes. A new task starts from the one that shares most names."""
        known, tasks = task.known_classes, self.known_tasks
        added = task.classes - known
        self.network.head.grow(task.classes)
        self.class_means = torch.cat([self.class_means, torch.zeros(added, self.width)])
        self.class_counts = torch.cat([self.class_counts, torch.zeros(added)])
        owners = self.task_of_class
        self.task_of_class = torch.cat([owners, torch.full((added,), identity.index)])
        if identity.index < tasks:
            self.layers.put_into(self.network, identity.index)
            return
        if tasks:
            names = torch.from_numpy(identity.names)
            shared = owners[torch.isin(names[:known], names[known:])].bincount(minlength=tasks)
            closest = tasks - 1 - int(shared.flip(0).argmax())
            self.layers.put_into(self.network, closest)
            row_named = {int(names[row]): row for row in self.labels_of(closest).tolist()}
            sources = [row_named.get(int(names[row]), row) for row in range(known, task.classes)]
            for rows in self.network.head.per_class_parameters().values():
                rows[known : task.classes] = rows[sources]
        self.channel_gains = nn.functional.pad(self.channel_gains, (0, 0, 0, 1))
        if isinstance(self.network, JunctionNetwork):
            self.network.set_descriptor(identity.descriptor)

    def _measure(self, task: Task) -> tuple[Tensor, Tensor]:
        """Each class's mean embedding, and each channel's mean gain, on the task's images."""
        rows = task.embed(_Encoder(self.network, self.settings.task_layers), task.images)
        labelled = Samples.of(rows[:, : self.width], torch.tensor(task.images.labels), task.classes)
        return labelled.class_means(), rows[:, self.width :].mean(0)

    def _summarise(self, task: Task, index: int, arrived: Tensor) -> None:
        means, self.channel_gains[index] = self._measure(task)
        self.class_means = torch.where(arrived[:, None] > 0, means, self.class_means)
        self.class_counts += arrived

    def _extend_head(self, task: Task, index: int, arrived: Tensor) -> None:
        means, before = self._measure(task)[0], (self.class_means, self.class_counts)
        network = self.network
        objective = BesideClassMeans(network, self.task_of_class, index, before, (means, arrived))
        network.eval()
        with paused(set(network.parameters()) - set(network.head.parameters())):
            self.train_part(task, "head", objective, (0, 1))
        self.class_counts += arrived
        self.class_means.lerp_(means, (arrived / self.class_counts)[:, None])
