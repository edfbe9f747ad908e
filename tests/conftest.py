import os
import sys

import pytest
import torch
from support import write_photos

from sril.cli import main

# Tests run in several processes, whose threads would otherwise fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["SRIL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _undrawn_charts(request, monkeypatch):
    """Drawing the charts of a run's page takes longer than a short run does."""
    if "drawn_charts" not in request.fixturenames:
        monkeypatch.setattr("sril.experiments.report.as_svg", lambda *_: "")


@pytest.fixture
def drawn_charts():
    """Ask for this to have a run's page drawn in full."""


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    """The weights file of a random ViT of six blocks."""
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("vit") / "test_vit.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), file)
    return str(file)


@pytest.fixture
def pets(tmp_path):
    return write_photos(tmp_path / "pets", {"cat": 12, "dog": 12})


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `sril ...` in this process, and returns (exit code, stdout, stderr)."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sril", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
