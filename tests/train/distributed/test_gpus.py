"""How jobs take GPUs. None is needed: these tests set the variables that SLURM, Open MPI and users set."""

import os
import random

import jax
import pytest

import vlp_jax
from vlp_jax import cli, gpus
from vlp_jax.errors import UserError
from vlp_jax.train.distributed import launching
from vlp_jax.train.distributed.launching import find_launch

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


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
    monkeypatch.setattr(launching, "_machines_gpus", lambda: 8)
    assert launching.under_mpirun(environment) == (0, 1)
    monkeypatch.setattr(launching, "_machines_gpus", lambda: 2)
    with pytest.raises(UserError, match="4 tasks on this node would have to share"):
        launching.under_mpirun(environment)


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    if jax.default_backend() != "cpu":
        pytest.skip("there is an accelerator")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.chdir(tmp_path)
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", "")
    yield
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    "command",
    [
        "convert model.pt out",
        "index model photos --out index",
        "search index dog",
        "predict model photo.jpg",
        "prepare captions.csv --images . --out data --detector absent.pt",
    ],
)
def test_no_command_falls_back_to_the_cpu(command, unusable_gpu, tmp_path, capsys):
    from PIL import Image

    for number in range(12):
        Image.new("RGB", (32, 32), (20 * number, 0, 0)).save(tmp_path / f"{number}.jpg")
    (tmp_path / "captions.csv").write_text("image,caption\n" + "".join(f"{n}.jpg,red {n}\n" for n in range(12)))
    assert cli.main(command.split()) == 2
    assert "JAX finds none and would use the CPU" in capsys.readouterr().err


@pytest.mark.parametrize("function", ["fit", "evaluate", "load"])
def test_python_does_not_fall_back_to_the_cpu(function, unusable_gpu):
    with pytest.raises(UserError, match="JAX finds none and would use the CPU"):
        getattr(vlp_jax, function)("pretrain")


@pytest.mark.parametrize(
    ("own", "expected"),
    [({}, "false"), ({PREALLOCATE: "true"}, "true"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, None)],
)
def test_predicting_takes_memory_on_demand_unless_the_user_says_otherwise(own, expected, monkeypatch, tmp_path):
    others = {name: value for name, value in os.environ.items() if name not in gpus._MEMORY_VARIABLES}
    monkeypatch.setattr(os, "environ", others | own)
    cli.main(["search", str(tmp_path / "absent"), "a dog"])
    assert os.environ.get(PREALLOCATE) == expected
