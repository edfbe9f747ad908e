"""Time a training step of ResNet-32 at batch 128, data loading included.

The product runs beside a plain eager PyTorch and DataLoader version of the same step. They take
turns, so that a busy machine slows both alike.

    python benchmarks/training_step.py [--device D] [--steps N] [--rounds N]
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from sril.data.images import ImageSet
from sril.experiments.machine import hardware, versions
from sril.learner.model import Model, resolve_settings
from sril.methods.base import Task
from sril.methods.sril import SelectiveRegularisation
from sril.training.execution import Execution
from sril.training.loop import Trainer
from sril.training.stage import Batch, Objective, Stage

BATCH = 128
Epoch = Callable[[], object]


def make_stage(later_task: bool, steps: int) -> Stage:
    """One epoch on random pixels: 50 classes, or 10 more beside a memory of those."""
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (steps * BATCH, 32, 32, 3), np.uint8)
    labels = random.integers(0, 50, len(pixels))
    settings = resolve_settings("sril", {"backbone": "resnet32", "epochs": 1}, benchmark=True)
    method = Model.new("sril", settings, seed=1).method
    method.network.head.grow(50)
    objective = Objective(method.network)
    if later_task:
        labels = np.where(random.random(len(pixels)) < 5 / 6, 50 + labels % 10, labels)
        teacher = deepcopy(method.network)
        method.network.head.grow(60)
        task = Task(ImageSet.of(pixels, labels)[labels >= 50], 50, 60, 1, 1, trainer=None)
        objective = SelectiveRegularisation(method.network, teacher, settings, task)
    return method.stage("main", objective, ImageSet.of(pixels, labels), settings.schedule(False))


def product(stage: Stage, execution: Execution) -> Epoch:
    return lambda: Trainer(execution).train(stage, task=1, seed=1)


class Augmented(Dataset):
    def __init__(self, images: ImageSet) -> None:
        self.pixels, self.labels = images.read(), images.labels
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(brightness=63 / 255),
                transforms.ToTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[row])), int(self.labels[row])


def plain(stage: Stage, device: torch.device) -> Epoch:
    objective = stage.objective.to(device)
    weights = [weight for weight in objective.parameters() if weight.requires_grad]
    sgd = torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=5e-4)
    workers = min(torch.get_num_threads(), 8)
    loader = DataLoader(
        Augmented(stage.images), BATCH, shuffle=True, num_workers=workers, persistent_workers=True
    )

    def epoch() -> float:
        for images, labels in loader:
            signals = objective(Batch(images.to(device), labels.to(device)))
            sgd.zero_grad()
            signals["loss"].backward()
            torch.nn.utils.clip_grad_value_(weights, 5)
            with torch.no_grad():
                objective.before_update(signals)
            sgd.step()
        return signals["loss"].item()

    return epoch


def race(contenders: dict[str, Epoch], steps: int, rounds: int) -> None:
    """Print each one's median time a step, and its median ratio to the first."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, epoch in contenders.items():
            started = time.perf_counter()
            epoch()
            times[name].append(time.perf_counter() - started)
    reference = next(iter(times.values()))[1:]
    for name, (warm_up, *timed) in times.items():
        ratio = median(theirs / ours for theirs, ours in zip(timed, reference, strict=True))
        step = 1000 * median(timed) / steps
        print(f"  {name:8} {step:7.1f} ms a step  {ratio:5.2f}x  (warm-up {warm_up:.0f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, help="a round's steps: 30, or 1,000 on a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    execution = Execution.choose(options.device)
    execution = execution.model_copy(update={"compile": execution.compiles(72_000)})
    steps = options.steps or (1000 if execution.place.type == "cuda" else 30)
    print(execution, hardware(execution), versions(), sep="\n")
    for title, later_task in (("First task", False), ("Later tasks", True)):
        print(title)
        contenders = {
            "sril": product(make_stage(later_task, steps), execution),
            "plain": plain(make_stage(later_task, steps), execution.place),
        }
        race(contenders, steps, options.rounds)


if __name__ == "__main__":
    main()
