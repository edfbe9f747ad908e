"""The checks. Most stand for a fault that users of continual-learning libraries have reported."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sril.conformance.subject import Subject, labelled, pictures, reopened, same_tensors, tensors
from sril.data.images import ImageSet
from sril.learner.learner import Learner
from sril.networks.heads import ABSENT, Head
from sril.training.loop import Trainer
from sril.training.stage import Stage

# The made-up classes differ in colour, which AutoAugment changes.
_LONG_ENOUGH: dict[str, Any] = {
    "epochs": 12,
    "least_steps": 60,
    "auto_augment": False,
    "cutout": 0.0,
}
_LARGEST_BATCH = 512
_MANY_CLASSES = 200
CHECKS: list[Callable[[Subject], None]] = []


def _check(function: Callable[[Subject], None]) -> Callable[[Subject], None]:
    CHECKS.append(function)
    return function


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _require_finite(learner: Learner) -> None:
    for name, tensor in tensors(learner).items():
        _require(tensor.isfinite().all(), f"{name} is not finite")


def _learn_directly(
    learner: Learner, images: ImageSet, names: list[str], trainer: Trainer | None = None
) -> None:
    """As a run does: with repeats, and without copying the images."""
    descriptor = "shelves" if learner._model.method.needs_identity else None
    learner._model.learn(images, names, trainer or Trainer(learner._execution), descriptor)


def _require_recognised(learner: Learner, look: str, name: str) -> None:
    accuracy = learner.evaluate(pictures(look, 10, draw=1), [name] * 10).accuracy
    _require(accuracy >= 70, f"it gets only {accuracy:.0f}% of an easy class, {look!r}")


@_check
def learns_in_turns_from_a_moved_folder(subject: Subject) -> None:
    learner = subject.learner(**_LONG_ENOUGH)
    learner.learn(*labelled({"cat": 16, "dog": 16}))
    learner.save(subject.scratch / "model")
    learner = reopened((subject.scratch / "model").rename(subject.scratch / "moved"))
    learner.learn(*labelled({"ant": 16}))
    _require(learner.classes == ["cat", "dog", "ant"], f"its classes are {learner.classes}")
    remembers = getattr(learner._model.method.settings, "memory", None) != 0
    for name in learner.classes if remembers else ["ant"]:
        _require_recognised(learner, name, name)


@_check
def improves_a_known_class(subject: Subject) -> None:
    learner = subject.learner(**_LONG_ENOUGH)
    learner.learn(*labelled({"cat": 8, "dog": 8}))
    learner.learn(labelled({"dog-like cat": 16, "ant": 8})[0], ["cat"] * 16 + ["ant"] * 8)
    _require(learner.classes == ["cat", "dog", "ant"], f"its classes are {learner.classes}")
    _require_recognised(learner, "dog-like cat", "cat")


@_check
def takes_tasks_of_a_single_class(subject: Subject) -> None:
    for tasks in (["ab", "c", "d"], ["a", "b"]):
        learner = subject.learner()
        for names in tasks:
            learner.learn(*labelled(dict.fromkeys(names, 4)))
        scores = [score for _, score in learner.predict(pictures("a", 1), top=5)[0].top]
        _require(len(scores) == len(learner.classes), "its top 5 is not its classes")
        _require(abs(sum(scores) - 1) < 1e-5, "its scores do not add up to 1")
        _require_finite(learner)


@_check
def takes_tiny_and_identical_classes(subject: Subject) -> None:
    learner, counts = subject.learner(), {"a": 2, "b": 1}
    learner.learn(*labelled(counts))
    _require(learner.evaluate(*labelled(counts, 1)).photos == 3, "evaluation missed an image")
    _learn_directly(learner, ImageSet.of(pictures("c", 1).repeat(17, 0), np.zeros(17)), ["c"])
    _require_finite(learner)


def _size(learner: Learner) -> int:
    """The bytes of all that its method keeps."""
    return sum(t.nbytes for name, t in tensors(learner).items() if name.startswith("method."))


def _copies_held(learner: Learner, images: np.ndarray) -> int:
    """How many of `images` lie in its tensors, in either order of axes and at either scale."""
    held = [t.float() for t in tensors(learner).values() if t.numel() >= images[0].size]
    levels = [(t * scale).round().byte().numpy().tobytes() for t in held for scale in (1, 255)]
    return sum(
        any(form.tobytes() in each for form in (image, image.transpose(2, 0, 1)) for each in levels)
        for image in images
    )


@_check
def keeps_its_memory_within_bounds(subject: Subject) -> None:
    counted, sizes = [], []
    for large in (10, 16):
        learner = subject.learner(memory=3, batch_size=32)
        images, names = labelled({"a": 1, "b": 3, "c": large})
        learner.learn(images, names)
        method = learner._model.method
        stored, allowed = method.stored_images, method.settings.most_stored_images(3)
        _require(stored <= allowed, f"it stores {stored} images, and its settings allow {allowed}")
        _require(_copies_held(learner, images) <= stored, "it holds images that it does not count")
        counted.append((stored, method.stored_embeddings))
        sizes.append(_size(learner))
    explained = counted[0] != counted[1] or sizes[0] == sizes[1]
    _require(explained, "it grows with each image taught; keep that in a Part that counts it")


@_check
def keeps_padding_out_of_its_loss(subject: Subject) -> None:
    """A head's logits have more columns than there are classes, which must change nothing."""

    def lower_padding(layer: nn.Module, inputs: Any, logits: Any) -> Any:
        return logits.masked_fill(~layer.active, 2 * ABSENT) if isinstance(layer, Head) else logits

    losses = []
    for padded_otherwise in (False, True):
        learner = subject.learner()
        with ExitStack() as changed:
            if padded_otherwise:
                changed.enter_context(nn.modules.module.register_module_forward_hook(lower_padding))
                for head in learner._model.modules():
                    if isinstance(head, Head):
                        head.reserve(_MANY_CLASSES)
            for names in ("ab", "c"):
                learner.learn(*labelled(dict.fromkeys(names, 2)))
        losses.append([stage["means"]["loss"] for stage in learner.info()["history"][1]["stages"]])
    _require(
        np.allclose(losses[0], losses[1], rtol=1e-2, atol=1e-3),
        f"its loss counts logits that are no class, which hold {ABSENT:g}; "
        "choose the columns, as `logit_mse(student, teacher, self.is_old)` does",
    )


