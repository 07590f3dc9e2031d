"""Whole runs, through the command."""

import json
import re
import shutil
import signal
import time

import jax
import numpy as np
import psutil
import pytest

from tests.train.runs import entries, finish, launch, read_until, without_timings
from vlp_jax import catalogue
from vlp_jax.errors import UserError
from vlp_jax.main import main
from vlp_jax.train.checkpoint import resume
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.checkpoint.storage import read_progress, saved_steps
from vlp_jax.weights.folder import save_model

pytestmark = pytest.mark.slow

STEPS = 60
RUN = {
    "tasks": {"itm": 1, "mlm": 1},
    "steps": STEPS,
    "packs_per_step": 2,
    "precision": "float16",  # So that loss scales, and the steps they skip, must survive a restart too.
    "stability.growth_interval": 5,
    "log_every": 1,
    "eval_every": 14,
    "checkpoint_every": 8,
    "data.max_bb": 5,
    "keep.last": 2,
    "keep.every": 25,
}


@pytest.fixture(scope="module")
def flags(tiny_overrides):
    def make(folder, **changes):
        overrides = tiny_overrides | RUN | {key.replace("__", "."): value for key, value in changes.items()}
        return ["--config=pretrain", f"--workdir={folder}", *(f"--config.{k}={v}" for k, v in overrides.items())]

    return make


def complete(arguments):
    return finish(launch(arguments, JAX_LOG_COMPILES="1"))


def compilations(stderr):
    return sorted(re.findall(r"Finished XLA compilation of jit\(((?:train|evaluate)_\w+)\)", stderr))


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, complete(flags(folder))


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "copy")


