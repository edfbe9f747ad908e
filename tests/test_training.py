"""The loop and its fast paths, against eager float32 and PyTorch's own SGD."""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import labelled, quick_learner, same_tensors, tensors
from torchvision.transforms.v2 import functional as vision

import sril
from sril.data.images import ImageSet
from sril.networks.backbone import as_images
from sril.networks.catalogue import new_backbone
from sril.networks.heads import LinearHead, Network
from sril.training import auto_augment, execution, fast, feed, muon
from sril.training.augment import NOISE_PER_IMAGE, Augmentation
from sril.training.execution import Execution
from sril.training.loop import Trainer
from sril.training.objective import Objective
from sril.training.optimiser import Optimiser, suitable_lr_scale
from sril.training.stage import Schedule, Stage

REFERENCE = Execution(device="cpu", precision="float32", compile=False)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def small_stage():
    torch.manual_seed(0)
    network = Network(new_backbone("resnet8", None, 16), LinearHead(64))
    network.head.grow(2)
    images = ImageSet.of(labelled({"a": 9, "b": 8})[0], np.repeat([0, 1], [9, 8]))
    optimiser = Optimiser(weight_decay=0.01, clamp=0.05)
    return Stage("main", Objective(network), images, Schedule(2, 8, 0.1), optimiser, Augmentation())


def test_the_update_is_pytorchs_sgd(monkeypatch):
    monkeypatch.setattr("sril.training.loop.stage_seed", lambda *_: 7)
    stage = small_stage()
    network = deepcopy(stage.objective.network)
    sgd = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, stage.steps)
    for pixels, labels, _, noise, _ in feed.Feed(stage, REFERENCE.place, 7).batches(0):
        sgd.zero_grad()
        logits = network(stage.augmentation(pixels, noise)).logits[:, :2]
        torch.nn.functional.cross_entropy(logits, labels).backward()
        torch.nn.utils.clip_grad_value_(network.parameters(), 0.05)
        sgd.step()
        cosine.step()
    Trainer(REFERENCE).train(stage, task=0, seed=0)
    torch.testing.assert_close(
        stage.objective.network.state_dict(), network.state_dict(), atol=1e-3, rtol=1e-3
    )


def test_stepped_decay():
    assert Schedule(1, 1, 1.0, "steps").rates(4).tolist() == pytest.approx([1, 1, 0.1, 0.01])


def test_an_epoch_shows_every_image_in_full_batches(monkeypatch):
    stage = small_stage()
    resident = list(feed.Feed(stage, REFERENCE.place, 1).batches(0))
    epoch = torch.cat([pixels for pixels, *_ in resident[:3]])
    assert len(epoch) == 24 and len(epoch[:17].unique(dim=0)) == 17
    monkeypatch.setattr(feed, "_RESIDENT_BYTES_ON_HOST", 0)
    torch.testing.assert_close(list(feed.Feed(stage, REFERENCE.place, 1).batches(4)), resident[4:])


def test_augmentation_crops_flips_and_brightens():
    pixels = torch.randint(0, 200, (1, 32, 32, 3), dtype=torch.uint8)
    image = as_images(pixels)
    left_top_mirrored_bright = torch.tensor([[0.0, 0, 0, 0, 0, 1]])
    expected = torch.nn.functional.pad(image, (4, 0, 4, 0))[..., :32, :32].flip(3) * (1 + 63 / 255)
    torch.testing.assert_close(Augmentation()(pixels, left_top_mirrored_bright), expected)
    whole = torch.tensor([[0.3, 0.9, 1, 0.5, 0.9, 0.5]])
    torch.testing.assert_close(Augmentation("resize")(pixels, whole), image)
    plain = Augmentation("none", flip=False, brightness=0)
    torch.testing.assert_close(plain(pixels, torch.rand(1, NOISE_PER_IMAGE)), image)


def test_a_window_is_cut_at_the_images_own_scale_from_any_place():
    pixels = torch.randint(0, 200, (2, 32, 32, 3), dtype=torch.uint8)
    corners = torch.tensor([[0.0, 0, 0, 0, 0.9, 0.5], [0.999, 0.999, 0, 0, 0, 0.5]])
    first, last = Augmentation("window", side=24)(pixels, corners)
    torch.testing.assert_close(first, as_images(pixels)[0, :, :24, :24])
    torch.testing.assert_close(last, as_images(pixels)[1, :, 8:, 8:].flip(2))


def test_trivial_augment_makes_one_change_to_most_images():
    drawn = auto_augment.draw_trivial(5000, torch.manual_seed(0))
    changed = drawn != torch.tensor(auto_augment.Operation())
    assert changed.sum(1).max() == 1 and 0.8 < changed.any(1).float().mean() < 0.9
    assert changed.any(0).all()


