"""Seeded losses and scores, so that a refactor shows that it changed nothing.

After a change that is meant to alter them, run this file as a script to record them anew.
"""

import json
from pathlib import Path

import pytest
from support import labelled, pictures, quick_learner

PINNED = Path(__file__).with_name("pinned.json")
METHODS = [
    *("sril", "sril-plus", "sril-frozen", "icarl", "bic", "wa+cwi", "afc", "der", "foster"),
    *("lucir+aanet+dde", "podnet+cscct+geodl", "replay+mnemonics"),
    *("alice", "lwf", "ewc", "si", "mas"),
]


def outcome(method):
    """Each stage's mean loss over two tasks, then a photo's scores."""
    learner = quick_learner(method, epochs=1, holdout=0)
    for names in ("ab", "cd"):
        task = {"task": names} if learner._model.method.needs_identity else {}
        learner.learn(*labelled(dict.fromkeys(names, 4)), **task)
    stages = [stage for event in learner.info()["history"] for stage in event["stages"]]
    scores = dict(learner.predict(pictures("c", 1, draw=1), top=4, **task)[0].top)
    return [stage["means"]["loss"] for stage in stages] + [scores[name] for name in sorted(scores)]


@pytest.mark.parametrize("method", METHODS)
def test_seeded_results_stay_as_they_are(method):
    # The tolerance is for other processors' rounding.
    expected = json.loads(PINNED.read_text())[method]
    assert outcome(method) == pytest.approx(expected, rel=2e-3, abs=2e-4)


if __name__ == "__main__":
    rounded = {method: [float(f"{each:.5g}") for each in outcome(method)] for method in METHODS}
    lines = ",\n".join(f'  "{method}": {values}' for method, values in rounded.items())
    PINNED.write_text(f"{{\n{lines}\n}}\n")
