"""A run's folder: who may use it, its text log, and what becomes of an earlier run's results."""

import contextlib
import importlib.metadata
import itertools
import logging
import shlex
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

import vlp_jax
from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.train import names
from vlp_jax.train.distributed import hosts
from vlp_jax.train.results import ScoreFolder

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


class _LogFile(logging.FileHandler):
    """On a full disk the next save fails the run, with one message. Messages still reach the terminal."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@contextlib.contextmanager
def occupy(workdir: Path, report_files: Sequence[str]) -> Iterator[None]:
    """The first process holds the workdir for this run, and copies its messages to the log."""
    with contextlib.ExitStack() as stack:
        hosts.once(lambda: stack.enter_context(_held(workdir, report_files)))
        if hosts.several():
            _require_shared(workdir)
        yield


def require_usable(workdir: Path, report_files: Sequence[str]) -> None:
    if any("\udc80" <= letter <= "\udcff" for letter in str(workdir.absolute())):  # Orbax cannot save there.
        raise UserError(f"The path {workdir.absolute()} is not UTF-8. Give another --workdir, or set LC_ALL=C.UTF-8.")
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"--workdir={workdir} is a file. Name a folder.")
    ours = map(workdir.joinpath, (*names.WRITTEN, *report_files))
    clashes = [path.name for path in ours if path.exists() and path.stat().st_size]
    if clashes and not (workdir / names.MARK).exists():
        raise UserError(f"--workdir={workdir} holds files that are not a run's ({some(clashes)}). Name a new folder.")


def set_aside_earlier_run(workdir: Path, config: Mapping[str, Any], report_files: Sequence[str]) -> None:
    """Before a start at step 0, move whatever results the workdir holds into a folder of their own."""
    results = [path for path in map(workdir.joinpath, (*names.RESULTS, *report_files)) if _has_contents(path)]
    if not results or _is_false_start(workdir, config):
        return
    places = (workdir / names.EARLIER / str(number) for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    place.mkdir(parents=True)
    described_by = (names.TENSORBOARD, names.WANDB, names.STATUS, *names.CARD_FILES, names.CONFIG, names.CHECKPOINTED)
    for path in (*results, *filter(Path.exists, map(workdir.joinpath, described_by))):
        path.rename(place / path.name)
    log.info(f"{workdir} has no checkpoint, so training starts afresh. The results that it held are moved to {place}.")


def _has_contents(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def _is_false_start(workdir: Path, config: Mapping[str, Any]) -> bool:
    """Return whether this same run was stopped before its first checkpoint, so that it will only repeat itself."""
    if (workdir / names.CHECKPOINTED).exists() or not (workdir / names.CONFIG).exists():
        return False
    if not all(entry.record.interim for entry in ScoreFolder(workdir).entries().values()):
        return False
    return files.read_json_object(workdir / names.CONFIG) == config


@contextlib.contextmanager
def _held(workdir: Path, report_files: Sequence[str]) -> Iterator[None]:
    require_usable(workdir, report_files)
    if not (workdir / names.MARK).exists():
        files.write_text(workdir / names.MARK, "This folder is a vlp_jax workdir.\n")
    refusal = f"Another run is using {workdir}. Stop it, or give another --workdir."
    with (
        files.locked(workdir / names.LOCK, refusal) as held,
        contextlib.closing(_LogFile(workdir / names.LOG, "a", "utf-8")) as file,
    ):
        log.addHandler(file)
        try:
            log.debug(_start_record())
            if not held:
                log.warning(f"The file system of {workdir} has no locks, so a second run there would not be refused.")
            yield
        except UserError as error:
            log.debug(f"error: {error}")
            raise
        finally:
            log.removeHandler(file)


def _require_shared(workdir: Path) -> None:
    def leave_sign() -> str:
        (workdir / (name := f".{uuid.uuid4().hex}")).touch()
        return name

    sign = workdir / hosts.once(leave_sign)
    seen = hosts.gathered(sign.exists())
    hosts.once(sign.unlink)
    if not all(seen):
        raise UserError(
            f"Process {seen.index(False)} does not see the workdir of process 0. "
            "Give all of them one --workdir, on a file system that they share."
        )


def _start_record() -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    return (
        f"\n=== {time.strftime('%Y-%m-%d %H:%M:%S')}\n"
        f"command: {shlex.join(sys.orig_argv)}\n"
        f"commit: {_commit()}\n"
        f"versions: vlp-jax {vlp_jax.__version__}, Python {sys.version.split()[0]}, {versions}\n"
        f"devices: {devices_in_words()}"
    )


def devices_in_words() -> str:
    processes = f" in {jax.process_count()} processes" * hosts.several()
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{processes}"


def _commit() -> str:
    checkout = Path(vlp_jax.__file__).parent.parent
    if (checkout / ".git").exists():
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return "unknown"
