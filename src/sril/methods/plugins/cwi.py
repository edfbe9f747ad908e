"""CWI: SRIL's confidence-aware weight interpolation, eq. 5-6 of arXiv 2305.05175, for any host."""

from sril.methods.plugin import Plugin
from sril.methods.rehearsal.sril import CwiSettings, Interpolation
from sril.parts.increment import Increment
from sril.training.task import Task


class Cwi(Plugin):
    Options = CwiSettings
    summary = "SRIL's pull towards the old weights, whenever confidence in old classes falls."

    def add_to_objective(self, task: Task, objective: Increment) -> None:
        objective.additions.append(Interpolation(self.settings, task))
