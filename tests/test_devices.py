"""Devices other than the CPU: by mocks everywhere, and on a real card where there is one."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch
from support import TRAINED, labelled, quick_learner, same_tensors, tensors
from test_stages import EAGER, IMAGES, image_stage, small_network

import sril
from sril.extend import Objective
from sril.methods.registry import PLUGINS
from sril.networks.backbone import as_images
from sril.training import fast, loop
from sril.training.execution import Execution
from sril.training.feed import Feed
from sril.training.randomness import seeded
from sril.training.step import Step

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_a_card_that_torch_cannot_use_gives_way_to_the_cpu(monkeypatch, capsys):
    def ones(*size, device):
        if device.type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nand much more")
        return torch.full(size, 1.0)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    assert Execution.choose().device == "cpu"
    assert "no kernel image" in capsys.readouterr().err
    with pytest.raises(sril.SrilError, match=r"no kernel image.*try --device cpu"):
        Execution.choose("cuda")


def test_a_failed_capture_on_the_current_stream_leaves_the_step_as_it_was(monkeypatch, capsys):
    cuda = MagicMock(stream=lambda _: nullcontext())
    cuda.graph.side_effect = RuntimeError("operation not permitted when stream is capturing")
    stage = image_stage(Objective(small_network()))
    step, batch = Step(stage, EAGER), next(Feed(stage, EAGER.place, 0).batches(0))
    before = {name: tensor.clone() for name, tensor in step.tensors().items()}
    monkeypatch.setattr(torch, "cuda", cuda)
    assert fast.captured(step, step, batch) is step
    assert same_tensors(before, step.tensors())
    assert "without a CUDA graph" in capsys.readouterr().err
    assert cuda.graph.call_args.kwargs["stream"] is cuda.Stream.return_value


@pytest.mark.parametrize("deterministic", [True, False])
def test_training_keeps_the_users_cudnn_flags(deterministic, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(cudnn, "deterministic", deterministic)
    monkeypatch.setattr(cudnn, "allow_tf32", False)
    with loop._placed(MagicMock(), EAGER.model_copy(update={"device": "cuda"})):
        assert (cudnn.deterministic, cudnn.allow_tf32) == (deterministic, False)
        assert cudnn.benchmark != deterministic
    assert not cudnn.benchmark


def test_the_devices_generator_is_seeded_and_restored(monkeypatch):
    other, own = torch.Generator(), torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", (other, own))
    before = own.get_state()
    with seeded("a position", device=torch.device("cuda:1")):
        assert own.initial_seed() == torch.initial_seed() != other.initial_seed()
    assert torch.equal(own.get_state(), before)


def test_a_step_is_channels_last_except_on_mps():
    stage = image_stage(Objective(small_network()))
    inputs = next(Feed(stage, EAGER.place, 0).batches(0))[:4]
    assert not as_images(torch.from_numpy(IMAGES.read())).is_contiguous()
    for device in ("cpu", "mps"):
        step = Step(stage, EAGER.model_copy(update={"device": device}))
        assert step._batch(*inputs).images.is_contiguous() == (device == "mps")


def trained_on(device, method, **settings):
    learner = quick_learner(method, device=device, precision="float32", holdout=0, **settings)
    for names in ("ab", "cd"):
        task = {"task": names} if learner._model.method.needs_identity else {}
        learner.learn(*labelled(dict.fromkeys(names, 8)), **task)
    return tensors(learner)


@pytest.mark.gpu
@needs_card
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {}) for method in TRAINED),
        *((f"lucir+{plugin}", {}) for plugin in PLUGINS),
        ("sril", {"optimizer": "adamw", "lr": 1e-3}),
    ],
)
def test_the_captured_step_matches_the_eager_one(method, settings, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    last_card = f"cuda:{torch.cuda.device_count() - 1}"
    eager = trained_on("cuda:0", method, compile=False, **settings)
    graphs, captured = [], fast.captured
    monkeypatch.setattr(fast, "captured", lambda *given: graphs.append(1) or captured(*given))
    # Atomic additions make a card's rounding differ from run to run.
    torch.testing.assert_close(
        trained_on(last_card, method, compile=None, **settings), eager, atol=0.02, rtol=0.02
    )
    assert graphs and "without a CUDA graph" not in capsys.readouterr().err
