"""How a run takes over a workdir: the checks, the lock, the text log, and what becomes of an earlier run's results."""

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

import vlp_jax
from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.train.distributed import hosts
from vlp_jax.train.workdir import contents
from vlp_jax.train.workdir.scores import ScoreFolder

_LOGGED_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
# The files that describe a run's results, and so move with them.
_DESCRIPTIONS = (
    *(contents.TENSORBOARD, contents.WANDB, contents.STATUS),
    *(*contents.CARD_FILES, contents.CONFIG, contents.CHECKPOINTED),
)


@contextlib.contextmanager
def occupy(workdir: Path, report_files: Sequence[str]) -> Iterator[None]:
    """Hold the workdir for this run. The first process takes its lock, and copies its messages to log.txt."""
    with contextlib.ExitStack() as stack:
        hosts.once(lambda: stack.enter_context(_locked_and_logged(workdir, report_files)))
        if hosts.several():
            _require_shared(workdir)
        yield


def require_usable(workdir: Path, report_files: Sequence[str]) -> None:
    """Refuse a path at which a run cannot be saved, or would overwrite files that are not a run's."""
    if any("\udc80" <= letter <= "\udcff" for letter in str(workdir.absolute())):  # Orbax cannot save there.
        raise UserError(f"The path {workdir.absolute()} is not UTF-8. Give another --workdir, or set LC_ALL=C.UTF-8.")
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"--workdir={workdir} is a file. Name a folder.")
    paths = [workdir / name for name in (*contents.WRITTEN, *report_files)]
    clashes = [path.name for path in paths if path.exists() and path.stat().st_size]
    if clashes and not (workdir / contents.MARK).exists():
        raise UserError(f"--workdir={workdir} holds files that are not a run's ({some(clashes)}). Name a new folder.")


def set_aside_earlier_run(workdir: Path, config: Mapping[str, Any], report_files: Sequence[str]) -> None:
    """Move whatever results the workdir holds into a folder of their own, before a start at step 0."""
    results = [name for name in (*contents.RESULTS, *report_files) if _has_contents(workdir / name)]
    if not results or _is_false_start(workdir, config):
        return
    places = (workdir / contents.EARLIER / str(number) for number in itertools.count(1))
    place = next(path for path in places if not path.exists())
    place.mkdir(parents=True)
    for name in (*results, *_DESCRIPTIONS):
        if (workdir / name).exists():
            (workdir / name).rename(place / name)
    log.info(f"{workdir} has no checkpoint, so training starts afresh. The results that it held are moved to {place}.")


def _has_contents(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def _is_false_start(workdir: Path, config: Mapping[str, Any]) -> bool:
    """Return whether this same run was stopped before its first checkpoint, so that it will only repeat itself."""
    if (workdir / contents.CHECKPOINTED).exists() or not (workdir / contents.CONFIG).exists():
        return False
    if not all(entry.record.interim for entry in ScoreFolder(workdir).entries().values()):
        return False
    return files.read_json_object(workdir / contents.CONFIG) == config


def _require_shared(workdir: Path) -> None:
    """Refuse a workdir that some process does not share with the first."""

    def leave_sign() -> str:
        name = f".{uuid.uuid4().hex}"
        (workdir / name).touch()
        return name

    sign = workdir / hosts.once(leave_sign)
    seen = hosts.all_gather(sign.exists())
    hosts.once(sign.unlink)
    if not all(seen):
        raise UserError(
            f"Process {seen.index(False)} does not see the workdir of process 0. "
            "Give all of them one --workdir, on a file system that they share."
        )


@contextlib.contextmanager
def _locked_and_logged(workdir: Path, report_files: Sequence[str]) -> Iterator[None]:
    require_usable(workdir, report_files)
    if not (workdir / contents.MARK).exists():
        files.write_text(workdir / contents.MARK, "This folder is a vlp_jax workdir.\n")
    refusal = f"Another run is using {workdir}. Stop it, or give another --workdir."
    with (
        files.locked(workdir / contents.LOCK, refusal) as is_locked,
        contextlib.closing(_LogFile(workdir / contents.LOG, "a", "utf-8")) as file,
    ):
        log.addHandler(file)
        try:
            log.debug(_log_header())
            if not is_locked:
                log.warning(f"The file system of {workdir} has no locks, so a second run there would not be refused.")
            yield
        except UserError as error:
            log.debug(f"error: {error}")
            raise
        finally:
            log.removeHandler(file)


class _LogFile(logging.FileHandler):
    """A log file that ignores a full disk. The next save then fails the run, with one message."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


def _log_header() -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LOGGED_PACKAGES)
    return (
        f"\n=== {time.strftime('%Y-%m-%d %H:%M:%S')}\n"
        f"command: {shlex.join(sys.orig_argv)}\n"
        f"commit: {_commit()}\n"
        f"versions: vlp-jax {vlp_jax.__version__}, Python {sys.version.split()[0]}, {versions}\n"
        f"devices: {hosts.describe_devices()}"
    )


def _commit() -> str:
    checkout = Path(vlp_jax.__file__).parent.parent
    if (checkout / ".git").exists():
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return "unknown"
