"""Time a training step of ResNet-32 at batch 128, data loading included.

The product runs beside a plain eager PyTorch and DataLoader version of the same step. They take
turns, so that a busy machine slows both alike.

    python benchmarks/training_step.py [--device D] [--steps N] [--rounds N] [--eager] [--methods]

With --methods, every method's step in a later task runs beside SRIL's instead.
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from sril.data.images import ImageSet
from sril.experiments.machine import hardware, versions
from sril.learner.model import Model
from sril.methods.registry import PLUGINS
from sril.methods.resolver import RecipeSettings, resolve_settings
from sril.training.execution import Execution
from sril.training.loop import Trainer
from sril.training.objective import Batch
from sril.training.stage import Stage

BATCH = 128
HOSTS = ["sril", "replay", "icarl", "bic", "wa", "lucir", "podnet", "afc", "der", "foster"]
HOSTS += ["sril-plus"]
Epoch = Callable[[], object]


class Collector(Trainer):
    """Keeps the stages that train a backbone on a task's images, and runs none."""

    stages: list[Stage]

    def train(self, stage: Stage, task: int, seed: int) -> dict:
        if stage.trains_backbone and stage.schedule.lr:
            self.stages.append(replace(stage, objective=deepcopy(stage.objective)))
        return {}


def stages_of(method: str, steps: int, execution: Execution) -> list[Stage]:
    """Epochs on random pixels: of 50 classes, and then of 10 more beside a memory of those."""
    random, images = np.random.default_rng(0), steps * BATCH
    memory = max(images // 300, 1)
    given = {"backbone": "resnet32", "epochs": 1, "memory": memory}
    model = Model.new(method, resolve_settings(method, given, RecipeSettings({}, {})), seed=1)
    collector = Collector(execution)
    collector.stages = []
    for classes, count in ((range(50), images), (range(50, 60), images - 50 * memory)):
        pixels = random.integers(0, 256, (count, 32, 32, 3), np.uint8)
        labelled = ImageSet.of(pixels, np.arange(count) % len(classes))
        model.learn(labelled, list(map(str, classes)), collector)
    return [
        replace(stage, schedule=replace(stage.schedule, length=steps)) for stage in collector.stages
    ]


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
        print(f"  {name:24} {step:7.1f} ms a step  {ratio:5.2f}x  (warm-up {warm_up:.0f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device")
    parser.add_argument("--steps", type=int, help="a round's steps: 30, or 1,000 on a GPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--methods", action="store_true")
    options = parser.parse_args()
    execution = Execution.choose(options.device, compile=False if options.eager else None)
    execution = execution.model_copy(update={"compile": execution.compiles(72_000)})
    steps = options.steps or (1000 if execution.place.type == "cuda" else 30)
    print(execution, hardware(execution), versions(), sep="\n")
    if options.methods:
        contenders = {
            f"{method} {stage.name}": product(stage, execution)
            for method in (*HOSTS, *(f"podnet+{plugin}" for plugin in PLUGINS))
            for stage in stages_of(method, steps, execution)[1:]
        }
        race(contenders, steps, options.rounds)
        return
    for title, stage in zip(
        ("First task", "Later tasks"), stages_of("sril", steps, execution), strict=True
    ):
        print(title)
        contenders = {
            "sril": product(stage, execution),
            "plain": plain(deepcopy(stage), execution.place),
        }
        race(contenders, steps, options.rounds)


if __name__ == "__main__":
    main()
