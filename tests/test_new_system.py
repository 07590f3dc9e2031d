"""A system is one folder, one config and one line: the toy in tests/toy_system, and the manual's worked example."""

import csv
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import vlp_jax
from tests.manual import PAGES
from tests.toy_system.predictor import ColourReader
from vlp_jax import catalogue, cli, recipes
from vlp_jax.main import main
from vlp_jax.train import config

CONFIG = Path(__file__).parent / "toy_system" / "config.py"
ANSWERS = {  # Each text's first colour, and its place among the word pieces.
    "a red square and a blue diamond": ("red", 1),
    "a blue diamond and a red square": ("blue", 1),
    "the picture shows a white triangle, a green square and a green diamond": ("white", 4),
    "there is a yellow hourglass and a purple square": ("yellow", 3),
    "a drawing of a purple square, a red diamond, a white square and a blue triangle": ("purple", 4),
    "a green triangle and a yellow triangle": ("green", 1),
}
TEXTS = [f"--text={text}" for text in ANSWERS]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Lists the toy in the catalogue, trains it, and gives its workdir."""
    workdir = tmp_path_factory.mktemp("runs") / "toy"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(catalogue.SYSTEMS, "first_colour", "tests.toy_system")  # the one line
        assert main([f"--config={CONFIG}", f"--workdir={workdir}"]) == 0
        yield workdir


@pytest.fixture
def printed(capsys):
    """Runs a vlp-jax command that must succeed, and returns its lines as cells."""

    def command(*arguments):
        capsys.readouterr()
        assert cli.main([str(argument) for argument in arguments]) == 0
        return [line.split("\t") for line in capsys.readouterr().out.splitlines()]

    return command


def scores(workdir):
    return json.loads((workdir / "eval.json").read_text())


def exported_tensors(folder):
    return load_file(folder / "model.safetensors")


def test_the_loss_falls_and_the_score_beats_chance(run):
    entries = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    losses = [entry["train/loss"] for entry in entries if "train/loss" in entry]
    assert losses[-1] < losses[0] / 10
    for split in ("val", "test"):
        assert scores(run)[split]["chance_acc"] < 0.25
        assert scores(run)[split]["acc"] > 0.95


def test_predict_prints_the_first_colours(run, printed):
    assert printed("predict", f"{run}@best", *TEXTS) == [[text, colour] for text, (colour, _) in ANSWERS.items()]


def test_predict_takes_the_systems_own_flag(run, printed):
    expected = [[text, colour, str(position)] for text, (colour, position) in ANSWERS.items()]
    assert printed("predict", run, *TEXTS, "--position") == expected


def test_load_gives_the_predictor(run):
    reader = vlp_jax.load(run)
    assert isinstance(reader, ColourReader)
    assert reader.read(10 * list(ANSWERS)) == 10 * list(ANSWERS.values())  # These fill several packs.


def test_an_export_has_pytorch_names_and_predicts_the_same(run, printed, tmp_path):
    out = tmp_path / "exported"
    printed("export", run, "--out", out)
    tensors, model = exported_tensors(out), vlp_jax.load(run).model
    assert {name: tensor.shape for name, tensor in tensors.items()} == {
        "pieces.weight": (len(model.card.tokenizer), 16),
        "pool.score.weight": (1, 17),
        "pool.score.bias": (1,),
        "classifier.weight": (6, 16),
        "classifier.bias": (6,),
    }
    np.testing.assert_array_equal(tensors["classifier.weight"], model.weights["output/kernel"].T)
    assert printed("predict", out, *TEXTS, "--position") == printed("predict", run, *TEXTS, "--position")


def test_report_shows_the_run(run, printed, tmp_path):
    page, table = tmp_path / "report.html", tmp_path / "report.csv"
    printed("report", run, "--out", page, "--csv", table)
    (row,) = csv.DictReader(table.read_text().splitlines())
    assert (row["name"], row["state"], row["step"]) == ("toy", "finished", "200")
    assert float(row["test/acc"]) == scores(run)["test"]["acc"]
    for shown in ("toy", "chance_acc", "<svg"):
        assert shown in page.read_text()


@pytest.fixture
def ring_commands(tmp_path, monkeypatch):
    """Adds the manual's system under the names that the manual gives it, and gives the manual's commands."""
    section = PAGES["architecture"].read_text().partition("\n## Add a system\n")[2].partition("\n## ")[0]
    *system, presets = re.findall(r"^```py\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    (console,) = re.findall(r"^```console\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    ((name, package),) = re.findall(r'`"(\w+)": "([\w.]+)"`', section)
    files = {"recipes/ring/__init__.py": "", "recipes/ring/system.py": "\n\n".join(system), "configs/ring.py": presets}
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(recipes, "__path__", [*recipes.__path__, str(tmp_path / "recipes")])
    monkeypatch.setattr(config, "_SHIPPED", tmp_path / "configs")
    monkeypatch.setitem(catalogue.SYSTEMS, name, package)
    monkeypatch.chdir(tmp_path)
    yield [shlex.split(line) for line in console.splitlines()]
    for module in (f"{package}.system", package):
        sys.modules.pop(module, None)
    vars(recipes).pop(name, None)


def test_the_manuals_example_works_as_written(ring_commands, printed):
    train, predict, export = ring_commands
    assert train[:3] == ["python", "-m", "vlp_jax.main"]
    assert predict[:2] == ["vlp-jax", "predict"]
    assert export[:2] == ["vlp-jax", "export"]

    assert main(train[3:]) == 0
    assert scores(Path("runs/ring-demo"))["val"]["acc"] > 0.9  # About half of the points lie outside.
    answers = [["0.1,0.2", "False"], ["2,1", "True"]]
    assert printed(*predict[1:]) == answers
    printed(*export[1:])
    assert exported_tensors(Path("exported")).keys() == {"fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"}
    assert printed("predict", "exported", *predict[3:]) == answers
