"""A workdir's checkpoints on the disk: how they are saved, found and read."""

import contextlib
import dataclasses
import itertools
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.streams import Cursor, Position
from vlp_jax.errors import UserError, first_line
from vlp_jax.train.checkpoint import checksums
from vlp_jax.train.checkpoint.best import Best
from vlp_jax.train.checkpoint.start_file import StartFile
from vlp_jax.train.distributed import hosts
from vlp_jax.train.settings import KeepSettings
from vlp_jax.train.step import State
from vlp_jax.train.workdir.contents import CHECKPOINTED, CHECKPOINTS, WRITTEN
from vlp_jax.weights.tables import Weights

_DRAFT, _DOOMED = ".draft", ".old"  # the suffixes of a checkpoint that is being written, and being deleted
_LEFTOVER = re.compile(r"\d+\.(draft|old|.*orbax-checkpoint-tmp).*")
_SLOWEST_SAVE_SECONDS = 3600


@dataclasses.dataclass(frozen=True)
class Progress:
    """The state that a run keeps on the host, which a checkpoint's record holds."""

    position: Position
    best: Best | None
    settings: dict[str, Any]  # those that a resumed run must share
    data: dict[str, Any]  # likewise, by source
    unscored: bool = False  # whether this step's evaluation is still to come
    start: StartFile | None = None  # Without one, each checkpoint holds the whole model.

    @property
    def frozen(self) -> Sequence[str]:
        """The paths of the parameters that checkpoints leave out."""
        return self.start.frozen if self.start else ()


@dataclasses.dataclass(frozen=True)
class MinedTable:
    """The table that was mined for one epoch of a source, such as its hard negatives."""

    epoch: int
    table: np.ndarray


