"""Writes checkpoints in the background, and keeps the last few, the best and the milestones."""

import contextlib
import dataclasses
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError, first_line
from vlp_jax.train.checkpoint import checksums
from vlp_jax.train.checkpoint.reading import FOLDER, Mined, Progress, folder_of, saved_steps
from vlp_jax.train.distributed import hosts
from vlp_jax.train.names import CHECKPOINTED, WRITTEN
from vlp_jax.train.settings import KeepSettings
from vlp_jax.train.step import State

_DRAFT, _DOOMED = ".draft", ".old"
_LEFTOVER = re.compile(r"\d+\.(draft|old|.*orbax-checkpoint-tmp).*")
_SLOWEST_SAVE_SECONDS = 3600


class Saver:
    """Every process writes its own arrays into a draft. The first then seals it, names it, and only then deletes."""

    def __init__(self, workdir: Path, keep: KeepSettings, saved: int) -> None:
        self._workdir, self._keep, self.step = workdir.resolve(), keep, saved  # the latest that was begun
        self._record: dict[str, Any] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        options = ocp.AsyncOptions(timeout_secs=_SLOWEST_SAVE_SECONDS)
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        hosts.once(self._sweep)

    def save(self, state: State, progress: Progress, mined: Mapping[str, Mined]) -> None:
        """Returns once `state` is copied off the devices. Of a step that is saved, only `progress` is written again."""
        self.wait()
        tables = {name: [one.epoch, one.table.shape, one.table.dtype.str] for name, one in mined.items()}
        record, again = dataclasses.asdict(progress) | {"mined": tables}, progress.position.step == self.step
        self.step, self._record = progress.position.step, record
        with self._explained():
            if not again:
                items = {"params": state.params, "optimizer": state._replace(params={}, fixed={})}
                items |= {"mined": {name: one.table for name, one in mined.items()}} if mined else {}
                arguments = ocp.args.Composite(**{name: ocp.args.StandardSave(tree) for name, tree in items.items()})
                self._orbax.save(self._folder.with_suffix(_DRAFT), args=arguments)
                self._pending = self._thread.submit(self._commit)
            elif hosts.is_first():
                self._seal(self._folder)
                self._prune()

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        with self._explained():
            if pending:
                pending.result()

    def close(self) -> None:
        with contextlib.closing(self._orbax), self._thread:
            self.wait()

    @property
    def _folder(self) -> Path:
        return folder_of(self._workdir, self.step)

    def _commit(self) -> None:
        self._orbax.wait_until_finished()
        if not hosts.is_first():
            return
        draft = self._folder.with_suffix(_DRAFT)
        self._seal(draft)
        draft.rename(self._folder)
        files.flush(self._folder.parent)
        (self._workdir / CHECKPOINTED).touch()
        self._prune()

    def _seal(self, folder: Path) -> None:
        """And puts it on the disk, with the log and the model's description, which a resumed run needs too."""
        checksums.write_record(folder, self._record)
        for path in (*folder.rglob("*"), folder, *filter(Path.is_file, map(self._workdir.joinpath, WRITTEN))):
            files.flush(path)

    def _prune(self) -> None:
        steps, best = saved_steps(self._workdir), self._record["best"]
        chosen = (best["step"], *best["former"]) if best else ()
        for step in steps[: -self._keep.last]:
            if step not in chosen and not (self._keep.every and step % self._keep.every == 0):
                folder = folder_of(self._workdir, step)
                shutil.rmtree(folder.rename(folder.with_suffix(_DOOMED)), ignore_errors=True)

    def _sweep(self, warn: bool = True) -> None:
        for path in (self._workdir / FOLDER).glob("*"):
            if _LEFTOVER.fullmatch(path.name):
                if warn and path.suffix != _DOOMED:
                    log.warning(f"{path} is a half-written checkpoint. It is passed over, and deleted.")
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # TensorStore's errors have no class of their own.
            if hosts.is_first():
                self._sweep(warn=False)
            code = re.search(r"(?:os_error_code='|OS error |\[Errno )(\d+)", str(error))
            cause = os.strerror(int(code[1])) if code else first_line(error)
            others = "the other processes' output, " if hosts.several() and not code else ""
            kept = max(saved_steps(self._workdir), default=0)
            raise UserError(
                f"Saving {self._folder} failed ({cause}). Check {others}the free space, the quota and config.keep. "
                f"The same command then {_going_on(kept)}."
            ) from error


def quieten_libraries() -> None:
    """For a command. After a failed save they print a traceback for each array, which buries the one message."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report


def _report(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":  # A write that ends after Orbax has given up.
        sys.__unraisablehook__(unraisable)


def _going_on(kept: int) -> str:
    return f"continues after step {kept}" if kept else "starts again"