@_check
def depends_on_the_seed_and_not_on_label_types(subject: Subject) -> None:
    images, labels, states = labelled({"a": 4, "b": 4})[0], np.repeat([10, 2], 4), []
    for seed, label_type in ((1, "uint8"), (1, "str"), (2, "int32")):
        before = torch.get_rng_state()
        learner = subject.learner(seed)
        learner.learn(images, labels.astype(label_type))
        _require(torch.equal(before, torch.get_rng_state()), "it uses the caller's generator")
        states.append(tensors(learner))
    _require(same_tensors(*states[:2]), "the same seed gave other weights")
    _require(not same_tensors(*states[1:]), "another seed gave the same weights")


class _Killed(BaseException):
    pass


class _DiesOnceInEachStage(Trainer):
    survived: set[str]

    def is_late(self, saved_at: float) -> bool:
        return True

    def report(self, stage: Stage, steps: int) -> None:
        if steps and stage.name not in self.survived:
            self.survived.add(stage.name)
            raise _Killed


@_check
def resumes_exactly(subject: Subject) -> None:
    """Against a learner that is evaluated, saved, loaded, and killed in every stage."""
    straight, path = subject.learner(epochs=2), subject.scratch / "model"
    straight.learn(*labelled({"a": 4, "b": 4}))
    straight.save(path)
    images = ImageSet.of(pictures("c", 8), np.zeros(8))
    _learn_directly(straight, images, ["c"])
    trainer = _DiesOnceInEachStage(straight._execution, subject.scratch)
    trainer.survived = set()
    while True:
        resumed = reopened(path)
        resumed.evaluate(*labelled({"a": 1}, draw=1))
        try:
            _learn_directly(resumed, images, ["c"], trainer)
            break
        except _Killed:
            continue
    advice = "whatever it carries between steps or tasks must be a parameter or a buffer"
    _require(same_tensors(tensors(straight), tensors(resumed)), f"the weights differ; {advice}")


class _Expiring:
    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels: np.ndarray | None = pixels

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        _require(self.pixels is not None, "it reads an old image that is outside its memory")
        return np.asarray(self.pixels)[rows]


@_check
def reads_in_bounded_batches_and_never_old_images(subject: Subject) -> None:
    def watch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        bounded = not isinstance(layer, nn.Conv2d) or len(inputs[0]) <= _LARGEST_BATCH
        _require(bounded, "a whole class passes through the network at once")

    learner = subject.learner(batch_size=128, image_size=8, memory=4)
    for names, each in ((["a", "b"], 6), (["large"], _LARGEST_BATCH + 8)):
        pixels = labelled(dict.fromkeys(names, each))[0][:, ::2, ::2]
        source = _Expiring(pixels)
        images = replace(ImageSet.of(pixels, np.arange(len(pixels)) // each), pixels=source)
        with nn.modules.module.register_module_forward_pre_hook(watch):
            _learn_directly(learner, images, names)
        source.pixels = None


@_check
def undoes_and_forgets(subject: Subject) -> None:
    learner = subject.learner()
    learner.learn(*labelled({"a": 4, "b": 4}))
    before = tensors(learner)
    learner.learn(*labelled({"c": 4}))
    learner.undo()
    _require(same_tensors(before, tensors(learner)), "undo does not bring its weights back")
    learner.learn(*labelled({"c": 4}))
    learner.forget("a")
    learner.save(subject.scratch / "model")
    learner = reopened(subject.scratch / "model")
    _require(learner.classes == ["b", "c"], f"its classes are {learner.classes}")
    gone = learner.info()["stored_images"] <= 8 and not _copies_held(learner, pictures("a", 4))
    _require(gone, "it keeps a forgotten class's images; hold them in a Memory, or a Part")
    learner.learn(*labelled({"d": 4}))
    _require_finite(learner)


@_check
def exports(subject: Subject) -> None:
    if not find_spec("onnxruntime"):
        subject.skipped = "it needs the onnx extra"
        return
    import onnxruntime

    learner, probes = subject.learner(), pictures("c", 3, draw=1)
    for names in ("ab", "c"):
        learner.learn(*labelled(dict.fromkeys(names, 4)))
    learner.forget("a")
    scores: Any = [[dict(each.top)[name] for name in "bc"] for each in learner.predict(probes)]
    learner.export(file := subject.scratch / "model.onnx")
    exported = onnxruntime.InferenceSession(str(file)).run(None, {"pixels": probes})[0]
    _require(np.allclose(exported, scores, atol=2e-3), "the ONNX file predicts otherwise")
