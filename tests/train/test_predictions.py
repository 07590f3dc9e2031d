"""What an evaluation leaves in the workdir besides its scores, and what goes to Weights & Biases."""

import importlib.machinery
import json
import sys
from unittest import mock

import numpy as np
import pytest

from tests.report.pages import report
from tests.train.predicted import assert_predictions_give_the_scores, rows_of
from tests.train.runs import entries, signalled
from vlp_jax.train import predictions

RUN = {"model.variant": "max-pooling", "steps": 6, "log_every": 1, "eval_every": 2, "examples_per_pack": 32}
RUN |= {"final_splits": "test", "best.metric": "loss", "best.lowest": False}


@pytest.fixture(scope="module")
def run(tiny_run):
    return lambda folder, changes=(), mode="train": tiny_run("affection", folder, RUN | dict(changes), mode)


@pytest.fixture
def wandb(monkeypatch):
    module = mock.Mock(__spec__=importlib.machinery.ModuleSpec("wandb", None, origin="mock"))
    monkeypatch.setitem(sys.modules, "wandb", module)
    for name in ("WANDB_RUN_ID", "WANDB_NAME"):
        monkeypatch.delenv(name, raising=False)
    return module


def read(folder, name):
    return json.loads((folder / name).read_text())


def test_the_closing_scores_are_logged_and_their_step_is_recorded(unbroken):
    logged, scores = entries(unbroken), read(unbroken, "eval.json")
    best = max((entry for entry in logged if "val/loss" in entry), key=lambda entry: entry["val/loss"])
    assert [entry["step"] for entry in logged] == [1, 2, 3, 4, 5, 6] and best["step"] < 6
    closing = {key.removeprefix("best/"): value for key, value in logged[-1].items() if key.startswith("best/")}
    assert closing == {"step": best["step"]} | {f"{s}/{key}": v for s, own in scores.items() for key, v in own.items()}
    assert closing["val/loss"] == best["val/loss"] != logged[-1]["val/loss"]
    steps = {split: own["step"] for split, own in read(unbroken, "eval_info.json").items()}
    assert steps == {"val": best["step"], "test": best["step"]}


def test_a_sample_all_or_none(run, finished, tmp_path):
    sample = rows_of(finished, "val", "idioms")
    assert run(finished, {"keep.predictions": "all", "final_splits": "test"}) == 0
    assert_predictions_give_the_scores(finished)
    whole = rows_of(finished, "val", "idioms")
    assert len(whole) > len(sample) == 24 and sample == [row for row in whole if row in sample] != whole[:24]
    assert run(tmp_path / "bare", {"keep.predictions": "none", "init": finished}, "eval") == 0
    assert (tmp_path / "bare" / "eval.json").exists() and not list(tmp_path.glob("bare/predictions/*.jsonl"))


def test_the_evaluation_of_another_model_names_it_and_has_a_report(run, unbroken, tmp_path):
    assert run(tmp_path / "scored", {"init": f"{unbroken}@6"}, "eval") == 0
    page = report(tmp_path / "a.html", tmp_path / "scored")
    rows = page.section("scores").rows()
    assert (rows["model"], rows["after step"]) == ([f"{unbroken}@6"], ["6"])
    assert page.all(".state")[0].text == "evaluation only" and len(page.all(".example")) == 6


def test_rows_are_strict_json_with_one_on_each_line(tmp_path):
    row = {"text": "é\n\udcff", "scores": np.float32([0.1, np.nan, np.inf]), "rank": np.int64(3), "right": np.True_}
    assert predictions.save(tmp_path / "a", predictions.PredictionTable("a", 2, lambda _: row), whole=False) == 2
    found = [json.loads(line) for line in (tmp_path / "a").read_bytes().splitlines()]
    assert found == [{"text": "é\n\udcff", "scores": [0.1, None, None], "rank": 3, "right": True}] * 2


def test_a_resumed_run_goes_on_in_one_wandb_run_that_gets_every_figure(run, wandb, tmp_path):
    with signalled(3):
        assert run(tmp_path, {"wandb_project": "mine"}) == 143
    assert run(tmp_path, {"wandb_project": "mine"}) == 0
    starts = [(call.kwargs["project"], call.kwargs["id"]) for call in wandb.init.call_args_list]
    assert starts == [("mine", read(tmp_path, "wandb.json")["id"])] * 2
    tracked, by_step = wandb.init.return_value, {}
    for call in tracked.log.call_args_list:
        by_step.setdefault(call.args[0]["step"], {}).update(call.args[0])
    assert list(by_step.values()) == entries(tmp_path)
    assert tracked.config.update.call_args.args[0] == read(tmp_path, "config.json")
    assert [call.kwargs["exit_code"] for call in tracked.finish.call_args_list] == [1, 0]


def test_a_fault_of_wandb_refuses_a_start_but_stops_no_training(run, wandb, finished, capsys, monkeypatch):
    more = {"wandb_project": "mine", "steps": 8}
    wandb.init.side_effect = RuntimeError("No API key.\nSee the manual.")
    assert run(finished, more) == 2
    assert "did not start (No API key). Run `wandb login`" in capsys.readouterr().err
    wandb.init.side_effect, wandb.init.return_value.log.side_effect = None, BrokenPipeError()
    assert run(finished, more) == 0
    assert capsys.readouterr().err.count("Weights & Biases failed") == 1 and entries(finished)[-1]["step"] == 8
    wandb.__spec__.origin = None  # as of a folder named wandb
    for absent in (wandb, None):
        monkeypatch.setitem(sys.modules, "wandb", absent)
        assert run(finished, more, "check") == 2
        assert "needs the wandb extra" in capsys.readouterr().err
