"""Finds and reads a workdir's checkpoints."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from vlp_jax.console import log
from vlp_jax.data.streams import Cursor, Position
from vlp_jax.errors import UserError, first_line
from vlp_jax.train import names
from vlp_jax.train.checkpoint import checksums
from vlp_jax.train.selection import Best
from vlp_jax.train.step import State
from vlp_jax.weights.tables import Weights

FOLDER = names.CHECKPOINTS


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a run keeps on the host."""

    position: Position
    best: Best | None
    settings: dict[str, Any]  # those that a resumed run must share
    data: dict[str, Any]  # likewise, by source
    unscored: bool = False  # whether this step's evaluation is still to come


@dataclasses.dataclass(frozen=True)
class Mined:
    epoch: int
    table: np.ndarray


def folder_of(workdir: Path, step: int) -> Path:
    return workdir / FOLDER / str(step)


def saved_steps(workdir: Path) -> list[int]:
    """A checkpoint that is being written or deleted, or is known to be damaged, has a suffix on its name."""
    return sorted(int(path.name) for path in (workdir / FOLDER).glob("*") if path.name.isdecimal())


def require_mounted(workdir: Path) -> None:
    """Refuse a workdir whose checkpoints seem to lie on a disk that is not mounted, rather than start it again."""
    folder = workdir / FOLDER
    if folder.is_symlink() and not folder.exists():
        raise UserError(
            f"{folder} is a link to {folder.readlink()}, which does not exist. "
            "Mount that disk, or remove the link to start the run again."
        )
    if folder.is_dir() and not any(folder.iterdir()) and (workdir / names.CHECKPOINTED).exists():
        raise UserError(
            f"{folder} is empty, although this run has saved checkpoints. "
            "Mount the disk that holds them, or remove the empty folder to start the run again."
        )


def last_whole_step(workdir: Path, item: str = "") -> int:
    """Passes over damaged ones. It is 0 if none was saved. With `item`, only that has to be whole."""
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
            f"No checkpoint in {workdir / FOLDER} is whole. Restore that folder from a copy, or train again in a new "
            f"--workdir.{salvage}"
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


def set_aside_after(workdir: Path, step: int) -> None:
    """Makes room for the steps to be saved again, and deletes nothing."""
    for later in (folder_of(workdir, saved) for saved in saved_steps(workdir) if saved > step):
        places = (later.with_suffix(f".damaged{number or ''}") for number in itertools.count())
        place = next(path for path in places if not path.exists())
        log.info(f"Moved it to {later.rename(place)}, which may be deleted.")


def read_progress(workdir: Path, step: int) -> Progress:
    fields = checksums.read_record(folder_of(workdir, step))
    position = Position(step, {name: Cursor(*cursor) for name, cursor in fields["position"]["cursors"].items()})
    best = fields["best"] and Best(**fields["best"])
    return Progress(position, best, fields["settings"], fields["data"], fields["unscored"])


def read_mined(workdir: Path, step: int) -> dict[str, Mined]:
    listed = checksums.read_record(folder_of(workdir, step))["mined"]
    like = {name: np.empty(shape, dtype) for name, (_, shape, dtype) in listed.items()}
    tables = _restore(workdir, step, "mined", like) if like else {}
    return {name: Mined(listed[name][0], table) for name, table in tables.items()}


def restore(workdir: Path, step: int, like: State) -> State:
    """`like` gives the shapes, the types and the shardings, which need not be the ones that were saved."""
    rest = _restore(workdir, step, "optimizer", like._replace(params={}, fixed={}))
    return rest._replace(params=_restore(workdir, step, "params", like.params))


def find_step(workdir: Path, which: str) -> int:
    """Of a checkpoint whose weights are whole. `which` is "last", "best" or a number."""
    steps = saved_steps(workdir)
    if not steps:
        raise UserError(f"{workdir} has no checkpoint yet. Train first, or name another workdir.")
    if which == "last":
        return last_whole_step(workdir, "params")
    if which == "best" and (best := read_progress(workdir, last_whole_step(workdir, checksums.RECORD)).best):
        which = str(best.step)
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


def read_weights(workdir: Path, step: int, shapes: dict[str, jax.ShapeDtypeStruct]) -> Weights:
    return _restore(workdir, step, "params", {path: np.empty(s.shape, s.dtype) for path, s in shapes.items()})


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
