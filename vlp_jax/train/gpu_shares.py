"""Decides which of the GPUs that a process sees are its own, when srun or mpirun starts several on a node.

JAX by itself would take one GPU, even for a lone process. The results count among the visible GPUs, from 0.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.gpus import NO_GPUS

_REMEDY = "Start at most one task for a GPU, and as many on each node: under srun, with --gpus-per-task."


def under_mpirun(environment: Mapping[str, str]) -> tuple[int, ...]:
    """Returns an equal share of the machine's GPUs."""
    visible, tasks = _visible_gpus(environment), int(environment.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    rank = int(environment.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
    if visible < tasks:
        return _preselected(visible, tasks, _machines_gpus())
    return _share(visible, rank, tasks, visible // tasks)


def under_srun(environment: Mapping[str, str]) -> tuple[int, ...]:
    """Returns all the GPUs that SLURM has bound to this task, or else an equal share of the node's."""
    visible, rank = _visible_gpus(environment), int(environment.get("SLURM_LOCALID", 0))
    tasks_by_node = _tasks_by_node(environment)
    tasks = max(rank + 1, tasks_by_node[int(environment.get("SLURM_NODEID", 0))])
    binding = _binding(environment)
    asked = _gpus_per_task(environment, binding)
    on_node = len(environment["SLURM_STEP_GPUS"].split(",")) if environment.get("SLURM_STEP_GPUS") else 0

    if visible and re.fullmatch(r"single:(?!1$)\d+", binding):
        raise UserError(f"--gpu-bind={binding} gives several tasks the same GPU. {_REMEDY}")
    if visible <= asked or binding.startswith(("map_", "mask_")):
        return _all(visible)
    if binding == "closest" and visible > 1 and tasks > 1:
        raise UserError("--gpu-bind=closest may show two tasks the same GPUs. Use --gpu-bind=per_task:N or none.")
    if visible * tasks <= on_node and visible < on_node:  # It sees only a part of the node's, so it is bound.
        return _all(visible)
    if visible < tasks:
        return _preselected(visible, tasks, on_node)
    if asked and asked * tasks <= visible:
        return _share(visible, rank, tasks, asked)
    # All tasks need as many GPUs. Unless the job asked for a total, nodes have as many, and the fullest sets the share.
    sharing = tasks if "SLURM_GPUS" in environment else max(tasks, *tasks_by_node)
    return _share(visible, rank, tasks, max(1, visible // sharing))


def _all(visible: int) -> tuple[int, ...]:
    return tuple(range(max(1, visible)))  # JAX wants one even where there is none.


def _share(visible: int, rank: int, tasks: int, share: int) -> tuple[int, ...]:
    if rank == 0 and share * tasks < visible:
        log.warning(f"{visible - share * tasks} of this node's {visible} GPUs stay idle, since all tasks get as many.")
    return tuple(range(rank * share, (rank + 1) * share))


def _preselected(visible: int, tasks: int, on_node: int) -> tuple[int, ...]:
    """Returns all that a task sees, if that is fewer GPUs than there are tasks: a wrapper has chosen them for it."""
    is_enough = visible * tasks <= on_node
    may_be_own = visible == 1 and on_node <= 1  # Where a task is confined to one GPU, the node's are not known.
    if not is_enough and not may_be_own:
        raise UserError(f"The {tasks} tasks on this node would have to share GPUs. {_REMEDY}")
    return _all(visible)


def _visible_gpus(environment: Mapping[str, str]) -> int:
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed in NO_GPUS or environment.get("JAX_PLATFORMS") == "cpu":
        return 0
    return len(listed.split(",")) if listed else _machines_gpus()


def _machines_gpus() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _tasks_by_node(environment: Mapping[str, str]) -> list[int]:
    """Reads a list such as 2(x3),1. Without one, the tasks are taken to be spread evenly."""
    listed = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE", "")
    counts = []
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        counts += [int(tasks)] * int(repeats or 1)
    total = int(environment["SLURM_STEP_NUM_TASKS"])
    if sum(counts) == total:
        return counts
    nodes = int(environment.get("SLURM_STEP_NUM_NODES", 1))
    return [-(-total // nodes)] * nodes


def _binding(environment: Mapping[str, str]) -> str:
    """Returns the value of --gpu-bind, which newer releases of SLURM pass on as a part of --tres-bind."""
    found = re.search(r"gpu:([^+;]+)", environment.get("SLURM_TRES_BIND", ""))
    binding = environment.get("SLURM_GPU_BIND") or (found[1] if found else "")
    return binding.removeprefix("verbose,")


def _gpus_per_task(environment: Mapping[str, str], binding: str) -> int:
    """Returns how many GPUs were asked for each task, or 0."""
    if binding.startswith("single:"):
        return 1
    found = (
        re.fullmatch(r"per_task:(\d+)", binding)
        or re.search(r"(\d+)$", environment.get("SLURM_GPUS_PER_TASK", ""))
        or re.search(r"gpu(?::[^,:=]+)?[:=](\d+)(?:,|$)", environment.get("SLURM_TRES_PER_TASK", ""))
    )
    return int(found[1]) if found else 0
