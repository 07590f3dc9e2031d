"""Signals, failed saves, damaged checkpoints and a lack of memory."""

import contextlib
import functools
import gc
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import jax
import pytest

from tests.report.pages import report
from tests.train.runs import arguments, assert_identical, entries, finish, launch, read_until, signalled
from vlp_jax.errors import UserError
from vlp_jax.train.checkpoint import checksums, storage
from vlp_jax.train.checkpoint.storage import Saver
from vlp_jax.train.loop import Loop
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.step import Stepper

RECIPE = "affection"  # the quickest to compile
RUN = {"model.variant": "max-pooling", "steps": 6, "log_every": 1, "eval_every": 4, "checkpoint_every": 2}
RUN |= {"final_splits": "", "final_checkpoint": "last", "examples_per_pack": 32}


@pytest.fixture(scope="module")
def run(tiny_run):
    return lambda folder, mode="train", **changes: tiny_run(RECIPE, folder, RUN | changes, mode)


def largest(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "has changed": lambda folder: flip_a_bit(largest(folder / "params")),
    "is cut short": lambda folder: os.truncate(largest(folder / "optimizer"), 10),
    "is missing": lambda folder: largest(folder / "optimizer").unlink(),
    "progress.json is missing": lambda folder: (folder / checksums.RECORD).unlink(),
    "progress.json is cut short": lambda folder: os.truncate(folder / checksums.RECORD, 100),
    "progress.json has changed": lambda folder: (folder / checksums.RECORD).write_text(
        json.dumps(json.loads((folder / checksums.RECORD).read_text()) | {"unscored": True})
    ),
}


@pytest.mark.parametrize("finding", DAMAGE)
def test_each_kind_of_damage_is_found(finished, messages, finding):
    DAMAGE[finding](finished / "checkpoints" / "6")
    assert storage.last_whole_step(finished) == 4
    assert "checkpoints/6 is damaged" in messages.text and finding in messages.text


def test_a_run_passes_over_damaged_and_half_written_checkpoints(run, finished, unbroken, capsys):
    saved = finished / "checkpoints"
    shutil.copytree(saved / "6" / "params", saved / "7.draft" / "params")
    DAMAGE["has changed"](saved / "6")
    assert run(finished) == 0
    said = capsys.readouterr()
    assert "checkpoints/6 is damaged" in said.err and "7.draft is a half-written" in said.err
    assert "after step 4" in said.out
    assert_identical(finished, unbroken)
    assert sorted(path.name for path in saved.iterdir()) == ["2", "4", "6", "6.damaged"]


@pytest.mark.parametrize("others", [DAMAGE["has changed"], shutil.rmtree], ids=["damaged too", "absent"])
def test_a_named_checkpoint_is_not_replaced_and_a_workdir_without_a_whole_one_is_kept(run, finished, capsys, others):
    for step in (2, 4, 6):
        (DAMAGE["has changed"] if step == 4 else others)(finished / "checkpoints" / str(step))
    with pytest.raises(UserError, match="checkpoints/4 is damaged"):
        storage.find_step(finished, "4")
    assert run(finished) == 2
    assert "No checkpoint in" in capsys.readouterr().err and len(entries(finished)) == 6


def test_evaluation_passes_over_a_damaged_best_checkpoint(run, finished, capsys):
    folder = finished / "checkpoints" / "6"
    checksums.write_record(
        folder, checksums.read_record(folder) | {"best": checksums.read_record(folder.with_name("4"))["best"]}
    )
    DAMAGE["has changed"](folder.with_name("4"))
    assert run(finished, "eval", final_checkpoint="best") == 0
    said = capsys.readouterr()
    assert "checkpoints/4 is damaged" in said.err and "in place of the best" in said.err and "of step 6" in said.out
    assert "@best" not in said.out


def test_evaluation_reads_the_best_checkpoint_once_for_its_checksums(run, finished, monkeypatch):
    best, summed, real = storage.find_step(finished, "best"), [], checksums.size_and_checksum
    monkeypatch.setattr(checksums, "size_and_checksum", lambda path: summed.append(path) or real(path))
    assert run(finished, "eval", final_checkpoint="best") == 0
    weights = storage.folder_of(finished, best) / "params"
    assert sorted(summed) == sorted(filter(Path.is_file, weights.rglob("*")))


def test_a_checkpoint_and_the_log_are_on_the_disk_before_an_older_one_is_deleted(run, finished, monkeypatch):
    flushed, found = set(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add(os.fstat(descriptor).st_ino))

    def prune(saver):
        paths = (finished / "metrics.jsonl", finished / "model.json", saved := finished / "checkpoints" / "7")
        found.append({path.stat().st_ino for path in (*paths, *saved.rglob("*"))} <= flushed)
        flushed.clear()

    monkeypatch.setattr(Saver, "_prune", prune)
    assert run(finished, steps=7) == 0
    assert found == [True, True]  # when it is saved, and when it has been scored


