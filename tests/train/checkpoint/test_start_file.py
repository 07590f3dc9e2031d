"""What a run does with its starting weights: it stores them once, scores them, averages with them and hands them on."""

import functools
import json
import mmap
import os
import shutil
import signal

import flax.linen as nn
import jax
import numpy as np
import pytest

import vlp_jax
from tests.report.pages import report
from tests.train.runs import entries, outputs, signalled, without_timings
from vlp_jax import UserError
from vlp_jax.errors import Stopped
from vlp_jax.jobs import make_job
from vlp_jax.nn import parameters
from vlp_jax.train import custom_recipe, trainer
from vlp_jax.train.checkpoint import checksums, start_file, storage
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.distributed import mesh
from vlp_jax.weights import torch_files

POINTS = np.random.default_rng(0).normal(size=(48, 4))
FROZEN = {"low/kernel", "low/bias"}


class Network(nn.Module):
    @nn.compact
    def __call__(self, batch):
        hidden = nn.Dense(8, name="low")(batch["x"])
        return nn.Dense(4, name="high")(hidden).mean(-1) + self.param("shift", nn.initializers.zeros, ())


class Shift(vlp_jax.CustomRecipe):
    """Training raises the outputs from about 0 towards 9. The data's "path" is the value that validation wants."""

    network = Network

    def examples(self, path):
        targets = {"train": 9.0, "val": float(path), "test": 9.0}
        return {
            split: [{"x": x, "y": y} for x in points]
            for (split, y), points in zip(targets.items(), np.split(POINTS, 3), strict=True)
        }

    def loss(self, outputs, batch):
        return {"loss": (outputs - batch["y"]) ** 2}


HELPS, HARMS = {"data.path": "9"}, {"data.path": "-9"}
RUN = {"recipe": Shift, "steps": 6, "log_every": 1, "eval_every": 2, "checkpoint_every": 2, "examples_per_pack": 8}
RUN |= {"optimizer.learning_rate": 0.1, "optimizer.decay": "constant", "optimizer.freeze": "low", **HELPS}
COMPETING = {"best.from_start": True}


@pytest.fixture(autouse=True)
def one_device_and_advice(monkeypatch):
    monkeypatch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, devices=1))
    monkeypatch.setattr(custom_recipe._Adapted, "advice", lambda self, model, data: f"Next, use {model}")


def run(folder, *changes, mode="train"):
    """Run a job, and return its scores. Unlike `fit`, it lets `Stopped` through."""
    with vlp_jax.console.printing():
        return make_job(mode, functools.reduce(dict.__or__, changes, RUN), {}, folder).run()


def stop(folder, step, *changes):
    with signalled(step), pytest.raises(Stopped):
        run(folder, *changes)


def weights(name):
    return load_model(str(name), [custom_recipe.CUSTOM]).weights


