"""How processes find each other and share out GPUs. None is needed: the tests set the schedulers' variables."""

import random
import signal
import socket
import sys

import pytest

from tests.train.runs import finish, launch, read_until
from vlp_jax import console
from vlp_jax.errors import UserError
from vlp_jax.main import main
from vlp_jax.train.distributed.launch import Launch, find_launch, gpus_under_mpirun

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


def listed(numbers):
    return ",".join(map(str, numbers))


def own_gpus(tasks_by_node, node, rank, visible, **variables):
    """The node's numbers of the GPUs that a task of srun uses."""
    environment = {
        "SLURM_STEP_NUM_TASKS": sum(tasks_by_node),
        "SLURM_STEP_NUM_NODES": len(tasks_by_node),
        "SLURM_STEP_TASKS_PER_NODE": listed(tasks_by_node),
        "SLURM_NODEID": node,
        "SLURM_LOCALID": rank,
        "SLURM_PROCID": sum(tasks_by_node[:node]) + rank,
        "CUDA_VISIBLE_DEVICES": listed(visible),
    }
    launch = find_launch(None, None, None, {key: str(value) for key, value in (environment | variables).items()})
    return [visible[number] for number in launch.gpus]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_GPU_BIND": "per_task:4"},
        {"SLURM_GPU_BIND": "verbose,per_task:4"},
        {"SLURM_TRES_BIND": "gres/gpu:per_task:4"},
        {"SLURM_TRES_BIND": "gres/gpu:verbose,mask_gpu:0x0f,0xf0"},
        {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=4"},
        {"SLURM_GPUS_PER_TASK": "a100:4"},
        {"SLURM_STEP_GPUS": listed(range(8))},
    ],
)
def test_a_task_uses_all_the_gpus_that_are_bound_to_it(variables):
    found = [own_gpus([2, 2], 1, rank, range(4 * rank, 4 * rank + 4), **variables) for rank in (0, 1)]
    assert found == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_gpus_per_task_without_binding_are_shared_out():
    variables = {"SLURM_GPUS_PER_TASK": 2, "SLURM_GPU_BIND": "none"}
    assert [own_gpus([2], 0, rank, range(4), **variables) for rank in (0, 1)] == [[0, 1], [2, 3]]


def test_uneven_nodes_give_every_task_as_many_gpus_and_no_two_the_same():
    rng = random.Random(0)
    for _ in range(200):
        tasks_by_node = [rng.randint(1, 8) for _ in range(rng.randint(2, 4))]
        for node, tasks in enumerate(tasks_by_node):
            shares = [own_gpus(tasks_by_node, node, rank, range(8)) for rank in range(tasks)]
            assert {len(share) for share in shares} == {8 // max(tasks_by_node)}
            assert len({gpu for share in shares for gpu in share}) == sum(map(len, shares))


def test_idle_gpus_are_announced(messages):
    assert own_gpus([3, 3, 1], 2, 0, range(6), SLURM_STEP_TASKS_PER_NODE="3(x2),1") == [0, 1]
    assert "4 of this node's 6 GPUs stay idle" in messages.text


def test_a_total_of_gpus_is_shared_out_node_by_node():
    assert own_gpus([3, 1], 0, 2, range(6), SLURM_GPUS=8) == [4, 5]
    assert own_gpus([3, 1], 1, 0, range(2), SLURM_GPUS=8) == [0, 1]


@pytest.mark.parametrize(
    ("visible", "variables"),
    [(2, {}), (1, {"SLURM_GPU_BIND": "single:2"}), (4, {"SLURM_GPU_BIND": "closest"}), (1, {"SLURM_STEP_GPUS": "0,1"})],
)
def test_tasks_that_would_share_a_gpu_are_refused_unless_they_use_the_cpu(visible, variables):
    with pytest.raises(UserError, match=r"same GPU|share GPUs"):
        own_gpus([3, 1], 0, 2, range(visible), **variables)
    assert own_gpus([3, 1], 0, 2, range(visible), JAX_PLATFORMS="cpu", **variables) == [0]


def test_under_mpirun_a_wrapper_may_choose_each_ranks_gpus(monkeypatch):
    environment = {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "6,7"}
    monkeypatch.setattr("vlp_jax.train.distributed.launch._machines_gpus", lambda: 8)
    assert gpus_under_mpirun(environment) == (0, 1)
    monkeypatch.setattr("vlp_jax.train.distributed.launch._machines_gpus", lambda: 2)
    with pytest.raises(UserError, match="4 tasks on this node would have to share"):
        gpus_under_mpirun(environment)