def test_a_signal_during_the_last_save_is_not_lost(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Saver, "close", lambda saver, real=Saver.close: (real(saver), signal.raise_signal(15)))
    assert run(tmp_path) == 143
    assert storage.last_whole_step(tmp_path) == 6


def test_a_later_releases_checkpoint_is_not_taken_for_damaged(finished):
    path = finished / "checkpoints" / "6" / checksums.RECORD
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": checksums.FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="Upgrade vlp-jax"):
        storage.last_whole_step(finished)


@contextlib.contextmanager
def no_room_for_arrays(monkeypatch):
    """While a checkpoint is being written, the system refuses to let any file grow past 2 kB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(saver, *given, save):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        try:
            save(saver, *given)
            saver._pending.exception()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(Saver, "save", functools.partialmethod(limited, save=Saver.save))
        yield


@pytest.mark.slow
@pytest.mark.parametrize("steps", [7, 20], ids=["the last save", "an earlier one"])
def test_a_failed_save_fails_the_run_and_keeps_the_older_checkpoints(run, finished, monkeypatch, capsys, steps):
    with no_room_for_arrays(monkeypatch):
        assert run(finished, steps=steps, **{"keep.last": 1}) == 2
    said = capsys.readouterr().err
    assert f"checkpoints/{min(steps, 8)} failed (File too large" in said and "continues after step 6" in said
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["2", "4", "6"]
    assert storage.last_whole_step(finished) == 6


@pytest.mark.slow
def test_a_stop_during_an_evaluation_repeats_the_evaluation(run, unbroken, tmp_path, monkeypatch):
    def interrupted(runner, *given, real=PackRunner.map):
        signal.raise_signal(signal.SIGINT)
        return real(runner, *given)

    with monkeypatch.context() as patch:
        patch.setattr(PackRunner, "map", interrupted)
        assert run(tmp_path) == 130
    assert entries(tmp_path)[-1]["step"] == 4 and "best_score" not in entries(tmp_path)[-1]
    with signalled(5, signal.SIGINT):
        assert run(tmp_path) == 130
    assert run(tmp_path) == 0
    assert_identical(tmp_path, unbroken)


@pytest.mark.slow
def test_ctrl_c_reaches_the_workers_too_and_a_dead_runs_lock_blocks_nobody(run, tiny_config, tmp_path, capsys):
    endless = {"steps": 100_000, "eval_every": 0, "checkpoint_every": 0, "data.workers": 1}
    command = arguments(RECIPE, tmp_path, tiny_config(RUN | endless, RECIPE))
    with launch(command) as process:
        read_until(process, "step 2/")
        os.killpg(process.pid, signal.SIGINT)
        said = finish(process, 130)
    (stopped,) = storage.saved_steps(tmp_path)
    assert f"Stopped after step {stopped}." in said and "Traceback" not in said

    with launch([*command, "--config.data.workers=0"]) as process:
        read_until(process, f"step {stopped + 1}/")
        assert run(tmp_path) == 2
        process.kill()
    assert "Another run is using" in capsys.readouterr().err
    assert run(tmp_path, steps=stopped + 1, eval_every=0) == 0
    assert [entry["step"] for entry in entries(tmp_path)] == list(range(1, stopped + 2))


def test_running_out_of_memory_names_the_settings_to_change(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Stepper, "_step", lambda *_: jax.numpy.zeros(2**50, "int8").block_until_ready())
    assert run(tmp_path) == 2
    said = capsys.readouterr().err.splitlines()[-1]
    assert "out of memory" in said and "config.remat=True" in said and "config.examples_per_pack" in said
    assert "config.fsdp=True" not in said  # It would not help one device.


def test_a_report_tells_where_a_run_was_resumed_and_what_broke_it_off(run, finished, tmp_path, monkeypatch):
    def told(folder):
        (card,) = report(tmp_path / "report.html", folder).all(".run")
        return card.all(".state")[0].text, card.all(".note")[0].text, [one.text for one in card.all(".problem")]

    assert run(finished, seed=9) == run(tmp_path / "refused", **{"data.path": "absent"}) == 2
    state, about, problems = told(finished)
    assert (state, problems) == ("finished", []) and about.endswith(f"{jax.device_count()} x cpu")
    state, _, (problem,) = told(tmp_path / "refused")
    assert state == "failed" and "absent" in problem

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "_step", lambda *_: 1 / 0)
        run(finished, steps=8)
    state, about, problems = told(finished)
    assert (state, problems) == ("failed", ["ZeroDivisionError: division by zero"]) and about.endswith("after step 6")


def test_nothing_is_kept_for_each_step(run, tmp_path, monkeypatch):
    held = {}

    def counted(loop, state, real=Loop._step):
        if (step := int(state.step)) in (100, 500):
            gc.collect()
            held[step] = len(gc.get_objects()), len(jax.live_arrays())
        return real(loop, state)

    monkeypatch.setattr(Loop, "_step", counted)
    assert run(tmp_path, steps=501, log_every=1000, eval_every=0, checkpoint_every=0) == 0
    assert held[500][0] - held[100][0] < 400 and held[500][1] - held[100][1] < 100