def assert_equal(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def loss_of(name, split, target):
    points = np.split(POINTS, 3)[["train", "val", "test"].index(split)]
    return pytest.approx(np.mean((np.asarray(Shift.load(name)({"x": points})) - target) ** 2), rel=1e-5)


def test_a_start_that_no_step_beats_is_the_runs_result(tmp_path, capsys):
    scores = run(tmp_path, COMPETING, HARMS)
    said = capsys.readouterr().out
    assert "Training did not help" in said and f"Next, use {tmp_path}@best" in said
    assert_equal(weights(f"{tmp_path}@best"), weights(f"{tmp_path}@0"))
    assert scores == json.loads((tmp_path / "eval.json").read_text())
    assert scores["val"]["loss"] == entries(tmp_path)[0]["val/loss"] == loss_of(f"{tmp_path}@0", "val", -9)
    assert scores["test"]["loss"] == loss_of(f"{tmp_path}@0", "test", 9)  # Training did help there, which is ignored.
    assert (entries(tmp_path)[0]["step"], entries(tmp_path)[-1]["best/step"]) == (0, 0)

    before = outputs(tmp_path)
    assert run(tmp_path, COMPETING, HARMS) == scores
    assert run(tmp_path, HARMS, mode="eval") == {"val": scores["val"]}
    assert outputs(tmp_path) == before and not (tmp_path / "evaluations").exists()
    (card,) = report(tmp_path / "report.html", tmp_path).all(".run")
    assert card.all(".state")[0].text == "finished" and "the starting model" in card.text


def test_a_run_that_helps_tells_its_scores_before_and_after(tmp_path, capsys):
    scores, said = run(tmp_path, COMPETING), capsys.readouterr().out
    for split in ("val", "test"):
        before = entries(tmp_path)[-1][f"start/{split}/loss"]
        assert before == loss_of(f"{tmp_path}@0", split, 9)
        assert f"{split}: loss {before:.4g} before training, {scores[split]['loss']:.4g} after (-" in said
    assert "the best of 6" in said and "did not help" not in said
    assert not any(key.startswith("test/") for key in entries(tmp_path)[0])
    assert "before training" in report(tmp_path / "report.html", tmp_path).all(".run")[0].text


def test_a_last_checkpoint_that_is_worse_than_the_start_is_not_recommended(tmp_path, capsys):
    run(tmp_path, COMPETING, HARMS, {"final_checkpoint": "last"})
    said = capsys.readouterr().out
    assert "is worse on val than the starting model" in said and f"Next, use {tmp_path}@0" in said


def test_patience_counts_from_step_0(tmp_path):
    run(tmp_path, COMPETING, HARMS, {"best.patience": 3})
    assert storage.saved_steps(tmp_path)[-1] == 4
    assert report(tmp_path / "report.html", tmp_path).all(".state")[0].text == "stopped early"


def test_the_start_competes_again_when_the_data_or_the_setting_changes(tmp_path):
    stop(tmp_path, 1, HARMS)  # before any evaluation, and without the setting
    for changes, best in [
        (COMPETING | HARMS, 0),
        (COMPETING | HELPS, 6),
        (COMPETING | HARMS | {"steps": 8}, 0),
        (HARMS | {"steps": 8}, 6),
        (COMPETING | HARMS | {"steps": 10}, 0),
    ]:
        run(tmp_path, changes)
        assert storage.find_step(tmp_path, "best") == best
        assert json.loads((tmp_path / "eval_info.json").read_text())["val"]["step"] == best


def test_a_run_that_needs_no_start_file_has_none_and_cannot_compete_with_its_start_later(tmp_path):
    unfrozen = {"optimizer.freeze": ""}
    run(tmp_path, unfrozen)
    assert not start_file.path_of(tmp_path).exists()
    with pytest.raises(UserError, match="has no checkpoint 0"):
        weights(f"{tmp_path}@0")
    with pytest.raises(UserError, match="has not kept its starting weights"):
        run(tmp_path, unfrozen, COMPETING)


def test_scores_and_loaded_models_are_of_the_average_and_training_is_not(tmp_path):
    raw, mixed = tmp_path / "raw", tmp_path / "mixed"
    run(raw)
    scores = run(mixed, {"start_share": 0.25})
    assert [entry["train/loss"] for entry in entries(mixed)] == [entry["train/loss"] for entry in entries(raw)]
    start, trained, found = weights(f"{raw}@0"), weights(raw), weights(mixed)
    for path in start:
        expected = start[path] if path in FROZEN else 0.25 * start[path] + 0.75 * trained[path]
        np.testing.assert_array_equal(found[path], expected)
    assert entries(mixed)[3]["val/loss"] == loss_of(f"{mixed}@4", "val", 9)
    assert scores["test"]["loss"] == loss_of(mixed, "test", 9)
    assert run(mixed, mode="eval") == {"val": scores["val"]}
    with pytest.raises(UserError, match=r"config\.start_share was 0\.25"):
        run(mixed, {"start_share": 0.5})


@pytest.mark.parametrize(("devices", "fsdp"), [(1, False), (4, True)])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, devices, fsdp):
    monkeypatch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, devices=devices))
    whole, cut, changes = tmp_path / "whole", tmp_path / "cut", COMPETING | {"start_share": 0.3, "fsdp": fsdp}
    run(whole, changes)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer.Loop, "_step", lambda *_: 1 / 0)  # It dies with step 0 scored, and no checkpoint.
        run(cut, changes)
    assert report(tmp_path / "report.html", cut).all(".state")[0].text == "failed"
    stop(cut, 3, changes)
    run(cut, changes)
    assert without_timings(cut) == without_timings(whole) and outputs(cut) == outputs(whole)
    assert_equal(weights(cut), weights(whole))
    assert not (cut / "earlier").exists()


