"""Several processes on loopback, and other layouts of devices."""

import os
import shutil
import signal

import jax
import pytest

from tests.cases import in_turn
from tests.train.runs import (
    arguments,
    assert_close,
    entries,
    finish,
    launch,
    read_until,
    signalled,
    two_hosts,
)
from vlp_jax import catalogue
from vlp_jax.main import main
from vlp_jax.train.checkpoint.storage import saved_steps
from vlp_jax.train.distributed import mesh

pytestmark = pytest.mark.slow

# Three packs leave one of four devices idle, and every validation split but that of idioms has 7 images or clips.
# A large eps keeps Adam from magnifying rounding noise.
RUN = {"steps": 5, "packs_per_step": 3, "log_every": 1, "eval_every": 0, "final_splits": "", "optimizer.eps": 1e-3}
SPECIAL = {
    "pretrain": {"tasks": {"itm": 1, "mlm": 1}, "model.dropout": 0.1},
    "oscar_scst": {"examples_per_pack": 3, "max_gen_length": 5},
    "uniter_vqa": {"exemplars.share": 0.5, "exemplars.most": 40},
}
SHARDED = {"fsdp": True, "remat": True}


def slurm(number):
    return {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": str(number)}


@pytest.fixture(scope="module")
def flags(tiny_config):
    def make(recipe, folder, more=()):
        return arguments(recipe, folder, tiny_config(RUN | SPECIAL.get(recipe, {}) | dict(more), recipe))

    return make


@pytest.fixture(scope="module")
def alone(tiny_run, tmp_path_factory):
    """The workdir of a recipe's run on one device."""
    folders = {}

    def run(recipe):
        if recipe not in folders:
            folders[recipe] = tmp_path_factory.mktemp(recipe)
            assert tiny_run(recipe, folders[recipe], RUN | SPECIAL.get(recipe, {})) == 0
        return folders[recipe]

    return run


@pytest.mark.parametrize("recipe", in_turn(catalogue.recipes()))
def test_four_devices_equal_one(flags, alone, tmp_path, capsys, recipe):
    assert main(flags(recipe, tmp_path)) == 0
    assert f"on {jax.device_count()} x" in capsys.readouterr().out
    assert_close(tmp_path, alone(recipe))


@pytest.mark.parametrize(
    ("recipe", "sharded"),
    in_turn(
        [*((name, True) for name in catalogue.recipes()), ("retrieval", False)],
        always=[("retrieval", False), ("oscar_scst", True)],
    ),
)
def test_two_processes_of_two_devices_equal_one_device(flags, alone, tmp_path, recipe, sharded):
    with two_hosts(flags(recipe, tmp_path, SHARDED if sharded else ()), scheduler=slurm) as (first, second):
        said, kept_quiet = finish(first), finish(second)
    assert_close(tmp_path, alone(recipe))
    assert "4 x cpu in 2 processes" in said and "step 5/5" in said and "step" not in kept_quiet
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1


@pytest.mark.exhaustive
def test_a_run_moves_from_three_devices_to_two_sharded_hosts_and_on_to_one_device(flags, tmp_path, monkeypatch):
    def run_on(devices, folder):
        monkeypatch.setattr(mesh, "make_mesh", lambda: real(devices))
        return main(flags("pretrain", folder, mix))

    expected, moved, real = tmp_path / "unbroken", tmp_path / "moved", mesh.make_mesh
    mix = {"tasks": {"mlm_blind": 1, "mrfr_only_i": 1}}  # One tower each, so they compile quickly.
    assert run_on(1, expected) == 0
    assert all(any(f"train/{task}/main/loss" in entry for entry in entries(expected)) for task in mix["tasks"])
    with signalled(1):
        assert run_on(3, moved) == 143
    with two_hosts(flags("pretrain", moved, mix | SHARDED | {"data.workers": 1, "checkpoint_every": 3})) as both:
        for process in both:
            finish(process)
    assert_close(moved, expected)
    shutil.rmtree(moved / "checkpoints" / "5")
    assert saved_steps(moved) == [1, 3]
    assert run_on(1, moved) == 0
    assert_close(moved, expected)


def test_two_sharded_hosts_share_the_starting_weights_and_resume_with_them(flags, tmp_path):
    expected, shared = tmp_path / "alone", tmp_path / "shared"
    more = {"model.variant": "max-pooling", "optimizer.freeze_below": 1, "best.from_start": True, "start_share": 0.5}
    more |= {"fsdp": True, "checkpoint_every": 3}
    assert main(flags("affection", expected, more)) == 0
    for _ in range(2):
        shutil.rmtree(shared / "checkpoints" / "5", ignore_errors=True)
        with two_hosts(flags("affection", shared, more), devices=1) as both:
            said, _ = map(finish, both)
        assert_close(shared, expected)
    assert "Resuming" in said and entries(shared)[0]["step"] == 0


ENDLESS = {"steps": 100_000, "tasks": {"mrfr_only_i": 1}, "optimizer.freeze": "text,image", "checkpoint_every": 4}


def test_a_signal_to_one_process_stops_both_at_one_step_and_a_death_ends_the_other(flags, tmp_path):
    command = [*flags("pretrain", tmp_path, ENDLESS), "--host-timeout=10"]
    with two_hosts(command, devices=1) as (first, second):
        read_until(first, "step 2/")
        assert "is running already" in finish(launch(second.args[3:]), 2)
        read_until(first, "step 5/")
        second.terminate()
        said, _ = finish(first, 143), finish(second, 143)
    stopped = saved_steps(tmp_path)[-1]
    assert f"Stopped after step {stopped}." in said
    assert [entry["step"] for entry in entries(tmp_path)] == list(range(1, stopped + 1))

    with two_hosts(command, devices=1) as (first, second):
        read_until(first, f"step {stopped + 2}/")
        second.kill()
        first.communicate(timeout=120)
        assert first.returncode not in (0, 143)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_host_that_falls_silent_ends_the_other(flags, tmp_path, victim):
    with two_hosts([*flags("pretrain", tmp_path, ENDLESS), "--host-timeout=10"], devices=1) as both:
        read_until(both[0], "step 2/")
        os.kill(both[victim].pid, signal.SIGSTOP)
        both[1 - victim].communicate(timeout=120)
        assert both[1 - victim].returncode not in (0, 143)


def test_hosts_with_unlike_cpus_agree_on_float32(flags, alone, tmp_path):
    def unlike(number):
        return slurm(number) | {"VLP_JAX_PRECISION": ["bfloat16", "float32"][number]}

    with two_hosts(flags("oscar_caption", tmp_path), 1, unlike) as both:
        for process in both:
            finish(process)
    assert_close(tmp_path, alone("oscar_caption"))


def test_processes_with_other_settings_are_refused(flags, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nfrom configs import pretrain\n"
        "def get_config():\n    config = pretrain.get_config()\n"
        "    config.seed = int(os.environ['SLURM_PROCID'])\n    return config\n"
    )
    with two_hosts([f"--config={tmp_path / 'mine.py'}", f"--workdir={tmp_path / 'run'}"], 1, slurm) as both:
        said = [finish(process, None) for process in both]
    assert any("Processes 0 and 1 have different values of config.seed" in text for text in said)
    assert all(process.returncode for process in both) and not (tmp_path / "run").exists()
