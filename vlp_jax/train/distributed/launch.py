"""How the processes of a run find each other, by flags, SLURM or Open MPI, and which GPUs each of them takes.

Under a scheduler, JAX by itself would take one GPU for each process, even for a lone one, so the shares are set here.
A duplicate process number is refused if both processes share a machine or `$VLP_JAX_CACHE`. Under SLURM, the GPUs that
a task uses depend on what the job has:

- `--gpus-per-task`, or `--gpu-bind` with `per_task`, `single:1`, `map_gpu` or `mask_gpu`: All GPUs that are bound to
  it.
- Nodes with different numbers of tasks: As many GPUs as a task of the fullest node, with a warning about idle ones.
  With `--gpus`, it uses an equal share of its own node's.
- More tasks than GPUs on a node, or `--gpu-bind=closest` with several GPUs for a task: Nothing. The job is refused,
  since two tasks could get the same GPU.
"""

import contextlib
import dataclasses
import errno
import logging
import os
import re
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import Stopped, UserError, first_line
from vlp_jax.gpus import NO_GPUS
from vlp_jax.train.distributed import hosts

_MEETING_SECONDS = 600
_LOST_CONTACT = re.compile(r"gloo|nccl|coordination service|CoordinationService", re.IGNORECASE)
_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[::1\]):")
_SHARING_REMEDY = "Start at most one task for a GPU, and as many on each node: under srun, with --gpus-per-task."


@dataclasses.dataclass(frozen=True)
class Launch:
    """This process's place in a run of several processes."""

    processes: int
    process: int
    coordinator: str | None  # If None, JAX gets it from the scheduler.
    scheduler: str | None = None  # by JAX's name
    gpus: tuple[int, ...] | None = None  # this process's, among those that it sees; None for all


def find_launch(
    coordinator: str | None, processes: int | None, process: int | None, environment: Mapping[str, str]
) -> Launch | None:
    """Return the launch that the three flags or else the scheduler's variables describe, or None for one process."""
    if coordinator and not _is_address(coordinator):
        raise UserError(f"--coordinator={coordinator} is not HOST:PORT. Give process 0's host and a free port on it.")
    if processes is not None or process is not None:
        if processes == 1 and not process:
            return None
        if processes is None or process is None or not coordinator or not 0 <= process < processes:
            raise UserError("Give --coordinator=HOST:PORT, --processes=N and --process=0 to N-1 together.")
        return Launch(processes, process, coordinator)

    def number(name: str) -> int:
        return int(environment.get(name, 0))

    if (count := number("OMPI_COMM_WORLD_SIZE")) > 1:  # First, since mpirun may run inside a SLURM job.
        if not coordinator and "OMPI_MCA_orte_hnp_uri" not in environment:
            raise UserError("Open MPI 5 does not say where rank 0 runs. Give --coordinator=HOST:PORT of its host.")
        gpus = gpus_under_mpirun(environment)
        return Launch(count, number("OMPI_COMM_WORLD_RANK"), coordinator, None if coordinator else "ompi", gpus)
    if (count := number("SLURM_STEP_NUM_TASKS")) > 1:  # Only srun sets this. A batch script itself is one process.
        gpus = gpus_under_srun(environment)
        return Launch(count, number("SLURM_PROCID"), coordinator, None if coordinator else "slurm", gpus)
    if coordinator and not {"OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"} & environment.keys():
        raise UserError("--coordinator needs other processes. Add --processes and --process, or use srun or mpirun.")
    return None


@contextlib.contextmanager
def joined(launch: Launch | None, timeout: int) -> Iterator[None]:
    """Connect to the other processes, before JAX starts.

    The runtime ends this process once another has been silent for `timeout` seconds.
    """
    if launch is None:
        yield
        return
    if launch.process != 0:
        log.setLevel(logging.ERROR)
    with _reserved(launch.coordinator, launch.process) if launch.coordinator else contextlib.nullcontext():
        _meet(launch, timeout)
        try:
            yield
        except Stopped:
            jax.distributed.shutdown()  # All stop together, so this is no failure.
            raise
        except (RuntimeError, ValueError) as error:
            if not _LOST_CONTACT.search(str(error)):
                raise
            raise UserError(
                f"Process {launch.process} lost contact with another ({first_line(error)}). "
                "See that one's output, then start all again: the run continues from its last checkpoint."
            ) from error


def exit_on_failure(command: Callable[[], int]) -> int:
    """Run `command`. If it fails in one of several processes, exit at once: an orderly exit waits for the others."""
    try:
        status = command()
    except Exception:
        if not jax.distributed.is_initialized():
            raise
        traceback.print_exc()
        status = 1
    if status and jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