def test_a_killed_run_resumes_bit_for_bit_and_compiles_nothing_new(unbroken, flags, tmp_path):
    process = launch(flags(tmp_path, data__workers=1))
    with process:
        read_until(process, "step 21/")
        children = psutil.Process(process.pid).children()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert 0 < saved_steps(tmp_path)[-1] < STEPS
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')

    out = complete(flags(tmp_path))

    assert "Resuming" in out
    assert without_timings(tmp_path) == without_timings(unbroken[0])
    final, expected = (load_model(str(folder), catalogue.families()).weights for folder in (tmp_path, unbroken[0]))
    jax.tree.map(np.testing.assert_array_equal, final, expected)
    assert saved_steps(tmp_path) == saved_steps(unbroken[0])
    assert [name for name in compilations(out) if name.startswith("train")] == ["train_itm", "train_mlm"]
    assert all(f"cache hit for 'jit_train_{objective}'" in out for objective in ("itm", "mlm"))
    deadline = time.monotonic() + 60
    while (alive := [c for c in children if c.is_running() and c.status() != "zombie"]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert children and not alive


def test_each_objective_compiles_once(unbroken):
    assert [name for name in compilations(unbroken[1]) if name.startswith("train")] == ["train_itm", "train_mlm"]
    assert 1 <= compilations(unbroken[1]).count("evaluate_itm") <= 2  # once per split's shape, not per evaluation


def test_the_logs(unbroken):
    folder, out = unbroken
    logged = entries(folder)
    assert [entry["step"] for entry in logged] == list(range(1, STEPS + 1))
    assert [entry["step"] for entry in logged if "val/mean_recall" in entry] == [14, 28, 42, 56, 60]
    assert {key.removeprefix("train/") for entry in logged for key in entry if key.startswith("train/")} == {
        *("loss", "grad_norm", "epoch", "learning_rate", "loss_scale", "skipped_steps", "fill"),
        *("examples_per_second", "tokens_per_second", "data_wait_seconds"),
        *(f"{task}/{name}" for task in ("itm", "mlm") for name in ("main/loss", "main/acc", "loss_scale")),
    }
    assert logged[-1]["train/skipped_steps"] == sum("train/loss" not in entry for entry in logged) > 0
    scores = json.loads((folder / "eval.json").read_text())
    final = {f"best/{split}/{key}": value for split in ("val", "test") for key, value in scores[split].items()}
    assert final.items() <= logged[-1].items()
    assert f"{scores['test']['mean_recall']:.1f}" in out and "\x1b" not in out
    assert json.loads((folder / "config.json").read_text())["steps"] == STEPS
    assert all(word in (folder / "log.txt").read_text() for word in ("command:", "commit:", "jaxlib", "devices: 1 x"))
    assert b"train/itm/main/acc" in next((folder / "tensorboard").glob("events.*")).read_bytes()


def test_the_last_few_the_best_and_the_milestones_are_kept(unbroken):
    folder = unbroken[0]
    scores = {entry["step"]: entry["val/mean_recall"] for entry in entries(folder) if "val/mean_recall" in entry}
    best = max(scores, key=scores.get)
    assert read_progress(folder, STEPS).best.step == best
    assert saved_steps(folder) == sorted({25, 50, 56, 60, best})
    at_best, at_step, at_25 = (
        load_model(f"{folder}@{which}", catalogue.families()).weights for which in ("best", best, 25)
    )
    jax.tree.map(np.testing.assert_array_equal, at_best, at_step)
    assert not np.array_equal(at_best["mlm_head/bias"], at_25["mlm_head/bias"])


def test_evaluating_a_workdir_or_its_model_folder_repeats_the_scores(finished, flags, tmp_path):
    expected = json.loads((finished / "eval.json").read_text())["test"]
    (finished / "eval.json").unlink()
    save_model(load_model(f"{finished}@best", catalogue.families()), tmp_path / "model")
    for pattern, init in (("evaluations/model.*/eval.json", tmp_path / "model"), ("eval.json", "")):
        assert not (finished / "eval.json").exists()
        assert main([*flags(finished, eval_split="test", init=init, data__max_bb=None), "--mode=eval"]) == 0
        (written,) = finished.glob(pattern)
        assert json.loads(written.read_text()) == {"test": pytest.approx(expected, rel=1e-3)}


def test_evaluation_passes_over_the_init_of_a_preset(finished, monkeypatch):
    asked = []
    monkeypatch.setattr("vlp_jax.train.eval_mode.evaluate", lambda recipe, settings, *_: asked.append(settings.init))
    for more in ([], ["--config.init=mine"]):
        assert main(["--config=uniter_retrieval:small", f"--workdir={finished}", "--mode=eval", *more]) == 0
    assert asked == ["", "mine"]


def test_a_run_goes_on_with_more_steps_moved_data_and_other_devices(finished, flags, tiny_overrides, tmp_path):
    moved = shutil.copytree(tiny_overrides["data.path"], tmp_path / "moved data")
    assert main(flags(finished, steps=STEPS + 1, data__path=moved, final_splits="")) == 0
    assert [entry["step"] for entry in entries(finished)] == list(range(1, STEPS + 2))


def test_another_run_is_not_resumed(finished, flags, make_dataset, capsys):
    assert main(flags(finished, seed=1)) == 2
    assert "config.seed was 0 and is now 1" in capsys.readouterr().err
    assert main(flags(finished, data__path=make_dataset(seed=1))) == 2
    assert "the data of itm/main has changed" in capsys.readouterr().err
    assert main(flags(finished, data__more__extra__path=make_dataset(seed=1))) == 2
    assert "config.data.more.extra.weight was unset and is now 1.0" in capsys.readouterr().err


def test_a_setting_that_an_old_run_lacks_counts_as_its_default(tiny_settings, tmp_path):
    saved = resume.fixed_settings(tiny_settings())
    del saved["mrm_prob"]
    resume.check_same_settings(tmp_path, saved, tiny_settings())
    with pytest.raises(UserError, match=r"mrm_prob was 0\.15 and is now 0\.5"):
        resume.check_same_settings(tmp_path, saved, tiny_settings({"mrm_prob": 0.5}))
    with pytest.raises(UserError, match=r"extra\.weight was 2 and is now unset"):
        resume.check_same_settings(tmp_path, saved | {"data.more.extra.weight": 2}, tiny_settings())


def test_a_folder_with_a_file_that_only_this_recipe_writes_is_left_alone(tmp_path, capsys):
    (tmp_path / "eval_logs.json").write_text("[]")
    assert main(["--config=oscar_caption", f"--workdir={tmp_path}"]) == 2
    assert "not a run's (eval_logs.json)" in capsys.readouterr().err


def test_another_tools_folder_is_left_alone(flags, tmp_path, capsys):
    (tmp_path / "log.txt").write_text("theirs")
    assert main(flags(tmp_path)) == 2
    assert "not a run's (log.txt)" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_an_absent_checkpoint_is_named(finished, flags, tmp_path, capsys):
    assert main(flags(tmp_path / "new", init=f"{finished}@3")) == 2
    assert "has no checkpoint 3" in capsys.readouterr().err


def test_a_streak_of_non_finite_steps_stops_the_run(flags, make_dataset, tmp_path, capsys):
    changes = {"tasks": {"mrfr_only_i": 1}, "stability__max_skipped": 3, "data__path": make_dataset(scale=np.nan)}
    assert main(flags(tmp_path, packs_per_step=4, optimizer__freeze="text,image", **changes)) == 2
    assert "not finite in 3 steps in a row, up to step 3" in capsys.readouterr().err
