"""What a report knows of a workdir: its settings, scores, state and history.

It only reads, and a file that is absent or damaged costs only its own part.
"""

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
from vlp_jax.train.config import flatten
from vlp_jax.train.workdir import contents
from vlp_jax.train.workdir.contents import RunStatus, read_status
from vlp_jax.train.workdir.scores import EvaluationRecord

# The states of a run.
FINISHED, STOPPED_EARLY, EVALUATED = "finished", "stopped early", "evaluation only"
RUNNING, FAILED, UNFINISHED = "running", "failed", "unfinished"

_LARGEST = 1e150  # Anything beyond counts as infinite, so that sums and squares stay finite.


class Run:
    """A workdir, or one of the further evaluations of its `parent`."""

    def __init__(self, folder: Path, name: str, parent: "Run | None" = None) -> None:
        self.folder = folder
        self.name = name
        self.parent = parent
        self.notes: list[str] = []
        self._locked = _is_locked(
            folder / contents.LOCK
        )  # First, so that a run that ends meanwhile counts as finished.
        # An evaluation's settings of training mean nothing, and its records have those that bear on its scores.
        self.settings = {} if parent else flatten(self._read_object(contents.CONFIG))
        self.history = self._read_history()
        self.scores = {
            split: {metric: _as_float(value) for metric, value in scores.items()}
            for split, scores in self._read_object(contents.SCORES).items()
            if isinstance(scores, dict)
        }
        self.evaluations = {split: EvaluationRecord() for split in self.scores} | self._read_evaluations()
        self.status = self._read_status()

    def note(self, text: str) -> None:
        """Warn of a problem, on the console now and on the page later."""
        log.warning(text)
        self.notes.append(text)

    def further_evaluations(self) -> list["Run"]:
        """Return the evaluations of other weights, on other data or with other options, in the order of their names."""
        folders = _workdirs_in(self.folder / contents.EVALUATIONS, "[!.]*")
        return [Run(folder, f"{self.name}: {folder.name}", self) for folder in folders]

    @property
    def recipe(self) -> str:
        return self.parent.recipe if self.parent else str(self.settings.get("recipe", ""))

    @property
    def eval_split(self) -> str:
        if self.parent:
            return next(iter(self.scores), "val")
        return str(self.settings.get("eval_split", "val"))

    @property
    def validation(self) -> EvaluationRecord:
        """The record of the latest evaluation on `eval_split`, or an empty one."""
        return self.evaluations.get(self.eval_split, EvaluationRecord())

    @property
    def metric(self) -> str:
        """The name of the score that picks the best checkpoint."""
        return self.validation.metric

    @property
    def predicted_splits(self) -> list[str]:
        return [split for split, evaluation in self.evaluations.items() if evaluation.predictions]

    @functools.cached_property
    def predicted_by(self) -> str:
        """The recipe that made the predictions. A further evaluation may have used another than its run did."""
        return str(self._read_object(contents.CONFIG).get("recipe", self.recipe)) if self.parent else self.recipe

    @property
    def planned_steps(self) -> float:
        """The length of the whole run, or NaN if it is not known."""
        return _as_float(self.settings.get("steps"))

    @functools.cached_property
    def best_step(self) -> int | None:
        """The best step that the run logged at its end, or until then the one since which the best score has stood."""
        logged = self.history.series.get(f"{contents.BEST}step")
        if logged and logged.step_N[-1] == self.history.step and np.isfinite(logged.value_N[-1]):
            return int(logged.value_N[-1])
        if "best_score" not in self.history.series:
            return None
        step_N, best_N = self.history.series["best_score"]
        earlier = np.flatnonzero(~np.isclose(best_N, best_N[-1], rtol=0, atol=0, equal_nan=True))
        return int(step_N[earlier[-1] + 1 if len(earlier) else 0])

    def score_at_start(self, split: str, metric: str) -> float | None:
        """Return the starting model's figure, if the run logged one when it ended."""
        logged = self.history.series.get(f"{contents.START}{split}/{metric}")
        return float(logged.value_N[-1]) if logged and logged.step_N[-1] == self.history.step else None

    @property
    def speed(self) -> float:
        """The median of the examples per second, which leaves out compiling. NaN if it is not known."""
        series = self.history.series.get("train/examples_per_second")
        return float(np.nanmedian(series.value_N)) if series and np.isfinite(series.value_N).any() else math.nan

    @functools.cached_property
    def state(self) -> str:
        """One of the states above. A run has ended well only if its last step was evaluated."""
        evaluated = self.history.series.get("best_score")
        if evaluated and self.best_step is not None and evaluated.step_N[-1] == self.history.step:
            if self.history.step >= self.planned_steps:
                return FINISHED
            if self.history.step - self.best_step > self._patience():
                return STOPPED_EARLY
        if self._locked:
            return RUNNING
        if self.scores and not self.history.series:
            return EVALUATED
        return FAILED if self.status.error else UNFINISHED

    @property
    def complete(self) -> bool:
        return self.state in (FINISHED, STOPPED_EARLY, EVALUATED)

    def _patience(self) -> float:
        """Return how many steps the run may go without a better score, or NaN if it never stops early."""
        fraction = _as_float(self.settings.get("best.patience_fraction"))
        return fraction * self.planned_steps if fraction > 0 else _as_float(self.settings.get("best.patience"))

    def _read_object(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            return files.read_json_object(path) if path.exists() else {}
        except UserError as error:
            self.note(str(error))
            return {}

    def _read_history(self) -> "History":
        path = self.folder / contents.METRICS
        history = read_history(path) if path.is_file() else History()
        if lines := [f"{number:,}" for number in history.damaged]:
            self.note(f"{path} has damaged lines, which are passed over: {some(lines)}.")
        return history

    def _read_evaluations(self) -> dict[str, EvaluationRecord]:
        records = self._read_object(contents.SCORES_INFO)
        try:
            return {split: EvaluationRecord.model_validate(record) for split, record in records.items()}
        except pydantic.ValidationError:
            self.note(f"{self.folder / contents.SCORES_INFO} is damaged. Delete it, and evaluate again.")
            return {}

    def _read_status(self) -> RunStatus:
        try:
            return read_status(self.folder)
        except UserError as error:
            self.note(str(error))
            return RunStatus()


def _is_locked(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


# Finding the runs.


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read each workdir, followed by its further evaluations. A folder of workdirs stands for them all."""
    folders = _find_workdirs(paths)
    absolute = [Path(os.path.abspath(folder)) for folder in folders]  # noqa: PTH100 - keeps a link's name
    workdirs = [Run(folder, _short_name(path, absolute)) for folder, path in zip(folders, absolute, strict=True)]
    return [run for workdir in workdirs for run in (workdir, *workdir.further_evaluations())]


def _find_workdirs(paths: Sequence[Path]) -> list[Path]:
    """Return each workdir once. As `runs/*` may name other things too, those are passed over."""
    by_target: dict[Path, Path] = {}
    others = []
    for path in map(Path.expanduser, paths):
        if not path.exists():
            stem = Path(str(path).rpartition("@")[0] or path)
            remedy = f"A report is of whole runs, so give {stem}" if _is_workdir(stem) else "Give a run's --workdir"
            raise UserError(f"{path} does not exist. {remedy}.")
        folders = [path] if _is_workdir(path) else _workdirs_in(path, "*")
        if not folders:
            others.append(str(path))
        by_target |= {folder.resolve(): folder for folder in folders if folder.resolve() not in by_target}
    if not by_target:
        raise UserError(f"There is no run in {some(others)}. Give a --workdir of training, such as runs/pretrain-demo.")
    if others:
        log.warning(f"Passing over what is not a run: {some(others)}.")
    return list(by_target.values())


def _is_workdir(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in (contents.MARK, contents.METRICS, contents.SCORES))  # noqa: PTH113


def _workdirs_in(folder: Path, pattern: str) -> list[Path]:
    """Return the workdirs in a folder, sorted so that run2 comes before run10."""

    def natural_order(path: Path) -> list[str]:
        return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]

    return sorted(filter(_is_workdir, folder.glob(pattern)), key=natural_order)


def _short_name(path: Path, all_paths: Sequence[Path]) -> str:
    """Return the fewest last parts of a path that tell it from the others."""
    for count in range(1, len(path.parts)):
        if sum(other.parts[-count:] == path.parts[-count:] for other in all_paths) == 1:
            return "/".join(path.parts[-count:])
    return str(path)


# Reading metrics.jsonl.


class Series(NamedTuple):
    """The values of one logged figure over the steps."""

    step_N: np.ndarray  # ascending
    value_N: np.ndarray  # NaN for whatever was not a finite number


@dataclasses.dataclass(frozen=True)
class History:
    """All that a run logged."""

    series: dict[str, Series] = dataclasses.field(default_factory=dict)
    step: int = 0  # the last
    damaged: tuple[int, ...] = ()  # the numbers of lines that were passed over


def read_history(path: Path) -> History:
    """Read a metrics.jsonl.

    A last line without its end is one that is being written, or that a kill cut short, and so is no damage.
    """
    # Lines with the same keys fill one flat table, with their line numbers in its first column.
    tables: dict[tuple[str, ...], array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    damaged = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if entry := _parse_entry(line):
                tables[tuple(entry)].extend(_floats([number, *entry.values()]))
            elif line.strip() and line.endswith(b"\n"):
                damaged.append(number)

    parts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for keys, table in tables.items():
        table_NK = np.frombuffer(table).reshape(-1, 1 + len(keys))
        for column, key in enumerate(keys, 1):
            parts[key].append(table_NK[:, [0, 1 + keys.index("step"), column]])
    series = {key: _series(np.concatenate(pieces)) for key, pieces in parts.items()}
    steps = series.pop("step", None)
    return History(series, int(steps.step_N[-1]) if steps else 0, tuple(damaged))


def _parse_entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
        return entry if 0 <= entry["step"] < 2**53 else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _floats(values: list[Any]) -> "array.array[float]":
    try:
        return array.array("d", values)
    except (TypeError, OverflowError):
        return array.array("d", map(_as_float, values))


def _as_float(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def _series(table_N3: np.ndarray) -> Series:
    """Make a series from rows of line number, step and value. If a step stands twice, the later line counts."""
    _, step_N, value_N = table_N3[np.lexsort((table_N3[:, 0], table_N3[:, 1]))].T
    last_N = np.append(step_N[1:] != step_N[:-1], True)
    return Series(step_N[last_N], np.where(np.abs(value_N) < _LARGEST, value_N, np.nan)[last_N])
