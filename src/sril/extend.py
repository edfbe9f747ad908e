"""What a method or plug-in of your own is made of. These names are stable; their homes are not."""

from sril.methods.base import Task
from sril.methods.distillation import channel_distances, cosine_distance, soft_cross_entropy
from sril.methods.imprinting import Imprinting, ImprintingSettings, OldClassesFrozen
from sril.methods.incremental import Addition, Increment, Incremental, Seen
from sril.methods.plugins.base import Plugin, PluginSettings
from sril.methods.registry import register
from sril.methods.rehearsal import Rehearsal, RehearsalSettings
from sril.networks.heads import Network
from sril.training.stage import Batch, Objective, Signals

__all__ = [
    "Addition",
    "Batch",
    "Imprinting",
    "ImprintingSettings",
    "Increment",
    "Incremental",
    "Network",
    "Objective",
    "OldClassesFrozen",
    "Plugin",
    "PluginSettings",
    "Rehearsal",
    "RehearsalSettings",
    "Seen",
    "Signals",
    "Task",
    "channel_distances",
    "cosine_distance",
    "register",
    "soft_cross_entropy",
]
