"""The reservoir, and the methods that draw batches from it."""

import ast
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx
from support import labelled, quick_learner, tensors
from torch import tensor

from sril import extend
from sril.data.images import ImageSet, no_images
from sril.extend import ABSENT, Batch, MemoryBatches, Objective, Replayed, Replaying
from sril.methods.rehearsal import agem, derpp
from sril.training import execution, fast
from sril.training.slots import Slots


def test_every_offer_is_as_likely_to_be_held():
    held, fifth_entered = Counter(), 0
    for seed in range(2000):
        slots = Slots(MemoryBatches(no_images(1), 2, capacity=2), 5, seed)
        taken = slots.offer([0, 1, 2, 3, 4])
        assert all(slots.rows[slot] == row for row, slot in enumerate(taken) if slot < 2)
        held.update(slots.rows)
        fifth_entered += taken[4] < 2
    assert fifth_entered == held[4]
    assert [held[row] / 2000 for row in range(5)] == approx([2 / 5] * 5, abs=0.04)


def test_a_draw_repeats_a_slot_only_if_it_must():
    images = ImageSet.of(np.zeros((6, 1, 1, 3), np.uint8), np.arange(6))
    first, second = Slots(MemoryBatches(images, 6, draws=2), 0, seed=0).draw()
    assert sorted(first) == sorted(second) == list(range(6)) and first != second
    assert sorted(Slots(MemoryBatches(images[:2], 4), 0, seed=0).draw()[0]) == [0, 0, 1, 1]


class Marking(Objective):
    """Keeps each image's mean beside it, and reports how far a drawn image is from its mark."""

    def __init__(self, method):
        super().__init__(method.network)
        self.marks = method.memory.extra("marks")

    def forward(self, batch):
        (old,) = batch.replayed
        error = (self.marks.of(old)[:, 0] - old.images.mean((1, 2, 3))).abs().max() * old.weight
        self.marks.keep(batch, batch.images.mean((1, 2, 3))[:, None])
        return super().forward(batch) | {"error": error, "weight": old.weight}


class Marked(Replaying):
    def __init__(self, settings, backbone):
        super().__init__(settings, backbone)
        self.memory.add_extra("marks", width=1)

    def replay_objective(self, task):
        return Marking(self)


def test_an_extra_stays_with_its_image_through_steps_tasks_and_forgetting():
    learner = quick_learner(extend.register(Marked), memory=3, crop="none")
    learner.learn(*labelled({"a": 9, "b": 10}))
    learner.learn(*labelled({"c": 11}))
    learner.forget("a")
    learner.learn(*labelled({"d": 5}))
    means = [stage["means"] for e in learner.info()["history"] for stage in e.get("stages", ())]
    assert [each["weight"] for each in means] == approx([5 / 6, 1, 1])
    assert max(each["error"] for each in means) < 1e-5
    memory = learner._model.method.memory
    assert len(memory) == 9 and memory.labels.unique().tolist() == [0, 1, 2]
    assert memory.extra("marks").values[:, 0] == approx(memory.pixels.div(255).mean((1, 2, 3)))


def test_derpps_loss():
    method = quick_learner("derpp")._model.method
    method.memory.extra("logits").values = tensor([[0.0, 2, ABSENT], [0, 0, 0]])
    objective = derpp.DarkExperience(method)
    objective.logits = lambda images: images
    zero, label = tensor([[0.0, 0, ABSENT]]), tensor([0])
    draws = [Replayed(z, label, tensor([0]), tensor(1.0)) for z in (tensor([[1.0, 0, 7]]), zero)]
    loss = objective(Batch(zero, label, replayed=draws, slots=tensor([0])))["loss"]
    assert loss.item() == approx(1.5 * math.log(2) + 0.25)
    assert torch.equal(objective.stored_logits.values[:1], zero)


def test_derpp_trains_classes_before_they_come_and_forgets_their_logits():
    learner = quick_learner("derpp", total_classes=4)
    learner.learn(*labelled({"a": 4, "b": 4}))
    method = learner._model.method
    head, logits = method.network.head, method.memory.extra("logits")
    assert (logits.values > ABSENT).sum(1).unique().tolist() == [4]
    assert head.classes == 2 and (head.bias[2:4] < 0).all()
    before = head.weight[:4].clone()
    head.grow(3)
    assert torch.equal(head.weight[:4], before)
    of_b = logits.values[method.memory.labels == 1, 1]
    learner.forget("a")
    assert torch.equal(learner._model.method.memory.extra("logits").values, of_b[:, None])


@pytest.mark.parametrize(
    ("reference", "expected"), [((0, 2), [1, 0]), ((2, 0), [1, -1]), ((0, 0), [1, -1])]
)
def test_agem_removes_only_a_conflict(reference, expected):
    gradients, reference = (
        dict(zip("xy", tensor(v) * 1.0, strict=True)) for v in ((1, -1), reference)
    )
    assert [*agem.projected(gradients, reference).values()] == expected


@pytest.mark.parametrize("module", [derpp, agem])
def test_it_needs_nothing_but_the_public_api(module):
    imports = [
        n for n in ast.walk(ast.parse(Path(module.__file__).read_text())) if hasattr(n, "level")
    ]
    names = {name.name for n in imports if n.module.startswith("sril") for name in n.names}
    assert names and names <= set(extend.__all__)


@pytest.mark.parametrize("method", ["derpp", "agem"])
def test_one_traced_step_serves_later_tasks_and_matches_eager(method, monkeypatch):
    monkeypatch.setattr(fast, "_programs_by_structure", {})
    monkeypatch.setattr(execution, "_has_compiler", lambda _: True)
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    states = []
    for compile in (True, False):
        learner = quick_learner(method, "convnet3", memory_total=6, holdout=0, compile=compile)
        for names in ("ab", "c", "de"):
            learner.learn(*labelled(dict.fromkeys(names, 4)))
        states.append(tensors(learner))
    torch.testing.assert_close(*states, atol=1e-3, rtol=1e-3)
    programs = fast._programs_by_structure.values()
    assert all(programs) and len(programs) == (1 if method == "derpp" else 2)


def test_the_head_predicts_once_the_memory_lacks_a_class(capsys):
    learner = quick_learner("er", classifier="discriminant", memory=4, holdout=0)
    learner.learn(*labelled({"a": 4, "b": 4}))
    method = learner._model.method
    assert next(iter(method.classifiers())) == "discriminant"
    method.memory.store(method.memory.images[method.memory.labels.numpy() == 0])
    learner.learn(*labelled({"c": 4}))
    assert [*learner._model.method.classifiers()] == ["cnn"]
    assert "the memory lacks a class" in capsys.readouterr().err
