"""What a method can ask of the loop: optimisers, gradient edits, features, and a frozen base."""

import threading
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import labelled, quick_learner, same_tensors
from torch import nn
from torch.nn import functional as F

from sril.data.images import ImageSet
from sril.extend import (
    FeatureSet,
    Network,
    Objective,
    Optimiser,
    ParameterGroup,
    Schedule,
    Stage,
    freeze,
    paused,
)
from sril.networks.catalogue import new_backbone
from sril.networks.encoders import FinalEmbedding
from sril.networks.heads import LinearHead
from sril.networks.sharing import snapshot
from sril.training import fast
from sril.training.augment import Augmentation
from sril.training.execution import Execution
from sril.training.inference import Embedder
from sril.training.loop import Trainer

EAGER = Execution(device="cpu", precision="float32", compile=False)
IMAGES = ImageSet.of(labelled({"a": 6, "b": 6})[0], np.repeat([0, 1], 6))
FEATURES = FeatureSet(
    torch.randn(12, 64, generator=torch.Generator().manual_seed(0)), IMAGES.labels
)


def small_network():
    torch.manual_seed(0)
    network = Network(new_backbone("resnet8", None, 16), LinearHead(64))
    network.head.grow(2)
    return network


def image_stage(objective):
    return Stage("main", objective, IMAGES, Schedule(1, 4, 0.1), Optimiser(), Augmentation())


class OnFeatures(Objective):
    def forward(self, batch):
        return {"loss": F.cross_entropy(self.network.head(batch.images), batch.labels)}


def train_head(objective, schedule, optimiser, execution=EAGER):
    with paused(objective.network.backbone.parameters()):
        Trainer(execution).train(Stage("head", objective, FEATURES, schedule, optimiser), 0, 0)
    return objective.network.head


@pytest.mark.parametrize("algorithm", ["sgd", "adamw"])
def test_a_stage_over_features_with_groups_and_warm_up_is_pytorchs(algorithm):
    network, schedule = small_network(), Schedule(6, 12, 0.05, warmup=0.5)
    expected = deepcopy(network.head)
    groups = [
        {"params": [expected.weight], "weight_decay": 0.3, "scale": 1},
        {"params": [expected.bias], "weight_decay": 0, "scale": 4},
    ]
    theirs = (
        torch.optim.SGD(groups, momentum=0.9) if algorithm == "sgd" else torch.optim.AdamW(groups)
    )
    for rate in schedule.rates(6).tolist():
        for group in theirs.param_groups:
            group["lr"] = rate * group["scale"]
        theirs.zero_grad()
        F.cross_entropy(expected(FEATURES.features), torch.tensor(FEATURES.labels)).backward()
        theirs.step()
    own = Optimiser(algorithm, 0.9, 0.3, groups=(ParameterGroup("*.bias", 4, weight_decay=0),))
    head = train_head(OnFeatures(network), schedule, own)
    torch.testing.assert_close(head.state_dict(), expected.state_dict(), atol=1e-5, rtol=1e-4)


def test_warm_up_rises_in_a_line():
    rates = Schedule(1, 1, 2.0, "constant", warmup=0.5).rates(8)
    assert rates.tolist() == [0.5, 1, 1.5, 2, 2, 2, 2, 2]


def test_edited_gradients_are_the_ones_applied():
    class Uphill(OnFeatures):
        def edit_gradients(self, gradients, batch):
            return {name: -gradient for name, gradient in gradients.items()}

    start, how = small_network().head.weight, (Schedule(1, 12, 0.1), Optimiser(weight_decay=0))
    down, up = (train_head(kind(small_network()), *how).weight for kind in (OnFeatures, Uphill))
    assert (down - start).abs().max() > 0.01
    torch.testing.assert_close(up - start, start - down)


