"""What a method or plug-in of your own is made of. docs/extend.md describes each name.

These names are stable; the modules that they come from are not.
"""

from sril.methods.plugin import Offer, Plugin, PluginSettings
from sril.methods.registry import register
from sril.methods.rehearsal.base import Rehearsal, RehearsalSettings
from sril.methods.rehearsal.imprinting import Imprinting, ImprintingSettings
from sril.networks.heads import Network
from sril.networks.sharing import freeze
from sril.parts.base import Part, Search
from sril.parts.increment import Addition, Increment, OldClassesFrozen, Seen
from sril.parts.losses import channel_distances, cosine_distance, logit_mse, soft_cross_entropy
from sril.parts.memory import Memory
from sril.training.objective import Batch, Gradients, Objective, Signals, paused
from sril.training.optimiser import Optimiser, ParameterGroup
from sril.training.stage import FeatureSet, Schedule, Stage
from sril.training.task import Task

Incremental = Rehearsal
"""The same class, under the name that suits a method which writes only `increment`."""

__all__ = [
    "Addition",
    "Batch",
    "FeatureSet",
    "Gradients",
    "Imprinting",
    "ImprintingSettings",
    "Increment",
    "Incremental",
    "Memory",
    "Network",
    "Objective",
    "Offer",
    "OldClassesFrozen",
    "Optimiser",
    "ParameterGroup",
    "Part",
    "Plugin",
    "PluginSettings",
    "Rehearsal",
    "RehearsalSettings",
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
