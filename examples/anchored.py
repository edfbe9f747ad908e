"""A method of your own: replay that holds each exemplar's embedding where it was.

sril run digits --method examples/anchored.py --set lambda_anchor=2
sril check examples/anchored.py
"""

from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from sril.extend import Increment, Incremental, Network, RehearsalSettings, Seen, Signals, Task


class AnchoredSettings(RehearsalSettings):
    lambda_anchor: float = Field(5.0, ge=0)

    tuned = ("lambda_anchor",)  # What `sril tune` may choose.


class Anchoring(Increment):
    def terms(self, seen: Seen, losses: Tensor) -> Signals:
        drift = 1 - F.cosine_similarity(seen.student.embedding, seen.teacher.embedding)
        # Weights pick out the old samples. Indexing would change shapes, and stop compilation.
        return {"anchor": (drift * seen.old).sum()}


class Anchored(Incremental):
    Settings = AnchoredSettings
    settings: AnchoredSettings
    summary = "Replay, with the exemplars' embeddings held in place."

    def increment(self, task: Task, teacher: Network) -> Increment:
        objective = Anchoring(self.network, teacher, task)
        objective.weigh(anchor=self.settings.lambda_anchor)
        return objective
