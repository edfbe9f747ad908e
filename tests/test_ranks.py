"""One run over two real processes, against the same run in one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import same_tensors, tensors

import sril

SETTINGS = {
    "epochs": 1,
    "finetune_epochs": 1,
    "tasks": 2,
    "freeze_batch_norm": True,
    "lambda_th": 0.2515,
    "lr": 0.02,
    # The student starts equal to its teacher, where the unsquared distance magnifies rounding.
    "distance": "literal",
    "lambda_gfd": 0.02,
    "device": "cpu",
    "precision": "float32",
}
# Each rank is interrupted once in the second task, resumes, and then writes what it ended with.
SCRIPT = f"""
import json, os, sril
from safetensors.torch import save_file
from sril.experiments import runner
from sril.training import loop

rank, write, steps = os.environ["RANK"], runner.write_states, []

def also_keep(folder, states, **options):
    save_file({{n: t.contiguous() for n, t in states[0].tensors.items()}}, f"{{rank}}.safetensors")
    write(folder, states, **options)

def interrupt(self, stage, done):
    steps.append(done)
    if sum(steps) == 22 and done == 1:
        raise KeyboardInterrupt

runner.write_states, loop.Trainer.report = also_keep, interrupt
loop.Trainer.is_late = lambda *_: True
try:
    sril.run("digits", out="two", **{SETTINGS})
except KeyboardInterrupt:
    json.dump(sril.run("digits", out="two", **{SETTINGS}), open(f"{{rank}}.json", "w"))
"""


def test_two_processes_agree_with_each_other_and_with_one():
    Path("script.py").write_text(SCRIPT)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    finished = subprocess.run([*launch, "script.py"], capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    leader, follower = (json.loads(Path(f"{rank}.json").read_text()) for rank in (0, 1))
    assert same_tensors(load_file("0.safetensors"), load_file("1.safetensors"))
    assert leader["accuracy_matrix"] == follower["accuracy_matrix"]
    assert leader["hardware"]["processes"] == 2

    alone = sril.run("digits", out="one", **SETTINGS)
    torch.testing.assert_close(
        *(tensors(sril.load(f"{run}/model")) for run in ("two", "one")), atol=3e-3, rtol=0
    )
    signals = [
        run["timings"]["tasks"][1]["stages"][0]["means"] for run in (leader, follower, alone)
    ]
    assert signals[0] == signals[1] == pytest.approx(signals[2], abs=0.02)
    assert signals[0]["loss"] == pytest.approx(signals[2]["loss"], rel=3e-4)
    assert 0 < signals[0]["interpolated"] < 1 and 0 < signals[0]["mask_on"] < 1
