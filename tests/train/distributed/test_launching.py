import signal
import socket
import sys

import jax
import pytest

from tests.train.runs import finish, launch, read_until
from vlp_jax import console
from vlp_jax.errors import UserError
from vlp_jax.gpus import require_given_gpus
from vlp_jax.main import main
from vlp_jax.train.distributed.launching import Launch, find_launch

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
MPIRUN = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in {"SIZE": "2", "RANK": "1", "LOCAL_SIZE": "1", "LOCAL_RANK": "0"}.items()
}


@pytest.mark.parametrize(
    ("flags", "environment", "expected"),
    [
        ((None, None, None), {}, None),
        ((None, None, None), {"SLURM_JOB_ID": "5", "SLURM_NTASKS": "4"}, None),
        (("a:1", None, None), {"SLURM_STEP_NUM_TASKS": "1"}, None),
        (("a:1", 1, 0), {}, None),
        (("a:1", 3, 2), SRUN, Launch(3, 2, "a:1")),
        ((None, None, None), SRUN | EIGHT, Launch(4, 3, None, "slurm", (4, 5, 6, 7))),
        (
            (None, None, None),
            SRUN | {"CUDA_VISIBLE_DEVICES": "6,7", "SLURM_GPUS_PER_TASK": "2"},
            Launch(4, 3, None, "slurm", (0, 1)),
        ),
        ((None, None, None), SRUN | {"CUDA_VISIBLE_DEVICES": "5"}, Launch(4, 3, None, "slurm", (0,))),
        (("a:1", None, None), SRUN | MPIRUN | EIGHT, Launch(2, 1, "a:1", None, tuple(range(8)))),
    ],
)
def test_the_processes_and_their_gpus(flags, environment, expected):
    assert find_launch(*flags, environment) == expected


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        (("a", 2, 0), {}, "is not HOST:PORT"),
        (("a:99999", 2, 0), {}, "is not HOST:PORT"),
        (("a:1", 2, 2), {}, "together"),
        ((None, 2, 0), {}, "together"),
        (("a:1", 2, None), {}, "together"),
        (("a:1", None, None), {}, "needs other processes"),
        ((None, None, None), MPIRUN, "Give --coordinator"),
    ],
)
def test_an_incomplete_launch_is_refused(flags, environment, message):
    with pytest.raises(UserError, match=message):
        find_launch(*flags, environment)


def test_a_port_or_a_number_that_is_taken_is_refused_and_ctrl_c_ends_the_wait(capsys):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        flags = ["--config=pretrain", f"--coordinator=127.0.0.1:{taken.getsockname()[1]}", "--processes=2"]
        assert main([*flags, "--process=0"]) == 2
    assert "is in use" in capsys.readouterr().err
    with launch([*flags, "--process=0"]) as waiting:
        try:
            read_until(waiting, "Waiting for 1 more")
            assert main([*flags, "--process=0"]) == 2
            waiting.send_signal(signal.SIGINT)
            waiting.wait(timeout=60)
        finally:
            waiting.kill()
        finish(waiting, -signal.SIGINT)
    assert "Process 0 of --coordinator" in capsys.readouterr().err


def test_mpiruns_terminal_is_not_drawn_on(monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert console.on_terminal()
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert not console.on_terminal()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
def test_a_job_with_gpus_does_not_use_the_cpu_unless_told_to(variable):
    before = jax.config.jax_platforms
    try:
        jax.config.update("jax_platforms", "")
        require_given_gpus({variable: ""})
        with pytest.raises(UserError, match=rf"{variable}=0,1.*make setup CUDA=1"):
            require_given_gpus({variable: "0,1"})
        jax.config.update("jax_platforms", "cpu")
        require_given_gpus({variable: "0,1"})
    finally:
        jax.config.update("jax_platforms", before)
