"""A report's scores, settings, states and CSV."""

import base64
import csv
import io
import json
import subprocess
import sys

import pytest

from tests.report.pages import report, write_run
from vlp_jax import files
from vlp_jax.cli import main


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


def table_of(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig"))))


def test_one_run(tmp_path, out):
    page = report(out, write_run(tmp_path / "run"))
    facts = {name.text: value.text for name, value in zip(page.all("dt"), page.all("dd"), strict=True)}
    assert facts == {"val acc": "20.00step 30", "steps": "30", "best at step": "20", "examples/s": "118"}
    assert page.section("scores").rows() == {"": ["val"], "after step": ["30"], "acc": ["20.00"], "chance": ["1.000"]}
    assert {name: [*page.section(name).charts()] for name in ("evaluation", "objectives", "throughput")} == {
        "evaluation": ["val/acc"],
        "objectives": ["itm/main/loss"],
        "throughput": ["examples_per_second"],
    }
    assert "No predictions are saved of run" in page.section("examples").text
    ids = {f"#{section.attributes['id']}" for section in page.all("section")}
    assert {link.attributes["href"] for link in page.all("nav")[0].all("a")} == ids


def test_seeds_share_a_column_and_the_csv_has_their_mean_and_deviation(tmp_path, out):
    for seed, score in enumerate((10, 20, 60)):
        write_run(tmp_path / "runs" / f"s{seed}", (1, 2, score), seed=seed, log_every=1 + seed)
    write_run(tmp_path / "runs" / "t", (1, 2, 5), seed=7, log_every=1, optimizer={"learning_rate": 0.5})
    page = report(out, tmp_path / "runs", "--csv", tmp_path / "t.csv")
    assert page.section("scores").rows()["acc"] == ["30.00 ± 26.46", "5.000"]
    differences = page.section("settings").all("table")[0].rows()
    assert differences == {
        "": ["s0, s1, s23 seeds", "t"],
        "seed": ["0, 1, 2", "7"],
        "optimizer.learning_rate": ["0.1", "0.5"],
        "log_every": ["1, 2, 3", "1"],
    }
    assert len(page.charts()["val/acc"].all(".series")) == 4
    rows = table_of(tmp_path / "t.csv")
    assert [(row["row"], row["config.seed"], row["config.optimizer.learning_rate"]) for row in rows] == [
        *(("run", seed, "0.1") for seed in "012"),
        *((kind, "", "0.1") for kind in ("mean", "deviation")),
        ("run", "7", "0.5"),
    ]
    assert [float(row["val/acc"]) for row in rows] == pytest.approx([10, 20, 60, 30, 700**0.5, 5])
    (link,) = page.section("scores").all("a")
    assert base64.b64decode(link.attributes["href"].partition(",")[2]) == (tmp_path / "t.csv").read_bytes()


@pytest.mark.parametrize(
    ("second", "cells"),
    [
        ({"seed": 1, "scores": (1, 2, None)}, ["NaN"]),
        ({"seed": 1, "scores": (1, 2)}, ["20.00", "2.000"]),
        ({"seed": 0, "scores": (1, 2, 3)}, ["20.00", "3.000"]),
        ({"seed": 1, "scores": (1, 2, 3), "init": "other"}, ["20.00", "3.000"]),
    ],
    ids=["diverged", "unfinished", "same seed", "another setting"],
)
def test_a_mean_is_only_of_whole_repeats_and_hides_no_failure(tmp_path, out, second, cells):
    page = report(out, write_run(tmp_path / "a"), write_run(tmp_path / "b", **second))
    assert page.section("scores").rows()["acc"] == cells


def test_the_csv_is_safe_in_a_spreadsheet(tmp_path, out):
    names = ["=cmd|' calc'!A0", "+1", "@SUM(A1)", '-é, "x"\n=1']
    runs = [write_run(tmp_path / name, (1, 2, -3.5), init=name) for name in names]
    report(out, *runs, "--csv", tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    found = [(row["name"], row["config.init"], row["val/acc"]) for row in table_of(tmp_path / "t.csv")]
    guarded = ["'=cmd|' calc'!A0", "'+1", "'@SUM(A1)", "'-é, \"x\"\n'=1"]  # A line break may begin a cell too.
    assert found == [(name, name, "-3.5") for name in guarded]


def test_states(tmp_path, out):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", (3, 2, 1), steps=99, best={"patience": 15})
    write_run(tmp_path / "c", (1,))
    (write_run(tmp_path / "d", (1,)) / "status.json").write_text('{"error": "It diverged."}')
    write_run(tmp_path / "e", (1,))
    (write_run(tmp_path / "f") / "metrics.jsonl").unlink()
    with files.locked(tmp_path / "e" / ".lock"):
        page = report(out, tmp_path)
    states = ["finished", "stopped early", "unfinished", "failed", "running", "evaluation only"]
    assert [state.text for state in page.all(".state")] == states
    assert [problem.text for problem in page.all(".problem")] == ["It diverged."]


def test_runs_of_one_name_are_told_apart_and_a_run_stands_once(tmp_path, out, capsys):
    runs = [write_run(tmp_path / parent / "run", init=parent) for parent in "ab"]
    (tmp_path / "notes.txt").touch()
    page = report(out, *runs, tmp_path / "a", tmp_path / "notes.txt")
    assert [card.all("bdi")[0].text for card in page.all(".run")] == ["a/run", "b/run"]
    assert "not a run: " in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.json", "eval.json", "eval_info.json", "metrics.jsonl", "status.json"])
@pytest.mark.parametrize("contents", [None, b"", b'{"val": \xff\n', b"[1]\n", b'{"val": {"step": [], "acc": "x"}}\n'])
def test_an_absent_or_damaged_file_costs_only_its_own_part(tmp_path, out, capsys, name, contents):
    path = write_run(tmp_path / "run") / name
    path.unlink(missing_ok=True) if contents is None else path.write_bytes(contents)
    page = report(out, tmp_path / "run", write_run(tmp_path / "whole", (1, 2, 77), seed=1, init="x"))
    assert "77.00" in page.section("scores").text
    assert len(page.charts()["itm/main/loss"].all(".series")) == 1 + (name != "metrics.jsonl")
    if contents and not contents.endswith(b"}}\n"):
        assert str(path) in capsys.readouterr().err and str(path) in page.all(".problem")[0].text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent does not exist. Give a run's --workdir"),
        (["run@best"], "A report is of whole runs, so give run."),
        (["run/config.json"], "There is no run in run/config.json"),
        (["run", "--out=run/eval.json"], "ends in .html"),
        (["run", "--csv=run/metrics.jsonl"], "ends in .csv"),
        (["run", "--images=absent"], "--images is absent, which is not a folder"),
        (["run", "--out=run/eval.json/a.html"], "cannot be written"),
    ],
)
def test_a_fault_is_one_message_and_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    write_run(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert main(["report", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and [path.name for path in tmp_path.iterdir()] == ["run"]
    assert json.loads((tmp_path / "run" / "eval.json").read_text())


def test_it_changes_no_workdir_and_without_predictions_imports_no_jax(tmp_path):
    run = write_run(tmp_path / "run")
    before = {path: path.read_bytes() for path in run.iterdir()}
    code = "import sys, vlp_jax.cli; assert vlp_jax.cli.main(sys.argv[1:]) == 0 and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, "report", run, "--out", tmp_path / "a.html"], check=True)
    assert {path: path.read_bytes() for path in run.iterdir()} == before
