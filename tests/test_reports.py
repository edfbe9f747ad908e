"""Tables and figures from many runs."""

import csv
import json
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch
from pytest import approx

import sril
from sril import reports
from sril.experiments.analysis import linear_cka
from sril.reports.figures import ANALYSES, intransigence
from sril.reports.runs import Variant


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("real")
    sril.run("digits", out=out, epochs=1, finetune_epochs=1, tasks=3, tensorboard=True)
    return out


@pytest.fixture
def made_up(real_run):
    """Writes a copy of the real run with some of its results changed."""

    def write(name, average=50, settings=(), **changes):
        folder = shutil.copytree(
            real_run, Path("runs", name), ignore=shutil.ignore_patterns("model")
        )
        results = json.loads((folder / "results.json").read_text()) | changes
        results["settings"].update(settings)
        results["average_accuracy"] = {"cnn": average}
        (folder / "results.json").write_text(json.dumps(results))
        return results

    return write


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(reports, "ANALYSES", [])


def test_only_like_runs_are_averaged(made_up, no_figures):
    first = made_up("a", 60)
    made_up("a copy", 60)
    made_up("b", 64, order=1)
    made_up("c", 10, settings={"memory": 5})
    made_up("d", 20, protocol=first["protocol"] | {"increment": 1})
    made_up("e", 30, order=2, class_names=list("12345678"))
    made_up("f", 40, images="other photos")
    table = sril.report("runs", "runs/a")
    figures = [
        (row["runs"], row["average_accuracy"], row["average_accuracy_deviation"]) for row in table
    ]
    assert figures == [(2, 62, approx(8**0.5)), *((1, mean, None) for mean in (10, 20, 30, 40))]
    assert len({(row["protocol"], row["method"]) for row in table}) == 5
    assert table[1]["method"] == "sril (memory=5)" and table[2]["protocol"] == "digits, increment=1"


def test_a_run_from_before_a_setting_existed_is_averaged_with_those_that_leave_it_off(
    made_up, no_figures
):
    older = made_up("a", 60)
    del older["settings"]["first_muon"]
    Path("runs/a/results.json").write_text(json.dumps(older))
    made_up("b", 64, order=1)
    made_up("c", 70, settings={"first_muon": 0.3})
    table = [(row["method"], row["average_accuracy"]) for row in sril.report("runs")]
    assert table == [("sril (first_muon=0.0)", 62), ("sril (first_muon=0.3)", 70)]


def test_sections_of_other_classes_or_images_have_distinct_names(made_up, no_figures):
    made_up("a", class_names=list("abc"))
    made_up("b", class_names=list("abd"))
    made_up("c", class_names=list("dba"), images="other photos")
    assert [row["protocol"] for row in sril.report("runs")] == [
        "digits, class set 1 (a, b, c)",
        "digits, class set 2 (a, b, d), images 1",
        "digits, class set 2 (a, b, d), images 2",
    ]


def test_the_latex_table_has_no_empty_column(made_up, no_figures):
    made_up("a")
    sril.report("runs")
    rows = [row for row in Path("report/table.tex").read_text().splitlines() if " & " in row]
    assert [row.count(" & ") for row in rows] == [5, 5]
    assert rows[0].endswith(r"Method & Classifier & Runs & Average & Last & Forgetting \\")


def test_a_table_for_a_paper(made_up, no_figures, command):
    protocol = made_up("a", 60, forgetting={"cnn": 9})["protocol"]
    made_up("b", 64, order=1, forgetting={"cnn": 9})
    made_up("c", 50, method="replay", forgetting={"cnn": -1})
    made_up("d", 40, method="replay", protocol=protocol | {"shots": 5})
    labels = "--label", "sril=Ours (k=1)", "--label", "digits, shots=5=5-shot"
    assert command("report", "runs", *labels)[0] == 0
    assert [row for row in Path("report/paper.tex").read_text().splitlines() if "&" in row] == [
        r"Method & digits, shots=null & 5-shot \\",
        r"Ours (k=1) & \textbf{62.00}{\tiny$\pm$2.83} & -- \\",
        r"replay & 50.00 & \textbf{40.00} \\",
    ]
    sril.report("runs", metric="forgetting")
    assert r"replay & \textbf{$-$1.00}" in Path("report/paper.tex").read_text()
    for wrong, message in ({"srill": "x"}, "did you mean"), ({"sril": "replay"}, "two methods"):
        with pytest.raises(sril.SrilError, match=message):
            sril.report("runs", labels=wrong)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_widest_latex_table_fits_an_article(made_up, no_figures):
    published = {
        "source": "A paper",
        "method": "podnet+mnemonics",
        "average_accuracy": {"cnn": 66.21},
        "deviation": {"cnn": 10.89},
        "comparable": False,
        "departures": ["finetune_epochs", "freeze_batch_norm", "lr_drop_factor", "epochs"],
    }
    for order, distillation in product((0, 1), ("none", "gradient")):
        made_up(
            f"{order}{distillation}",
            50 + 40 * order,
            {"distillation": distillation, "weights": f"/data/models/{distillation}.pt"},
            order=order,
            method=published["method"],
            recipe="imagenet1000-b500-10tasks, and a name long enough to need a second line " * 2,
            published=published,
            forgetting={"cnn": 10 + 40 * order},
            last_accuracy={"cnn": 10 + 40 * order},
        )
    for shots in range(1, 6):
        protocol = json.loads(Path("runs/0none/results.json").read_text())["protocol"]
        made_up(f"shots{shots}", protocol=protocol | {"shots": shots})
    sril.report("runs", labels={"sril": "[SRIL] & 100% of WA_DER #1"})
    assert Path("report/paper.tex").read_text().count("toprule") == 2
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}"
        r"\begin{document}\input{report/table}\newpage\input{report/paper}\end{document}"
    )
    log = subprocess.check_output(["pdflatex", "-interaction=nonstopmode", "paper"], text=True)
    assert "Overfull" not in log


