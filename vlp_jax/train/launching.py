"""Joins the other processes of a run, if flags, SLURM or Open MPI say that there are any, and leaves them."""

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

import jax

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import Stopped, UserError, first_line
from vlp_jax.train import gpu_shares, hosts

_MEETING_SECONDS = 600
_LOST_CONTACT = re.compile(r"gloo|nccl|coordination service|CoordinationService", re.IGNORECASE)
_LOOPBACK = re.compile(r"(localhost|127\.[\d.]+|\[::1\]):")


@dataclasses.dataclass(frozen=True)
class Launch:
    processes: int
    process: int
    coordinator: str | None  # If None, JAX gets it from the scheduler.
    scheduler: str | None = None  # by JAX's name
    gpus: tuple[int, ...] | None = None  # this process's, among those that it sees; None for all


def find_launch(
    coordinator: str | None, processes: int | None, process: int | None, environment: Mapping[str, str]
) -> Launch | None:
    """From the three flags, or else the scheduler's variables. None for a run of one process."""
    if coordinator and not ((found := re.fullmatch(r"\S+:(\d+)", coordinator)) and 0 < int(found[1]) < 2**16):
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
        gpus = gpu_shares.under_mpirun(environment)
        return Launch(count, number("OMPI_COMM_WORLD_RANK"), coordinator, None if coordinator else "ompi", gpus)
    if (count := number("SLURM_STEP_NUM_TASKS")) > 1:  # Only srun sets this. A batch script itself is one process.
        gpus = gpu_shares.under_srun(environment)
        return Launch(count, number("SLURM_PROCID"), coordinator, None if coordinator else "slurm", gpus)
    if coordinator and not {"OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"} & environment.keys():
        raise UserError("--coordinator needs other processes. Add --processes and --process, or use srun or mpirun.")
    return None


@contextlib.contextmanager
def joined(launch: Launch | None, timeout: int) -> Iterator[None]:
    """Enter before JAX starts. The runtime ends this process once another has been silent for `timeout` seconds."""
    if launch is None:
        yield
        return
    log.setLevel(log.level if launch.process == 0 else logging.ERROR)
    with _own_place(launch.coordinator, launch.process) if launch.coordinator else contextlib.nullcontext():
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


@contextlib.contextmanager
def _own_place(coordinator: str, process: int) -> Iterator[None]:
    """JAX lets two jobs share a port, and ends a running job when a second process claims one of its numbers."""
    host, _, port = coordinator.rpartition(":")
    local, remedy = _LOOPBACK.match(coordinator), "Give each job its own port, and each process its own number."
    lock = files.cache_dir("launch") / f"{socket.gethostname() if local else host}-{port}-{process}".replace("/", "-")
    with files.locked(lock, f"Process {process} of --coordinator={coordinator} is running already. {remedy}"):
        if process == 0 and _is_taken(host if local else "", int(port)):
            raise UserError(f"The port of --coordinator={coordinator} is in use. Choose another.")
        yield


def _is_taken(host: str, port: int) -> bool:
    with socket.socket(socket.AF_INET6 if host.startswith("[") else socket.AF_INET) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A port that a job has just left is free.
        try:
            trial.bind((host.strip("[]"), port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def _meet(launch: Launch, timeout: int) -> None:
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
    hosts.gathered(None)  # Connects them now, before their start-ups drift apart.


def leaving(command: Callable[[], int]) -> int:
    """After a failure, ends one of several processes at once. An orderly exit would wait for all the others."""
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