def test_an_affine_crop_rotates_by_up_to_15_degrees():
    pixels = torch.randint(0, 200, (1, 32, 32, 3), dtype=torch.uint8)
    whole_and_turned = torch.tensor([[0.3, 0.9, 1, 0.5, 0.9, 0.5, 1, 0.5]])
    expected = vision.rotate(as_images(pixels), 15, vision.InterpolationMode.BILINEAR)
    turned = Augmentation("affine")(pixels, whole_and_turned)
    torch.testing.assert_close(turned[..., 6:-6, 6:-6], expected[..., 6:-6, 6:-6])


OPERATIONS = {
    "Rotate": lambda image, size: vision.rotate(image, 30 * size, fill=128),
    "TranslateX": lambda image, size: vision.affine(
        image, 0, [int(32 * 150 / 331 * size), 0], 1, [0], fill=128
    ),
    "TranslateY": lambda image, size: vision.affine(
        image, 0, [0, int(32 * 150 / 331 * size)], 1, [0], fill=128
    ),
    "ShearY": lambda image, size: vision.affine(
        image, 0, [0, 0], 1, [0, math.degrees(math.atan(0.3 * size))], fill=128, center=[0, 0]
    ),
    "Brightness": lambda image, size: vision.adjust_brightness(image, 1 + 0.9 * size),
    "Color": lambda image, size: vision.adjust_saturation(image, 1 + 0.9 * size),
    "Contrast": lambda image, size: vision.adjust_contrast(image, 1 + 0.9 * size),
    "Sharpness": lambda image, size: vision.adjust_sharpness(image, 1 + 0.9 * size),
    "Posterize": lambda image, size: vision.posterize(image, 8 - round(4 * abs(size))),
    "Solarize": lambda image, size: vision.solarize(image, 255 * (1 - abs(size))),
    "Invert": lambda image, _: vision.invert(image),
    "AutoContrast": lambda image, _: vision.autocontrast(image),
    "Equalize": lambda image, _: vision.equalize(image),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_batched_auto_augment_is_torchvisions(name):
    image = torch.randint(20, 160, (3, 32, 32), generator=torch.manual_seed(0)).to(torch.uint8)
    for level, sign in ((7, 1), (3, -1)):
        drawn = torch.tensor(
            [[*auto_augment.operation(name, level, sign), *auto_augment.Operation()]]
        )
        found = 255 * auto_augment.apply(image[None] / 255, drawn)[0]
        assert (
            (found - OPERATIONS[name](image, sign * level / 9)).abs() > 1.01
        ).float().mean() < 0.01


def test_cutout_blacks_out_a_square_that_the_border_clips():
    white, noise = torch.full((2, 32, 32, 3), 255), torch.tensor([[0.5] * 8, [0.0] * 8])
    images = Augmentation("none", brightness=0, cutout=0.5)(white, noise)
    assert (images[:, 0] == 0).sum((1, 2)).tolist() == [16 * 16, 8 * 8]


def two_tasks(**later):
    """SRIL's weights and signals. `later` says how the second task runs."""
    learner = quick_learner("sril", "convnet3", epochs=1, lambda_th=0, holdout=0, compile=False)
    learner.learn(*labelled({"a": 8, "b": 8}))
    learner._execution = Execution.choose(**{"device": "cpu", "precision": "float32", **later})
    learner.learn(*labelled({"c": 8}))
    weights = {name: tensor for name, tensor in tensors(learner).items() if ".network." in name}
    return weights, learner.info()["history"][1]["stages"][0]["means"]


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])]
)
def test_the_step_compiled_by_inductor_matches_eager(device, monkeypatch):
    if Execution.choose(device).compile is False:
        pytest.skip("needs a compiler")
    monkeypatch.setattr(fast, "_programs_by_structure", {})
    weights, signals = two_tasks(compile=True, device=device)
    expected_weights, expected_signals = two_tasks(compile=False)
    torch.testing.assert_close(weights, expected_weights, atol=0.02, rtol=0.02)
    assert signals == pytest.approx(expected_signals, abs=0.02)
    assert [program is not None for program in fast._programs_by_structure.values()] == [True]


# SRIL's two programs are for the first task and for later ones. sril-plus's networks share a
# module. ALICE's are with batch statistics and with stored ones.
@pytest.mark.parametrize(
    ("method", "settings"),
    # At a higher rate, rounding changes which exemplars SRIL herds.
    [("sril", {"lr": 0.003}), ("sril-plus", {}), ("alice", {})],
)
def test_two_traced_steps_serve_every_task_and_match_eager(method, settings, monkeypatch):
    monkeypatch.setattr(fast, "_programs_by_structure", {})
    monkeypatch.setattr(execution, "_has_compiler", lambda _: True)
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    states = []
    for compile in (True, False):
        learner = quick_learner(
            method, "convnet3", epochs=1, holdout=0, compile=compile, **settings
        )
        for names in ("ab", "c", "de"):
            task = {"task": names} if learner._model.method.needs_identity else {}
            learner.learn(*labelled(dict.fromkeys(names, 8)), **task)
        states.append({k: v for k, v in tensors(learner).items() if ".network." in k})
    torch.testing.assert_close(*states, atol=0.01, rtol=0.01)
    assert [program is not None for program in fast._programs_by_structure.values()] == [True] * 2


