"""A run's folder: who may use it, its text log, and whether a run may continue in it."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import logging
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import jax

import vlp_jax
from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.mixing import Source
from vlp_jax.errors import UserError, some
from vlp_jax.train.config import flatten
from vlp_jax.train.settings import Settings
from vlp_jax.weights.tables import Weights

LOG, CONFIG, SCORES, PREDICTIONS = "log.txt", "config.json", "eval.json", "predictions"
_LOCK, _MARK, _FIXED = ".lock", ".vlp_jax", "fixed_weights"
_WRITTEN = (
    *(LOG, CONFIG, SCORES, PREDICTIONS, "metrics.jsonl", "eval_logs.json"),
    *("model.json", "vocab.txt", "tokenizer_config.json", "vocab.json", "merges.txt", "checkpoints"),
)
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
# Settings that do not change what a step does to the weights, apart from stretching the schedule.
_MAY_CHANGE = re.compile(
    r"steps|epochs|(log|eval|checkpoint)_every(_epochs)?|eval_split|final_\w+|(keep|best|stability|rerank|decoding)\..*"
    r"|eval_\w+_file|data\.(workers|annotations|(.*\.)?path)|teacher\.model"
)


@contextlib.contextmanager
def occupy(workdir: Path) -> Iterator[None]:
    """Holds the workdir for this run, and copies messages to its log. The lock dies with its process."""
    if workdir.exists() and not workdir.is_dir():
        raise UserError(f"--workdir={workdir} is a file. Name a folder.")
    if not (workdir / _MARK).exists():
        if clashes := [name for name in _WRITTEN if (workdir / name).exists() and (workdir / name).stat().st_size]:
            raise UserError(
                f"--workdir={workdir} holds files that are not a run's ({some(clashes)}). Name a new folder."
            )
        files.write_text(workdir / _MARK, "This folder is a vlp_jax workdir.\n")
    lock = filelock.FileLock(workdir / _LOCK)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise UserError(f"Another run is using {workdir}. Stop it, or give another --workdir.") from error
    handler = logging.FileHandler(workdir / LOG, encoding="utf-8")
    log.addHandler(handler)
    try:
        log.debug(_start_record())
        yield
    except UserError as error:
        log.debug(f"error: {error}")
        raise
    finally:
        log.removeHandler(handler)
        handler.close()
        lock.release()


def fixed_settings(settings: Settings) -> dict[str, Any]:
    """The settings that a resumed run must share, by dotted key."""
    return {k: v for k, v in flatten(settings.model_dump(mode="json")).items() if not _MAY_CHANGE.fullmatch(k)}


def describe_data(sources: Sequence[Source], fixed: Weights) -> dict[str, Any]:
    """What a cursor points into, and the weights that training reads but checkpoints do not hold."""
    digest = hashlib.sha256()
    for path in sorted(fixed):
        digest.update(fixed[path].tobytes())
    tasks = {s.name: {"fingerprint": s.task.fingerprint, "shape": dataclasses.asdict(s.task.shape)} for s in sources}
    return tasks | {_FIXED: digest.hexdigest()}


def check_same_settings(workdir: Path, saved: Mapping[str, Any], settings: Settings) -> None:
    # A setting that the saved run lacks came with a later release, and its default is how that run behaved.
    defaults = fixed_settings(type(settings)(recipe=settings.recipe))
    before, now = defaults | dict(saved), defaults | fixed_settings(settings)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    _refuse(workdir, [f"config.{k} was {before.get(k, 'unset')} and is now {now.get(k, 'unset')}" for k in changed])


def check_same_data(workdir: Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changed = [name for name in now if saved.get(name) != now[name]]
    if _FIXED in changed:  # That changes the packs too, which would only confuse.
        _refuse(workdir, ["the teacher's weights have changed"])
    _refuse(workdir, [f"the data of {name} has changed" for name in changed])


def _refuse(workdir: Path, changes: Sequence[str]) -> None:
    if changes:
        raise UserError(
            f"{workdir} holds a different run: {some(changes, 3)}. Repeat its settings to continue it, or give "
            f"another --workdir (with --config.init={workdir} to start from its weights)."
        )


def _start_record() -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    return (
        f"\n=== {time.strftime('%Y-%m-%d %H:%M:%S')}\n"
        f"command: {shlex.join(sys.orig_argv)}\n"
        f"commit: {_commit()}\n"
        f"versions: vlp-jax {vlp_jax.__version__}, Python {sys.version.split()[0]}, {versions}\n"
        f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}"
    )


def _commit() -> str:
    checkout = Path(vlp_jax.__file__).parent.parent
    if (checkout / ".git").exists():
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    return "unknown"
