"""What a report knows of a workdir. It only reads, and a file that is absent or damaged costs only its own part."""

import array
import collections
import dataclasses
import fcntl
import functools
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.train import names
from vlp_jax.train.config import flatten
from vlp_jax.train.records import Evaluation, Status, read_status

FINISHED, STOPPED_EARLY, EVALUATED = "finished", "stopped early", "evaluation only"
RUNNING, FAILED, UNFINISHED = "running", "failed", "unfinished"


class Run:
    """A workdir, or one of the further evaluations of its `parent`."""

    def __init__(self, folder: Path, name: str, parent: "Run | None" = None) -> None:
        self.folder, self.name, self.parent, self.notes = folder, name, parent, list[str]()
        self._held = _is_held(folder / names.LOCK)  # First: a run that ends meanwhile then counts as finished.
        # An evaluation's settings of training mean nothing, and its records have those that bear on its scores.
        self.settings = {} if parent else flatten(self._object(names.CONFIG))
        self.history = read_history(path) if (path := folder / names.METRICS).is_file() else History()
        if lines := self.history.damaged:
            self.note(f"{path} has damaged lines, which are passed over: {some([f'{n:,}' for n in lines])}.")
        self.scores = {
            split: {metric: as_float(value) for metric, value in own.items()}
            for split, own in self._object(names.SCORES).items()
            if isinstance(own, dict)
        }
        self.evaluations = {split: Evaluation() for split in self.scores} | self._evaluations()
        self.status = self._status()

    def note(self, text: str) -> None:
        log.warning(text)
        self.notes.append(text)

    @property
    def recipe(self) -> str:
        return self.parent.recipe if self.parent else str(self.settings.get("recipe", ""))

    @property
    def eval_split(self) -> str:
        if self.parent:
            return next(iter(self.scores), "val")
        return str(self.settings.get("eval_split", "val"))

    def further_evaluations(self) -> list["Run"]:
        """Return the evaluations of other weights, on other data or with other options, in the order of their names."""
        folders = sorted(filter(_is_workdir, (self.folder / names.EVALUATIONS).glob("[!.]*")), key=_natural)
        return [Run(folder, f"{self.name}: {folder.name}", self) for folder in folders]

    @property
    def predicted_splits(self) -> list[str]:
        return [split for split, evaluation in self.evaluations.items() if evaluation.predictions]

    @property
    def steps(self) -> float:
        """As planned, or NaN."""
        return as_float(self.settings.get("steps"))

    @property
    def metric(self) -> str:
        """That which picks the best checkpoint."""
        return self.evaluations.get(self.eval_split, Evaluation()).metric

    @functools.cached_property
    def best_step(self) -> int | None:
        """The step that the run closed with, or until then the evaluation since which the best score has stood."""
        closed = self.history.series.get(f"{names.BEST}step")
        if closed and closed.step_N[-1] == self.history.step and np.isfinite(closed.value_N[-1]):
            return int(closed.value_N[-1])
        if "best_score" not in self.history.series:
            return None
        step_N, best_N = self.history.series["best_score"]
        earlier = np.flatnonzero(~np.isclose(best_N, best_N[-1], rtol=0, atol=0, equal_nan=True))
        return int(step_N[earlier[-1] + 1 if len(earlier) else 0])

    @property
    def speed(self) -> float:
        """The median of the examples per second, which leaves out compiling. NaN if it is not known."""
        series = self.history.series.get("train/examples_per_second")
        return float(np.nanmedian(series.value_N)) if series and np.isfinite(series.value_N).any() else math.nan

    @functools.cached_property
    def state(self) -> str:
        evaluated = self.history.series.get("best_score")
        if evaluated and self.best_step is not None and evaluated.step_N[-1] == self.history.step:
            if self.history.step >= self.steps:
                return FINISHED
            share, patience = (as_float(self.settings.get(f"best.{k}")) for k in ("patience_fraction", "patience"))
            if self.history.step - self.best_step > (share * self.steps if share > 0 else patience):
                return STOPPED_EARLY
        if self._held:
            return RUNNING
        if self.scores and not self.history.step:
            return EVALUATED
        return FAILED if self.status.error else UNFINISHED

    @property
    def complete(self) -> bool:
        return self.state in (FINISHED, STOPPED_EARLY, EVALUATED)

    def _object(self, name: str) -> dict[str, Any]:
        try:
            return files.read_json_object(self.folder / name) if (self.folder / name).exists() else {}
        except UserError as error:
            self.note(str(error))
            return {}

    def _status(self) -> Status:
        try:
            return read_status(self.folder)
        except UserError as error:
            self.note(str(error))
            return Status()

    def _evaluations(self) -> dict[str, Evaluation]:
        try:
            return {split: Evaluation.model_validate(own) for split, own in self._object(names.SCORES_INFO).items()}
        except pydantic.ValidationError:
            self.note(f"{self.folder / names.SCORES_INFO} is damaged. Delete it, and evaluate again.")
            return {}


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """A folder of workdirs stands for them all. As `runs/*` may name other things too, those are passed over."""
    folders, others = dict[Path, Path](), list[str]()
    for path in map(Path.expanduser, paths):
        if not path.exists():
            stem = Path(str(path).rpartition("@")[0] or path)
            remedy = f"A report is of whole runs, so give {stem}" if _is_workdir(stem) else "Give a run's --workdir"
            raise UserError(f"{path} does not exist. {remedy}.")
        found = [path] if _is_workdir(path) else sorted(filter(_is_workdir, path.glob("*")), key=_natural)
        others += [] if found else [str(path)]
        folders |= {one.resolve(): one for one in found if one.resolve() not in folders}
    if not folders:
        raise UserError(f"There is no run in {some(others)}. Give a --workdir of training, such as runs/pretrain-demo.")
    if others:
        log.warning(f"Passing over what is not a run: {some(others)}.")
    absolute = [Path(os.path.abspath(folder)) for folder in folders.values()]  # noqa: PTH100 - keeps a link's name
    runs = [Run(folder, _short_name(own, absolute)) for folder, own in zip(folders.values(), absolute, strict=True)]
    return [one for run in runs for one in (run, *run.further_evaluations())]