def test_a_step_that_does_not_compile_runs_eagerly(monkeypatch, capsys):
    monkeypatch.setattr(fast, "_programs_by_structure", {})
    monkeypatch.setattr(fast, "_compile", lambda *_: 1 / 0)
    stage, eager = small_stage(), small_stage()
    Trainer(REFERENCE.model_copy(update={"compile": True})).train(stage, task=0, seed=1)
    Trainer(REFERENCE).train(eager, task=0, seed=1)
    assert same_tensors(stage.objective.state_dict(), eager.objective.state_dict())
    assert "runs eagerly" in capsys.readouterr().err


def test_bfloat16_follows_float32():
    low, full = (two_tasks(precision=each, compile=False)[1] for each in ("bfloat16", "float32"))
    assert low["loss"] == pytest.approx(full["loss"], rel=0.1) and low != full


def test_short_jobs_and_machines_without_a_compiler_run_eagerly(monkeypatch):
    assert not Execution.choose("cpu").compiles(steps=100)
    monkeypatch.setattr(execution.shutil, "which", lambda _: None)
    assert not Execution.choose("cpu").compiles(steps=10**6)
    with pytest.raises(sril.SrilError, match="no compiler"):
        Execution.choose("cpu", compile=True)


def test_a_first_task_is_reused_only_when_everything_matches(tmp_path):
    trainer, stage, again = Trainer(REFERENCE, first_tasks=tmp_path), small_stage(), small_stage()
    assert not trainer.train(stage, task=0, seed=1)["reused"]
    assert trainer.train(again, task=0, seed=1)["reused"]
    assert same_tensors(stage.objective.state_dict(), again.objective.state_dict())
    assert not trainer.train(small_stage(), task=0, seed=2)["reused"]
    for change in (
        {"images": stage.images[1:]},
        {"schedule": Schedule(2, 8, 0.2)},
        {"optimiser": Optimiser()},
        {"augmentation": Augmentation(flip=False)},
    ):
        assert not trainer.train(replace(small_stage(), **change), task=0, seed=1)["reused"]


def test_a_diverging_update_is_stopped_and_undone(monkeypatch):
    learner = quick_learner("replay")
    learner.learn(*labelled({"a": 8, "b": 8}))
    before = tensors(learner)
    monkeypatch.setattr(Schedule, "rates", lambda _, steps: torch.full((steps,), 1e30))
    with pytest.raises(sril.SrilError, match="stopped being finite"):
        learner.learn(*labelled({"c": 8}))
    assert learner.classes == ["a", "b"] and same_tensors(before, tensors(learner))


def test_smaller_pretrained_weights_get_a_smaller_rate():
    layer = torch.nn.Linear(4, 4)
    scales = []
    for size in (1.0, 0.25, 0.0625):
        layer.weight.data.fill_(size)
        scales.append(suitable_lr_scale(layer))
    assert scales == [1, 1, 1 / 16]


@pytest.mark.parametrize("shape", [(3, 16, 144), (2, 40, 27)])
def test_muon_keeps_singular_vectors_and_evens_out_their_values(shape):
    matrices = torch.randn(shape, generator=torch.manual_seed(0)) * torch.arange(1, shape[2] + 1)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    in_their_basis = left.mT @ muon.orthogonalised(matrices) @ right.mT
    values = in_their_basis.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(in_their_basis, values.diag_embed(), atol=1e-4, rtol=0)
    assert values.min() > 0.65 and values.max() < 1.25


def test_muon_moves_each_convolution_by_its_share_and_leaves_the_rest_to_sgd():
    stages = [replace(small_stage(), schedule=Schedule(1, 17, 0.1)) for _ in range(2)]
    before = stages[0].objective.network.backbone.stem[0].weight.detach().clone()
    for stage, share in zip(stages, (0.3, 0), strict=True):
        Trainer(REFERENCE).train(stage.with_muon(share), task=0, seed=0)
    turned, plain = (stage.objective.network for stage in stages)
    after = turned.backbone.stem[0].weight.detach()
    torch.testing.assert_close(after.norm(), before.norm())
    assert float((after - before).norm() / before.norm()) == pytest.approx(0.03, rel=0.05)
    assert torch.equal(turned.head.weight, plain.head.weight)