def test_a_batch_carries_its_rows_and_its_pixels_as_read():
    batches = []

    class Watching(Objective):
        def forward(self, batch):
            batches.append(batch)
            return super().forward(batch)

    Trainer(EAGER).train(image_stage(Watching(small_network())), 0, 0)
    assert sorted(torch.cat([batch.ids for batch in batches]).tolist()) == [*range(12)]
    for batch in batches:
        assert np.array_equal(batch.pixels, IMAGES.read()[batch.ids])
        assert np.array_equal(batch.labels, IMAGES.labels[batch.ids])
        assert not torch.allclose(batch.images, batch.pixels.movedim(3, 1) / 255)


def test_adamw_and_a_second_pass_in_the_gradient_hook_trace_as_they_run(monkeypatch):
    class Projected(Objective):
        def edit_gradients(self, gradients, batch):
            logits = self.network(batch.pixels.movedim(3, 1) / 255).logits
            (other,) = torch.autograd.grad(logits[:, 0].mean(), self.network.head.weight)
            return gradients | {"network.head.weight": gradients["network.head.weight"] + other}

    monkeypatch.setattr(fast, "_programs_by_structure", {})
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    heads = []
    for compile in (True, False):
        stage = replace(image_stage(Projected(small_network())), optimiser=Optimiser("adamw"))
        stage = replace(stage, schedule=Schedule(1, 4, 1e-3))
        Trainer(EAGER.model_copy(update={"compile": compile})).train(stage, 0, 0)
        heads.append(stage.objective.network.head.state_dict())
    assert all(fast._programs_by_structure.values())
    torch.testing.assert_close(*heads, atol=2e-4, rtol=0)


def test_a_method_learns_with_adamw():
    learner = quick_learner("replay", optimizer="adamw", lr=0.003, warmup=0.2, epochs=8)
    learner.learn(*labelled({"cat": 12, "dog": 12}))
    assert learner.evaluate(*labelled({"cat": 10, "dog": 10}, draw=1)).accuracy > 90


def with_frozen_base():
    """A frozen backbone whose first layer has a small trained one in front."""
    network = small_network()
    backbone = freeze(network.backbone)
    backbone.stem = nn.Sequential(nn.Conv2d(3, 3, 1), backbone.stem)
    return network.to(memory_format=torch.channels_last)


def test_a_frozen_base_is_shared_by_teacher_and_embedder_and_left_out_of_checkpoints(tmp_path):
    network = with_frozen_base()
    embedded_by = Embedder(FinalEmbedding(network.backbone), EAGER)._encoder.backbone
    for copy in (snapshot(network).backbone, embedded_by):
        for own, other in zip(network.backbone.parameters(), copy.parameters(), strict=True):
            assert (own.data_ptr() == other.data_ptr()) == (not own.requires_grad)
    stage = image_stage(Objective(network))
    Trainer(EAGER, checkpoints=tmp_path).train(stage, 0, 0)
    saved = load_file(tmp_path / "0-main.safetensors")
    assert "objective.network.backbone.stem.0.weight" in saved
    assert not any("conv1.weight" in name for name in saved)
    resumed = image_stage(Objective(with_frozen_base()))
    Trainer(EAGER, checkpoints=tmp_path).train(resumed, 0, 0)
    assert same_tensors(stage.objective.state_dict(), resumed.objective.state_dict())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_an_embedder_is_undisturbed_while_its_network_trains_in_another_thread(precision):
    network, execution = with_frozen_base(), EAGER.model_copy(update={"precision": precision})
    embedder = Embedder(FinalEmbedding(network.backbone), execution)
    before, stage = embedder(IMAGES), image_stage(Objective(network))
    training = threading.Thread(target=Trainer(EAGER).train, args=(stage, 0, 0))
    training.start()
    while training.is_alive():
        assert torch.equal(embedder(IMAGES), before)
    assert torch.equal(embedder(IMAGES), before)
    assert not torch.equal(Embedder(FinalEmbedding(network.backbone), execution)(IMAGES), before)
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}


def test_embedding_halves_its_batch_until_the_device_has_room():
    class Cramped(nn.Module):
        def forward(self, images):
            if len(images) > 3:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return images.mean((2, 3))

    expected = torch.from_numpy(IMAGES.read()).float().mean((1, 2)) / 255
    torch.testing.assert_close(Embedder(Cramped(), EAGER)(IMAGES), expected)