@contextlib.contextmanager
def _reserved(coordinator: str, process: int) -> Iterator[None]:
    """Reserve this process's number and the coordinator's port.

    JAX lets two jobs share a port, and ends a running job when a second process claims one of its numbers.
    """
    host, _, port = coordinator.rpartition(":")
    local = _LOOPBACK.match(coordinator)
    remedy = "Give each job its own port, and each process its own number."
    lock = files.cache_dir("launch") / f"{socket.gethostname() if local else host}-{port}-{process}".replace("/", "-")
    with files.locked(lock, f"Process {process} of --coordinator={coordinator} is running already. {remedy}"):
        if process == 0 and _is_taken(host if local else "", int(port)):
            raise UserError(f"The port of --coordinator={coordinator} is in use. Choose another.")
        yield


def _is_address(text: str) -> bool:
    match = re.fullmatch(r"\S+:(\d+)", text)
    return match is not None and 0 < int(match[1]) < 2**16


def _is_taken(host: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if host.startswith("[") else socket.AF_INET) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A port that a job has just left is free.
        try:
            trial.bind((host.strip("[]"), port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def _meet(launch: Launch, timeout: int) -> None:
    """Wait for the other processes, and check that all have as many devices."""
    jax.config.update("jax_enable_preemption_service", False)  # It would take SIGTERM for itself.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own would not run until the wait is over.
    try:
        log.info(f"Waiting for {launch.processes - 1} more process(es).")
        jax.distributed.initialize(
            launch.coordinator,
            launch.processes,
            launch.process,
            launch.gpus,
            launch.scheduler or "deactivate",  # Detection would ask cloud metadata servers.
            initialization_timeout=_MEETING_SECONDS,
            heartbeat_timeout_seconds=timeout,
            coordinator_bind_address=launch.coordinator if _LOOPBACK.match(launch.coordinator or "") else None,
        )
    finally:
        signal.signal(signal.SIGINT, handler)
    if jax.device_count() != launch.processes * jax.local_device_count():
        raise UserError(
            "The processes have different numbers of devices. Give each as many: under srun, with --ntasks-per-node "
            "or --gpus-per-task."
        )
    hosts.all_gather(None)  # Connects them now, before their start-ups drift apart.


def gpus_under_mpirun(environment: Mapping[str, str]) -> tuple[int, ...]:
    """Return this rank's equal share of the machine's GPUs."""
    visible = _visible_gpus(environment)
    tasks = int(environment.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    rank = int(environment.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
    if visible < tasks:
        return _preselected(visible, tasks, _machines_gpus())
    return _share(visible, rank, tasks, visible // tasks)


def gpus_under_srun(environment: Mapping[str, str]) -> tuple[int, ...]:
    """Return all the GPUs that SLURM has bound to this task, or else an equal share of the node's."""
    visible = _visible_gpus(environment)
    rank = int(environment.get("SLURM_LOCALID", 0))
    tasks_by_node = _tasks_by_node(environment)
    tasks = max(rank + 1, tasks_by_node[int(environment.get("SLURM_NODEID", 0))])
    binding = _binding(environment)
    asked = _gpus_per_task(environment, binding)
    on_node = len(environment["SLURM_STEP_GPUS"].split(",")) if environment.get("SLURM_STEP_GPUS") else 0

    if visible and re.fullmatch(r"single:(?!1$)\d+", binding):
        raise UserError(f"--gpu-bind={binding} gives several tasks the same GPU. {_SHARING_REMEDY}")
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
    """Return all that a task sees, if that is fewer GPUs than there are tasks: a wrapper has chosen them for it."""
    is_enough = visible * tasks <= on_node
    may_be_own = visible == 1 and on_node <= 1  # Where a task is confined to one GPU, the node's are not known.
    if not is_enough and not may_be_own:
        raise UserError(f"The {tasks} tasks on this node would have to share GPUs. {_SHARING_REMEDY}")
    return _all(visible)


def _visible_gpus(environment: Mapping[str, str]) -> int:
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed in NO_GPUS or environment.get("JAX_PLATFORMS") == "cpu":
        return 0
    return len(listed.split(",")) if listed else _machines_gpus()


def _machines_gpus() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _tasks_by_node(environment: Mapping[str, str]) -> list[int]:
    """Read a list such as 2(x3),1. Without one, the tasks are taken to be spread evenly."""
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
    """Return the value of --gpu-bind, which newer releases of SLURM pass on as a part of --tres-bind."""
    match = re.search(r"gpu:([^+;]+)", environment.get("SLURM_TRES_BIND", ""))
    binding = environment.get("SLURM_GPU_BIND") or (match[1] if match else "")
    return binding.removeprefix("verbose,")


def _gpus_per_task(environment: Mapping[str, str], binding: str) -> int:
    """Return how many GPUs were asked for each task, or 0."""
    if binding.startswith("single:"):
        return 1
    match = (
        re.fullmatch(r"per_task:(\d+)", binding)
        or re.search(r"(\d+)$", environment.get("SLURM_GPUS_PER_TASK", ""))
        or re.search(r"gpu(?::[^,:=]+)?[:=](\d+)(?:,|$)", environment.get("SLURM_TRES_PER_TASK", ""))
    )
    return int(match[1]) if match else 0