def test_frozen_weights_are_stored_once_and_go_to_the_devices_once(tmp_path, monkeypatch):
    sent = []

    def counted(weights, sharding, real=parameters.put_on_devices):
        sent.extend(path for path, weight in weights.items() if isinstance(weight, np.ndarray))
        return real(weights, sharding)

    monkeypatch.setattr(parameters, "put_on_devices", counted)
    run(tmp_path, COMPETING, {"start_share": 0.5})
    assert sent.count("low/kernel") == 1
    run(tmp_path, COMPETING, HARMS, {"start_share": 0.5, "steps": 8})  # It picks again, trains, and scores.
    assert sent.count("low/kernel") == 2
    stored = (storage.folder_of(tmp_path, 8) / "params" / "_METADATA").read_text()
    assert "high/kernel" in stored and "low/kernel" not in stored


def test_large_tensors_stay_in_the_file_and_a_resumed_run_does_not_change_them(tmp_path, monkeypatch):
    whole, cut, changes = tmp_path / "whole", tmp_path / "cut", COMPETING | {"start_share": 0.5}
    run(whole, changes)
    monkeypatch.setattr(torch_files, "MAPPED_BYTES", 128)  # Both kernels are of this size.
    stop(cut, 3, changes)
    run(cut, changes)
    loaded = weights(f"{cut}@best")
    assert_equal(loaded, weights(f"{whole}@best"))
    owner = loaded["low/kernel"]
    while isinstance(owner, np.ndarray):
        owner = owner.base
    assert isinstance(owner, mmap.mmap)


def test_a_damaged_or_foreign_start_file_is_refused_and_can_be_made_again(tmp_path):
    mine, other = tmp_path / "mine", tmp_path / "other"
    run(mine)
    run(other, {"seed": 1})
    expected, logged, path = weights(mine), entries(mine), start_file.path_of(mine)
    for finding, damage in {
        "has changed": lambda: shutil.copy(start_file.path_of(other), path),
        "is cut short": lambda: os.truncate(path, 100),
        "is missing": path.unlink,
    }.items():
        damage()
        for use in (lambda: weights(f"{mine}@best"), lambda: run(mine, {"steps": 8}), lambda: run(mine, mode="check")):
            with pytest.raises(UserError, match=f"start.safetensors {finding}"):
                use()
    assert entries(mine) == logged and storage.saved_steps(mine) == [2, 4, 6]

    for step in storage.saved_steps(other):  # A new run in an old workdir replaces the file.
        shutil.rmtree(storage.folder_of(other, step))
    run(other)
    shutil.copy(start_file.path_of(other), path)
    assert_equal(weights(mine), expected)


def test_a_failure_to_store_the_start_leaves_no_part_of_it(tmp_path, monkeypatch):
    def half_written(path, tensors):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(start_file, "write_safetensors", half_written)
    with pytest.raises(UserError, match=r"start\.safetensors failed \(No space"):
        run(tmp_path)
    assert not list((tmp_path / "checkpoints").iterdir())


@pytest.mark.parametrize("version", [1, 2])
def test_precompute_gets_the_frozen_weights_in_every_start_that_trains(tmp_path, monkeypatch, version):
    calls = []

    def precompute(recipe, frozen):
        assert all(type(weight) is np.ndarray for weight in frozen().values())
        calls.append((frozen(), len(entries(tmp_path))))

    monkeypatch.setattr(custom_recipe._Adapted, "precompute", precompute)
    with monkeypatch.context() as patch:
        if version == 1:  # Its checkpoints hold the frozen weights too.
            patch.setattr(trainer.RunWeights, "store_start", lambda self: None)
            patch.setattr(checksums, "FORMAT_VERSION", 1)
        stop(tmp_path, 3, {"best.from_start": version == 2})
    run(tmp_path)
    run(tmp_path)
    run(tmp_path, mode="eval")
    frozen = {path: weight for path, weight in weights(tmp_path).items() if path in FROZEN}
    assert_equal(calls, [(frozen, 0), (frozen, 3 + (version == 2))])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_precompute_at_once(tmp_path, monkeypatch, number):
    def precompute(recipe, frozen):
        signal.raise_signal(number)
        pytest.fail("It went on.")

    monkeypatch.setattr(custom_recipe._Adapted, "precompute", precompute)
    handler = signal.getsignal(number)
    with pytest.raises(Stopped) as stopped:
        run(tmp_path)
    assert stopped.value.signal == number and signal.getsignal(number) == handler


def test_a_model_that_lacks_no_weight_is_not_initialised(monkeypatch):
    monkeypatch.setattr(parameters, "initialise", lambda *_: pytest.fail("It was traced."))
    assert parameters.complete(Network(), {"shift": np.float32(2)}, 0, paths=["shift"]) == {"shift": 2}
