"""The reference points with task identity: hold nothing, hold everything, or keep every image."""

from torch import Tensor

from sril.methods.by_task.base import TaskMethod, TaskSettings
from sril.networks.backbone import Backbone
from sril.parts.memory import UNLIMITED, Memory
from sril.parts.validation import Validation
from sril.training.objective import paused
from sril.training.task import Task


class TaskFinetune(TaskMethod):
    summary = "By task: train on the new images alone. The lower bound."

    def train_task(self, task: Task, index: int) -> None:
        self.train_and_settle(task, self.within_task(index))


class FrozenAfterFirst(TaskMethod):
    summary = "By task: freeze the shared weights after the first task."

    def train_task(self, task: Task, index: int) -> None:
        objective = self.within_task(index)
        if task.number and not self.settings.task_layers:
            self.network.eval()  # The batch-norm statistics are shared too.
        with paused(self.shared_weights().values() if task.number else ()):
            self.train_and_settle(task, objective)


class TaskJointSettings(TaskSettings):
    def most_stored_images(self, classes: int) -> int:
        return UNLIMITED

    def planned_steps(self, new_images: int, old_images: int, old_classes: int) -> int:
        return super().planned_steps(new_images + old_images, 0, old_classes)


class TaskJoint(TaskMethod):
    Settings = TaskJointSettings
    summary = "By task: keep every image and train on them all. The upper bound."

    def __init__(self, settings: TaskSettings, backbone: Backbone) -> None:
        super().__init__(settings, backbone)
        self.memory = Memory(backbone.spec.image_size)

    def learn(self, task: Task) -> Validation | None:
        validation = super().learn(task)
        self.memory.store(self.memory.images + task.images)
        return validation

    def may_retrain(self, index: int, arrived: Tensor) -> bool:
        return True

    def train_task(self, task: Task, index: int) -> None:
        """A batch of mixed tasks uses one set of layers, so each task fits its own afterwards."""
        images, turn = self.memory.images + task.images, 1 - self.settings.settling
        objective = self.within_task(None)
        self.train_part(task, "main", objective, (0, turn), images)
        if not self.settings.task_layers:
            self.network.eval()
            self.train_part(task, "settling", objective, (turn, 1), images)
            return
        tasks, owners = range(self.known_tasks), self.task_of_class.numpy()
        for each in tasks:
            self.layers.take_from(self.network, each)
        with paused(self.shared_weights().values()):
            for each in tasks:
                self.layers.put_into(self.network, each)
                own = images[owners[images.labels] == each]
                self.train_part(task, f"task {each + 1}", self.within_task(each), (turn, 1), own)
                self.layers.take_from(self.network, each)
        self.layers.put_into(self.network, index)