def _is_workdir(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in (names.MARK, names.METRICS, names.SCORES))  # noqa: PTH113


def _natural(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _short_name(path: Path, all_paths: Sequence[Path]) -> str:
    """The fewest last parts that tell it from the others."""
    for count in range(1, len(path.parts)):
        if sum(other.parts[-count:] == path.parts[-count:] for other in all_paths) == 1:
            return "/".join(path.parts[-count:])
    return str(path)


def _is_held(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


_LARGEST = 1e150  # Anything beyond counts as infinite, so that sums and squares stay finite.


class Series(NamedTuple):
    step_N: np.ndarray  # ascending
    value_N: np.ndarray  # NaN for whatever was not a finite number


@dataclasses.dataclass(frozen=True)
class History:
    series: dict[str, Series] = dataclasses.field(default_factory=dict)
    step: int = 0  # the last
    damaged: tuple[int, ...] = ()  # the numbers of lines that were passed over


def read_history(path: Path) -> History:
    """A last line without its end is one that is being written, or that a kill cut short, and so no damage."""
    blocks: dict[tuple[str, ...], array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    damaged = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if entry := _entry(line):
                blocks[tuple(entry)].extend(_floats([number, *entry.values()]))
            elif line.strip() and line.endswith(b"\n"):
                damaged.append(number)
    parts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for keys, block in blocks.items():
        table_NK = np.frombuffer(block).reshape(-1, 1 + len(keys))
        for column, key in enumerate(keys, 1):
            parts[key].append(table_NK[:, [0, 1 + keys.index("step"), column]])
    series = {key: _series(np.concatenate(own)) for key, own in parts.items()}
    steps = series.pop("step", None)
    return History(series, int(steps.step_N[-1]) if steps else 0, tuple(damaged))


def as_float(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
        return entry if 0 <= entry["step"] < 2**53 else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _floats(values: list[Any]) -> "array.array[float]":
    try:
        return array.array("d", values)
    except (TypeError, OverflowError):
        return array.array("d", map(as_float, values))


def _series(table_N3: np.ndarray) -> Series:
    """From line numbers, steps and values. Of a step that stands twice, the later line counts."""
    _, step_N, value_N = table_N3[np.lexsort((table_N3[:, 0], table_N3[:, 1]))].T
    last_N = np.append(step_N[1:] != step_N[:-1], True)
    return Series(step_N[last_N], np.where(np.abs(value_N) < _LARGEST, value_N, np.nan)[last_N])