def test_a_shortened_run_is_marked_in_every_format(made_up, no_figures, command):
    published = {
        "source": "A paper",
        "method": "sril",
        "average_accuracy": {"cnn": 66.21},
        "deviation": {"cnn": 0.89},
    }
    made_up("a", published=published | {"comparable": False, "departures": ["epochs"]})
    made_up("b", method="wa", published=published | {"comparable": False})
    code, table, _ = command("report", "runs")
    assert code == 0 and table.count("66.21 ± 0.89") == 1
    for text in (
        table,
        *(Path("report", f).read_text() for f in ("table.csv", "table.tex", "report.html")),
    ):
        assert "not comparable: epochs" in text


def test_runs_from_different_versions_of_sril_are_pointed_out(made_up, no_figures, command):
    made_up("a")
    made_up("b", order=1)
    assert "different versions" not in command("report", "runs")[2]
    log = Path("runs/b/run.json")
    log.write_text(json.dumps(json.loads(log.read_text()) | {"sril_code": "earlier"}))
    assert "runs of sril were made by different versions" in command("report", "runs")[2]


def test_every_analysis_is_drawn_and_names_stay_text(made_up):
    name = "=1+1 <b>50%_$x$"
    for weight in (1, 2, 4):
        made_up(str(weight), settings={"lambda_gfd": weight}, recipe=name)
    made_up("replay", method="replay", recipe=name)
    sril.report("runs")
    page = Path("report/report.html").read_text()
    offline = [each for each in ANALYSES if each.name != "anytime"]
    assert page.count("<svg") == len(offline) == len([*Path("report").glob("*.pdf")])
    assert "<b>" not in page and "src=" not in page and "<link" not in page
    assert r"=1+1 \textless{}b\textgreater{}50\%\_\$x\$" in Path("report/table.tex").read_text()
    rows = csv.DictReader(Path("report/table.csv").read_text("utf-8-sig").splitlines())
    assert next(rows)["protocol"] == f"'{name}"


def test_a_report_keeps_out_of_other_folders_and_leaves_out_unfinished_runs(
    made_up, no_figures, command
):
    made_up("a")
    made_up("b", order=1)
    Path("runs/b/results.json").unlink()
    Path("runs/run.json").write_text('["another program\'s"]')
    assert "holds no report" in command("report", "runs", "--out", "runs")[2]
    assert "no finished run" in command("report", "runs/b")[2]
    assert "left out 1 unfinished run" in command("report", "runs")[2]


def test_intransigence():
    def variant(matrix):
        return Variant(
            "", [{"order": 0, "average_accuracy": {"cnn": 0}, "accuracy_matrix": {"cnn": matrix}}]
        )

    free, held = [[90], [10, 80], [5, 10, 70]], [[80], [70, 60], [60, 50, 60]]
    assert intransigence(variant(held), variant(free)) == 15


def test_cka_ignores_rotation_scale_and_shift():
    torch.manual_seed(0)
    features, rotation = torch.randn(400, 6), torch.linalg.qr(torch.randn(6, 6)).Q
    assert linear_cka(features, 3 * features @ rotation + 7) == approx(1)
    assert linear_cka(features, torch.randn(400, 6)) < 0.05


def test_curves_reach_the_results_and_tensorboard(real_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    results = json.loads((real_run / "results.json").read_text())
    stage = results["timings"]["tasks"][1]["stages"][0]
    assert sum(stage["curves"]["loss"]) / stage["steps"] == approx(stage["means"]["loss"], rel=1e-3)
    board = EventAccumulator(str(real_run / "tensorboard")).Reload()
    for tag, values in (
        ("Task 2, main/loss", stage["curves"]["loss"]),
        ("Accuracy/nme", results["accuracy_curve"]["nme"]),
    ):
        assert [event.value for event in board.Scalars(tag)] == approx(values)
