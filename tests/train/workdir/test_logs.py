"""What goes to Weights & Biases."""

import importlib.machinery
import json
import sys
from unittest import mock

import pytest

from tests.train.runs import entries, signalled

RUN = {"model.variant": "max-pooling", "steps": 6, "log_every": 1, "eval_every": 2, "examples_per_pack": 32}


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


def test_a_fault_of_wandb_refuses_a_start_but_stops_no_training(run, wandb, tmp_path, capsys, monkeypatch):
    more = {"wandb_project": "mine", "steps": 8}
    wandb.init.side_effect = RuntimeError("No API key.\nSee the manual.")
    assert run(tmp_path, more) == 2
    assert "did not start (No API key). Run `wandb login`" in capsys.readouterr().err
    wandb.init.side_effect, wandb.init.return_value.log.side_effect = None, BrokenPipeError()
    assert run(tmp_path, more) == 0
    assert capsys.readouterr().err.count("Weights & Biases failed") == 1 and entries(tmp_path)[-1]["step"] == 8
    wandb.__spec__.origin = None  # as of a folder named wandb
    for absent in (wandb, None):
        monkeypatch.setitem(sys.modules, "wandb", absent)
        assert run(tmp_path, more, "check") == 2
        assert "needs the wandb extra" in capsys.readouterr().err
