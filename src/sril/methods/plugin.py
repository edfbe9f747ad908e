"""What a plug-in is: an object that adds to, or wraps, the parts of the method that holds it."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, ClassVar

from torch import nn

from sril.errors import SrilError
from sril.networks.classifiers import TrainedHead
from sril.parts.base import PartSettings
from sril.parts.increment import Increment
from sril.training.stage import Stage
from sril.training.task import Task

if TYPE_CHECKING:
    from sril.methods.rehearsal.base import Rehearsal


class Offer(Flag):
    """What a host has for a plug-in to work on."""

    MEMORY = auto()
    """A herded memory."""
    TEACHER = auto()
    """Later tasks train an `Increment`."""
    IMPRINTED_HEAD = auto()
    """A cosine head whose classes are imprinted."""
    EMBEDDING_TERM = auto()
    """The `Increment` has a term named `embedding`."""


class PluginSettings(PartSettings):
    """A plug-in's settings, which join its host's in one flat set."""


class Plugin:
    """Each method below is handed one of the host's parts. Override those that you change.

    A plug-in keeps no state itself. In `__init__` it may replace a part of its host, or set a new
    module on it, which is then saved with the host.
    """

    Options: ClassVar[type[PluginSettings]] = PluginSettings
    summary: ClassVar[str] = ""
    needs: ClassVar[Offer] = Offer.TEACHER

    def __init_subclass__(cls) -> None:
        if issubclass(cls, nn.Module):
            raise SrilError(
                f"{cls.__name__} must subclass Plugin alone, and reach its host as `self.host`; "
                "the changelog shows how to upgrade a plug-in"
            )

    def __init__(self, host: Rehearsal) -> None:
        self.host = host
        self.settings: Any = host.settings

    def add_to_objective(self, task: Task, objective: Increment) -> None:
        """Append `Addition`s to a later task's objective, and `weigh` their terms."""

    def wrap_stage(self, task: Task, stage: Stage) -> Stage:
        """The main stage to train in place of the host's."""
        return stage

    def wrap_classifier(self, classifier: TrainedHead) -> TrainedHead:
        """What predicts in place of the host's trained head."""
        return classifier

    @contextmanager
    def wrap_task(self, task: Task) -> Iterator[None]:
        """At the `yield`, the host runs its stages and updates its memory."""
        yield