class Saver:
    """A writer of checkpoints in the background, which keeps the last few, the best and the milestones.

    Every process writes its own arrays into a draft. The first then adds the checksums and renames the draft, and only
    then deletes older checkpoints.
    """

    def __init__(self, workdir: Path, keep: KeepSettings, saved: int) -> None:
        self.step = saved  # of the latest save that was begun
        self._workdir = workdir.resolve()
        self._keep = keep
        self._record: dict[str, Any] = {}
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        options = ocp.AsyncOptions(timeout_secs=_SLOWEST_SAVE_SECONDS)
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler(), async_options=options)
        hosts.once(lambda: self._sweep(warn=True))

    def save(self, state: State, progress: Progress, mined: Mapping[str, MinedTable]) -> None:
        """Begin a checkpoint, and return once `state` is copied off the devices.

        If this step is saved already, only `progress` is written again.
        """
        self.wait()
        is_new = progress.position.step != self.step
        self.step = progress.position.step
        listed = {name: [entry.epoch, entry.table.shape, entry.table.dtype.str] for name, entry in mined.items()}
        self._record = dataclasses.asdict(progress) | {"mined": listed}
        with self._explained():
            if is_new:
                params = {path: state.params[path] for path in sorted(state.params.keys() - set(progress.frozen))}
                items: dict[str, Any] = {"params": params, "optimizer": state._replace(params={}, fixed={})}
                if mined:
                    items["mined"] = {name: entry.table for name, entry in mined.items()}
                arguments = ocp.args.Composite(**{name: ocp.args.StandardSave(tree) for name, tree in items.items()})
                self._orbax.save(self._folder.with_suffix(_DRAFT), args=arguments)
                self._pending = self._thread.submit(self._commit)
            elif hosts.is_first():
                self._write_checksums_and_flush(self._folder)
                self._prune()

    def check(self) -> None:
        """Raise the error of the save in the background, if that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the save in the background, and raise its error if it fails."""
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
        """Wait for all processes' arrays, and then turn the draft into a checkpoint."""
        self._orbax.wait_until_finished()
        if not hosts.is_first():
            return
        draft = self._folder.with_suffix(_DRAFT)
        self._write_checksums_and_flush(draft)
        draft.rename(self._folder)
        files.flush(self._folder.parent)
        (self._workdir / CHECKPOINTED).touch()
        self._prune()

    def _write_checksums_and_flush(self, folder: Path) -> None:
        """Write the record, and flush the checkpoint to the disk with the logs and the card, which a resume needs."""
        checksums.write_record(folder, self._record)
        run_files = [self._workdir / name for name in WRITTEN if (self._workdir / name).is_file()]
        for path in (*folder.rglob("*"), folder, *run_files):
            files.flush(path)

    def _prune(self) -> None:
        """Delete the checkpoints that `config.keep` does not keep."""
        best = self._record["best"]
        best_steps = (best["step"], *best["former"]) if best else ()
        for step in saved_steps(self._workdir)[: -self._keep.last]:
            is_milestone = self._keep.every and step % self._keep.every == 0
            if step not in best_steps and not is_milestone:
                folder = folder_of(self._workdir, step)
                shutil.rmtree(folder.rename(folder.with_suffix(_DOOMED)), ignore_errors=True)

    def _sweep(self, *, warn: bool) -> None:
        """Delete what interrupted saves and deletions have left."""
        for path in (self._workdir / CHECKPOINTS).glob("*"):
            if _LEFTOVER.fullmatch(path.name):
                if warn and path.suffix != _DOOMED:
                    log.warning(f"{path} is a half-written checkpoint. It is passed over, and deleted.")
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn a failure to save into one message with its remedy."""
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
            last = max(saved_steps(self._workdir), default=0)
            goes_on = f"continues after step {last}" if last else "starts again"
            raise UserError(
                f"Saving {self._folder} failed ({cause}). Check {others}the free space, the quota and config.keep. "
                f"The same command then {goes_on}."
            ) from error


def folder_of(workdir: Path, step: int) -> Path:
    return workdir / CHECKPOINTS / str(step)


def saved_steps(workdir: Path) -> list[int]:
    """Return the steps of the finished checkpoints, in ascending order.

    One that is being written or deleted, or is known to be damaged, has a suffix on its name and is left out.
    """
    return sorted(int(path.name) for path in (workdir / CHECKPOINTS).glob("*") if path.name.isdecimal())


def find_step(workdir: Path, which: str) -> int:
    """Return the step that "last", "best" or a number stands for, once its own weights are found to be whole.

    Step 0 is the starting model, if the run has stored that. Its file is checked when it is read.
    """
    steps = saved_steps(workdir)
    if not steps:
        raise UserError(f"{workdir} has no checkpoint yet. Train first, or name another workdir.")
    if which == "last":
        return last_whole_step(workdir, "params")
    if which == "best":
        best = latest_progress(workdir).best
        if best:
            which = str(best.step)
    if which == "0" and latest_progress(workdir).start:
        return 0
    if not which.isdecimal() or int(which) not in steps:
        raise UserError(f"{workdir} has no checkpoint {which}. Use @last, or a step: {', '.join(map(str, steps))}.")
    checksums.verify(folder_of(workdir, int(which)), "params")
    return int(which)


def best_step(workdir: Path) -> int | None:
    """Return the step of the best checkpoint, or None if that is damaged or gone."""
    try:
        return find_step(workdir, "best")
    except UserError as error:
        log.warning(f"{error} Trying the last checkpoint in place of the best.")
        return None


def last_whole_step(workdir: Path, item: str = "") -> int:
    """Return the step of the last undamaged checkpoint, or 0 if none was saved.

    With `item`, only that part of the checkpoint has to be whole.
    """
    steps = saved_steps(workdir)
    for step in reversed(steps):
        try:
            checksums.verify(folder_of(workdir, step), item)
            return step
        except checksums.DamagedError as error:
            log.warning(f"{error.finding}, and is passed over.")
    if steps:  # Starting again would throw away the logs, and weights that a copy may yet restore.
        salvage = "" if item else f" If only the optimiser's state is damaged, add --config.init={workdir}."
        raise UserError(
            f"No checkpoint in {workdir / CHECKPOINTS} is whole. Restore that folder from a copy, or train again "
            f"in a new --workdir.{salvage}"
        )
    return 0


def whole_steps(workdir: Path, steps: Iterable[int]) -> list[int]:
    """Return those of `steps` whose weights are saved and whole, in ascending order."""
    whole = []
    for step in sorted(set(steps) & set(saved_steps(workdir))):
        with contextlib.suppress(checksums.DamagedError):
            checksums.verify(folder_of(workdir, step), "params")
            whole.append(step)
    return whole


def require_mounted(workdir: Path) -> None:
    """Refuse a workdir whose checkpoints seem to lie on a disk that is not mounted, rather than start it again."""
    folder = workdir / CHECKPOINTS
    if folder.is_symlink() and not folder.exists():
        raise UserError(
            f"{folder} is a link to {folder.readlink()}, which does not exist. "
            "Mount that disk, or remove the link to start the run again."
        )
    if folder.is_dir() and not any(folder.iterdir()) and (workdir / CHECKPOINTED).exists():
        raise UserError(
            f"{folder} is empty, although this run has saved checkpoints. "
            "Mount the disk that holds them, or remove the empty folder to start the run again."
        )


def set_aside_after(workdir: Path, step: int) -> None:
    """Rename the damaged checkpoints after `step`, so that their steps can be saved again. Nothing is deleted."""
    damaged = [folder_of(workdir, saved) for saved in saved_steps(workdir) if saved > step]
    for folder in damaged:
        places = (folder.with_suffix(f".damaged{number or ''}") for number in itertools.count())
        place = next(path for path in places if not path.exists())
        folder.rename(place)
        log.info(f"Moved it to {place}, which may be deleted.")


def read_progress(workdir: Path, step: int) -> Progress:
    fields = checksums.read_record(folder_of(workdir, step))
    position = Position(step, {name: Cursor(*cursor) for name, cursor in fields["position"]["cursors"].items()})
    best = Best(**fields["best"]) if fields["best"] else None
    start = StartFile(**fields["start"]) if fields.get("start") else None
    return Progress(position, best, fields["settings"], fields["data"], fields["unscored"], start)


def latest_progress(workdir: Path) -> Progress:
    """Return the progress in the last whole record of a workdir that has checkpoints."""
    return read_progress(workdir, last_whole_step(workdir, checksums.RECORD))


def read_state(workdir: Path, step: int, like: State) -> State:
    """Read a training state. `like` gives its shapes, types and shardings, which need not be the saved shardings."""
    rest = _restore(workdir, step, "optimizer", like._replace(params={}, fixed={}))
    return rest._replace(params=_restore(workdir, step, "params", like.params))


def read_weights(workdir: Path, step: int, shapes: dict[str, jax.ShapeDtypeStruct]) -> Weights:
    """Return the model of a step, on the host: with its frozen parameters, and its share of the starting weights."""
    saved = (read_progress(workdir, step) if step else latest_progress(workdir)).start
    if saved is None:
        return read_params(workdir, step, shapes)
    start = saved.read(workdir, shapes)
    if not step:
        return start
    trained = read_params(workdir, step, {path: shapes[path] for path in shapes if path not in saved.frozen})
    return start | saved.averaged(start, trained)


def read_params(workdir: Path, step: int, shapes: dict[str, jax.ShapeDtypeStruct]) -> Weights:
    """Read the parameters that a checkpoint itself holds, whose shapes are given, into the host's memory."""
    return _restore(workdir, step, "params", {path: np.empty(s.shape, s.dtype) for path, s in shapes.items()})


def read_mined(workdir: Path, step: int) -> dict[str, MinedTable]:
    """Read a checkpoint's mined tables, by source."""
    listed = checksums.read_record(folder_of(workdir, step))["mined"]
    like = {name: np.empty(shape, dtype) for name, (_, shape, dtype) in listed.items()}
    tables = _restore(workdir, step, "mined", like) if like else {}
    return {name: MinedTable(listed[name][0], table) for name, table in tables.items()}


def _restore(workdir: Path, step: int, item: str, like: Any) -> Any:
    folder = folder_of(workdir.resolve(), step)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder / item, like)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises the bare class for unreadable arrays.
        raise UserError(
            f"The checkpoint {folder} is whole, but cannot be read ({first_line(error)}). "
            "Check the file system, and that the workdir's model.json is its own."
        ) from error


def quieten_libraries() -> None:
    """Silence Orbax's libraries, for a command. After a failed save they print a traceback for each array."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _report_unraisable


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":  # A write that ends after Orbax has given up.
        sys.__unraisablehook__(unraisable)
