"""A model card tells what the run recorded, for the very weights that are exported."""

import json
import re
import shutil

import pytest
import yaml

from tests.made_up_clip import write_siglip
from vlp_jax import cli
from vlp_jax.export import card
from vlp_jax.train.starting import ENGLISH_ENCODER, MULTILINGUAL_ENCODER


def card_of(model, out, *flags):
    assert cli.main(["export", str(model), f"--out={out}", *flags]) == 0
    _, header, text = (out / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(header), text


def recall_in(text):
    return [float(score) for score in re.findall(r"^\| `val`.*\| `mean_recall` \| (.*) \|$", text, re.MULTILINE)]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = write_siglip(tmp_path_factory.mktemp("models") / "a|start")
    (folder / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n# A start\n")
    return folder


@pytest.fixture(scope="module")
def run(start, tiny_run, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "tuned"
    settings = {"init": start, "model": {}, "steps": 4, "eval_every": 2, "checkpoint_every": 2}
    assert tiny_run("clip", workdir, settings | {"optimizer.learning_rate": 0.01, "final_checkpoint": "last"}) == 0
    return workdir


@pytest.mark.parametrize("export_format", ["pytorch", "onnx", "sentence-transformers"])
def test_each_format_names_the_start_the_data_the_scores_and_the_licence(export_format, run, tmp_path):
    header, text = card_of(run, tmp_path / "out", f"--format={export_format}")
    assert header["library_name"] == export_format
    assert "license" not in header  # That of its data is not known.
    assert "after 4 steps of the recipe `clip`" in text
    assert "- `a/start` (init)" in text
    assert "- `set`\n  - train: 22 images 43 captions" in text
    assert recall_in(text) == [pytest.approx(json.loads((run / "eval.json").read_text())["val"]["mean_recall"], 1e-3)]
    assert "- `a/start`: cc-by-nc-4.0" in text
    assert str(tmp_path.parent) not in text


def test_an_earlier_checkpoint_has_its_own_scores(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "metrics.jsonl").write_text('{"step": 2, "train/loss": 1, "val/mean_recall": 12.5}\n{"step": 4, "val/me')
    assert recall_in(card_of(f"{copy}@2", tmp_path / "out")[1]) == [12.5]
    (copy / "metrics.jsonl").unlink()
    assert "have not been scored" in card_of(f"{copy}@2", tmp_path / "again")[1]


def test_an_untrained_model_keeps_its_licence(start, tmp_path):
    assert card_of(start, tmp_path / "out")[0]["license"] == "cc-by-nc-4.0"
    assert ": not stated here" in card_of(write_siglip(tmp_path / "bare"), tmp_path / "bare-out")[1]


def test_starts_are_followed_through_earlier_runs_and_auto(run, start, tmp_path):
    later = tmp_path / "later"
    later.mkdir()
    (later / ".vlp_jax").touch()
    settings = {"init": f"{run}@best", "model": {"text": {"init": "auto"}}, "teacher": {"model": "auto"}}
    (later / "config.json").write_text(json.dumps(settings))
    assert card._starts(str(later)).keys() == {f"{run}@best", str(start), ENGLISH_ENCODER, MULTILINGUAL_ENCODER}
    (later / "log.txt").write_text(f"Starting from {ENGLISH_ENCODER}, since the texts look English.\n")
    assert card._starts(str(later)).keys() == {f"{run}@best", str(start), ENGLISH_ENCODER}
