"""Runs side by side: which are repeats of each other, how their settings differ, and their scores as CSV."""

import dataclasses
import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from vlp_jax import files
from vlp_jax.errors import some
from vlp_jax.report.runs import Run
from vlp_jax.train.workdir.scores import EvaluationRecord

T = TypeVar("T")

# Settings that may differ between repeats, since only the first of them bears on a score.
_FREE_IN_REPEATS = re.compile(r"seed|log_every|checkpoint_every|keep\..*|data\.workers|peak_tflops|wandb_project")


@dataclasses.dataclass
class Group:
    """A run, or several repeats of it that differ only by seed."""

    runs: list[Run]

    @property
    def name(self) -> str:
        return some([run.name for run in self.runs], 3)

    @property
    def splits(self) -> list[str]:
        return distinct(split for run in self.runs for split in run.scores)

    def values(self, split: str, metric: str) -> dict[str, float]:
        """Return the score of each run that has it, by the run's name."""
        return {run.name: run.scores[split][metric] for run in self.runs if metric in run.scores.get(split, ())}


def group_repeats(runs: Sequence[Run]) -> list[Group]:
    """Group the runs that differ only by seed. An incomplete run stands alone, as does a second with the same seed."""
    groups: list[Group] = []
    for run in runs:
        for group in groups:
            if all(_is_repeat(run, other) for other in group.runs):
                group.runs.append(run)
                break
        else:
            groups.append(Group([run]))
    return groups


def _is_repeat(run: Run, other: Run) -> bool:
    if not (run.complete and other.complete) or _binding_settings(run) != _binding_settings(other):
        return False
    for split in run.evaluations.keys() & other.evaluations.keys():
        fingerprints = {run.evaluations[split].fingerprint, other.evaluations[split].fingerprint}
        if len(fingerprints - {""}) > 1:
            return False
    return run.settings.get("seed") != other.settings.get("seed")


def _binding_settings(run: Run) -> dict[str, Any]:
    """Return the settings that a repeat of the run must share."""
    return {key: value for key, value in run.settings.items() if not _FREE_IN_REPEATS.fullmatch(key)}


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and the sample standard deviation.

    One NaN makes both NaN, since a mean of the lucky runs would mislead.
    """
    if not all(map(math.isfinite, values)):
        return math.nan, math.nan
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else math.nan


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """Return the keys in which the runs differ. A setting that another recipe does not have is no difference."""
    runs = [run for run in runs if not run.parent]
    differing = []
    for key in distinct(key for run in runs for key in run.settings):
        recipes = {run.recipe for run in runs if key in run.settings}
        if len({setting_text(run.settings.get(key)) for run in runs if run.recipe in recipes}) > 1:
            differing.append(key)
    return differing


def options_text(evaluation: EvaluationRecord, runs: Sequence[Run]) -> str:
    """Return those of an evaluation's options in which it differs from any other of `runs`, as KEY=VALUE."""
    others = [other for run in runs for other in run.evaluations.values()]
    return " ".join(
        f"{key}={setting_text(value)}"
        for key, value in evaluation.options.items()
        if any(other.options.get(key, value) != value for other in others)
    )


def setting_text(value: Any) -> str:
    """Write a setting's value as a flag would give it."""
    if isinstance(value, list):
        return ",".join(map(setting_text, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


def distinct(items: Iterable[T]) -> list[T]:
    """Return each item once, in the order of their first appearance."""
    return list(dict.fromkeys(items))


# The CSV.


def as_csv(groups: Sequence[Group]) -> str:
    """Return a table with a row for each run. Repeats are followed by rows of their mean and deviation."""
    runs = [run for group in groups for run in group.runs]
    keys = differing_settings(runs)
    figures = distinct((split, metric) for run in runs for split, scores in run.scores.items() for metric in scores)
    splits = distinct(split for split, _ in figures)
    header = [
        *("name", "row", "runs", "state", "step", "examples_per_second"),
        *(f"config.{key}" for key in keys),
        *(f"{split} scored at step" for split in splits),
        *(f"{split}/{metric}" for split, metric in figures),
        *("model", "data", "options"),
        *(f"{split} size" for split in splits),
    ]

    def run_row(run: Run) -> list[Any]:
        evaluations = [run.evaluations[split] if split in run.scores else EvaluationRecord() for split in splits]
        return [
            *(run.name, "evaluation" if run.parent else "run", 1, run.state, run.history.step, run.speed),
            *(run.settings.get(key) for key in keys),
            *(evaluation.step for evaluation in evaluations),
            *(run.scores.get(split, {}).get(metric) for split, metric in figures),
            *(run.validation.model, run.validation.data, options_text(run.validation, runs)),
            *(evaluation.size for evaluation in evaluations),
        ]

    def summary_row(group: Group, label: str, place: int) -> list[Any]:
        def summary(values: Sequence[float]) -> float | None:
            return mean_and_deviation(values)[place] if len(values) == len(group.runs) else None

        shared = _binding_settings(group.runs[0])
        row = [
            *(group.name, label, len(group.runs), None, None, summary([run.speed for run in group.runs])),
            *(shared.get(key) for key in keys),
            *(None for _ in splits),
            *(summary(list(group.values(split, metric).values())) for split, metric in figures),
        ]
        return row + [None] * (len(header) - len(row))

    rows = [header]
    for group in groups:
        rows += map(run_row, group.runs)
        if len(group.runs) > 1:
            rows += [summary_row(group, label, place) for place, label in enumerate(("mean", "deviation"))]
    return files.csv_text(map(_csv_cell, row) for row in rows).encode(errors="replace").decode()


def _csv_cell(value: Any) -> str | float:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value if isinstance(value, int | float) else setting_text(value)
