"""Asynchronous Orbax checkpoints: the last few, the best, and milestones."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from vlp_jax import files
from vlp_jax.data.mixing import Position
from vlp_jax.data.streams import Cursor
from vlp_jax.errors import UserError
from vlp_jax.train.selection import Best
from vlp_jax.train.settings import KeepSettings
from vlp_jax.train.step import State
from vlp_jax.weights.tables import Weights

FORMAT_VERSION = 1
FOLDER = "checkpoints"


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a run keeps on the host."""

    position: Position
    best: Best | None
    settings: dict[str, Any]  # those that a resumed run must share
    data: dict[str, Any]  # likewise, by source


@dataclasses.dataclass(frozen=True)
class Mined:
    epoch: int
    table: np.ndarray


class _Retention(ocp.checkpoint_managers.PreservationPolicy):
    def __init__(self, keep: KeepSettings) -> None:
        self._keep = keep
        self.best: Best | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        wanted = {*sorted(steps)[-self._keep.last :], self.best and self.best.step}
        return [step in wanted or bool(self._keep.every and step % self._keep.every == 0) for step in steps]


class Checkpoints:
    def __init__(self, workdir: Path, keep: KeepSettings) -> None:
        self._retention = _Retention(keep)
        options = ocp.CheckpointManagerOptions(preservation_policy=self._retention, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(workdir.resolve() / FOLDER, options=options)

    def save(self, state: State, progress: Progress, mined: Mapping[str, Mined]) -> None:
        """Returns once `state` is copied off the devices. The checkpoint appears later, whole."""
        self._manager.wait_until_finished()  # The earlier save's clean-up must go by the earlier best.
        self._retention.best = progress.best
        record = files.format_stamp("checkpoint", FORMAT_VERSION) | dataclasses.asdict(progress)
        record["mined"] = {name: [one.epoch, one.table.shape, one.table.dtype.str] for name, one in mined.items()}
        items: dict[str, Any] = {
            "params": ocp.args.StandardSave(state.params),
            "optimizer": ocp.args.StandardSave(state._replace(params={}, fixed={})),
            "progress": ocp.args.JsonSave(record),
        }
        if mined:
            items["mined"] = ocp.args.StandardSave({name: one.table for name, one in mined.items()})
        self._manager.save(progress.position.step, args=ocp.args.Composite(**items), force=True)

    def close(self) -> None:
        """Waits for the last save, and raises if it failed."""
        self._manager.close()


def saved_steps(workdir: Path) -> list[int]:
    """A save in progress has a suffix on its folder's name."""
    return sorted(int(path.name) for path in (workdir / FOLDER).glob("*") if path.name.isdecimal())


def _read_record(workdir: Path, step: int) -> dict[str, Any]:
    path = workdir / FOLDER / str(step) / "progress" / "metadata"
    if not path.is_file():
        raise _damaged(path.parent.parent, "it has no record of progress")
    fields = files.read_json_object(path)
    files.check_format(fields, "checkpoint", FORMAT_VERSION, path)
    return fields


def read_mined(workdir: Path, step: int) -> dict[str, Mined]:
    listed = _read_record(workdir, step)["mined"]
    like = {name: np.empty(shape, dtype) for name, (_, shape, dtype) in listed.items()}
    tables = _restore(workdir, step, "mined", like) if like else {}
    return {name: Mined(listed[name][0], table) for name, table in tables.items()}


def read_progress(workdir: Path, step: int) -> Progress:
    fields = _read_record(workdir, step)
    cursors = {name: Cursor(*cursor) for name, cursor in fields["position"]["cursors"].items()}
    return Progress(
        Position(step, cursors), fields["best"] and Best(**fields["best"]), fields["settings"], fields["data"]
    )


def latest_progress(workdir: Path) -> Progress | None:
    steps = saved_steps(workdir)
    return read_progress(workdir, steps[-1]) if steps else None


def restore(workdir: Path, step: int, like: State) -> State:
    """`like` gives the shapes, the types and the shardings, which need not be the ones that were saved."""
    rest = _restore(workdir, step, "optimizer", like._replace(params={}))
    return rest._replace(params=_restore(workdir, step, "params", like.params))


def find_step(workdir: Path, which: str) -> int:
    """`which` is "last", "best" or a number."""
    steps = saved_steps(workdir)
    if not steps:
        raise UserError(f"{workdir} has no checkpoint yet. Train first, or name another workdir.")
    if which == "last":
        return steps[-1]
    if which == "best" and (best := read_progress(workdir, steps[-1]).best):
        which = str(best.step)
    if not which.isdecimal() or int(which) not in steps:
        raise UserError(f"{workdir} has no checkpoint {which}. Use @last, or a step: {', '.join(map(str, steps))}.")
    return int(which)


def read_weights(workdir: Path, step: int, shapes: dict[str, jax.ShapeDtypeStruct]) -> Weights:
    return _restore(workdir, step, "params", {path: np.empty(s.shape, s.dtype) for path, s in shapes.items()})


def _restore(workdir: Path, step: int, item: str, like: Any) -> Any:
    folder = workdir.resolve() / FOLDER / str(step)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder / item, like)
    except Exception as error:  # Orbax raises the bare class for unreadable arrays.
        raise _damaged(folder, str(error).strip().splitlines()[0][:200]) from error


def _damaged(folder: Path, reason: str) -> UserError:
    return UserError(f"The checkpoint {folder} is damaged ({reason}). Move it away to go back to the one before it.")
