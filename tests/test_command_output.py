"""What the command writes to files and pipes."""

import io
import sys

import pytest
from support import python, quick_learner, write_photos

from sril.cli import main


@pytest.mark.parametrize(
    ("is_terminal", "asked_for", "name"),
    [(False, "", "猫".encode()), (True, "", rb"\u732b"), (False, "cp1252", rb"\u732b")],
)
def test_redirected_output_is_utf_8_on_a_windows_code_page(
    is_terminal, asked_for, name, monkeypatch, tmp_path
):
    learner = quick_learner()
    learner.learn(write_photos(tmp_path / "photos", {"猫": 1}))
    learner.save("shop")
    file = io.BytesIO()
    file.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(file, "cp1252", write_through=True))
    monkeypatch.setenv("PYTHONIOENCODING", asked_for)
    monkeypatch.setattr(sys, "argv", ["sril", "predict", "shop", "photos", "--csv"])
    with pytest.raises(SystemExit):
        main()
    assert b"," + name + b"," in file.getvalue()


def test_a_command_that_imported_timm_ends_without_noise():
    ended = python("import timm; from sril.cli import main; main()", "--version")
    assert ended.stdout and not ended.stderr
