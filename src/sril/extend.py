"""What a method or plug-in of your own is made of. docs/extend.md describes each name.

These names are stable; the modules that they come from are not.
"""

from sril.methods.plugin import Offer, Plugin, PluginSettings
from sril.methods.registry import register
from sril.methods.rehearsal.base import Rehearsal, RehearsalSettings
from sril.methods.rehearsal.imprinting import Imprinting, ImprintingSettings
from sril.methods.rehearsal.replaying import Replaying, ReplayingSettings
from sril.networks.backbone import Backbone
from sril.networks.heads import ABSENT, Head, Network, PresizedHead
from sril.networks.sharing import freeze
from sril.parts.base import Part, Search
from sril.parts.increment import Addition, Increment, OldClassesFrozen, Seen
from sril.parts.losses import channel_distances, cosine_distance, logit_mse, soft_cross_entropy
from sril.parts.memory import Memory
from sril.parts.reservoir import Extra, Reservoir
from sril.training.objective import Batch, Gradients, Objective, Replayed, Signals, paused
from sril.training.optimiser import Optimiser, ParameterGroup
from sril.training.stage import FeatureSet, MemoryBatches, Schedule, Stage
from sril.training.task import Task

Incremental = Rehearsal
"""The same class, under the name that suits a method which writes only `increment`."""

__all__ = [
    "ABSENT",
    "Addition",
    "Backbone",
    "Batch",
    "Extra",
    "FeatureSet",
    "Gradients",
    "Head",
    "Imprinting",
    "ImprintingSettings",
    "Increment",
    "Incremental",
    "Memory",
    "MemoryBatches",
    "Network",
    "Objective",
    "Offer",
    "OldClassesFrozen",
    "Optimiser",
    "ParameterGroup",
    "Part",
    "Plugin",
    "PluginSettings",
    "PresizedHead",
    "Rehearsal",
    "RehearsalSettings",
    "Replayed",
    "Replaying",
    "ReplayingSettings",
    "Reservoir",
    "Schedule",
    "Search",
    "Seen",
    "Signals",
    "Stage",
    "Task",
    "channel_distances",
    "cosine_distance",
    "freeze",
    "logit_mse",
    "paused",
    "register",
    "soft_cross_entropy",
]
