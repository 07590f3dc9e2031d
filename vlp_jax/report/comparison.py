"""Runs side by side: which are repeats of each other, how their settings differ, and their scores as CSV."""

import dataclasses
import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from vlp_jax import files
from vlp_jax.errors import some
from vlp_jax.report.runs import Run
from vlp_jax.train.records import Evaluation

# Settings that may differ between repeats, since only the first of them bears on a score.
_OWN_TO_A_REPEAT = re.compile(r"seed|log_every|checkpoint_every|keep\..*|data\.workers|peak_tflops|wandb_project")


@dataclasses.dataclass
class Group:
    """A run, or several that differ only by seed."""

    runs: list[Run]

    @property
    def name(self) -> str:
        return some([run.name for run in self.runs], 3)

    @property
    def splits(self) -> list[str]:
        return distinct(split for run in self.runs for split in run.scores)

    def values(self, split: str, metric: str) -> dict[str, float]:
        """By the names of the runs that have it."""
        return {run.name: run.scores[split][metric] for run in self.runs if metric in run.scores.get(split, ())}


def distinct(things: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(things))


def grouped(runs: Sequence[Run]) -> list[Group]:
    """A run that is not complete stands alone, and so does a second run with the same seed."""
    groups: list[Group] = []
    for run in runs:
        if repeated := next((group for group in groups if all(_repeats(run, other) for other in group.runs)), None):
            repeated.runs.append(run)
        else:
            groups.append(Group([run]))
    return groups


def _repeats(run: Run, other: Run) -> bool:
    ours, theirs = (
        {k: v for k, v in one.settings.items() if not _OWN_TO_A_REPEAT.fullmatch(k)} for one in (run, other)
    )
    if not (run.complete and other.complete) or ours != theirs:
        return False
    shared = run.evaluations.keys() & other.evaluations.keys()
    fingerprints = ({run.evaluations[split].fingerprint, other.evaluations[split].fingerprint} for split in shared)
    same_data = all(len(pair - {""}) <= 1 for pair in fingerprints)
    return same_data and run.settings.get("seed") != other.settings.get("seed")


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """The deviation is that of a sample. One NaN makes both NaN: a mean of the lucky runs would mislead."""
    if not all(map(math.isfinite, values)):
        return math.nan, math.nan
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else math.nan


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """A setting that another recipe does not have is no difference."""
    runs, differing = [run for run in runs if not run.parent], []
    for key in distinct(key for run in runs for key in run.settings):
        recipes = {run.recipe for run in runs if key in run.settings}
        if len({setting_text(run.settings.get(key)) for run in runs if run.recipe in recipes}) > 1:
            differing.append(key)
    return differing


def options_text(evaluation: Evaluation, runs: Sequence[Run]) -> str:
    """Return those of an evaluation's options in which it differs from any other of `runs`, as KEY=VALUE."""
    others = [other for run in runs for other in run.evaluations.values()]
    return " ".join(
        f"{key}={setting_text(value)}"
        for key, value in evaluation.options.items()
        if any(other.options.get(key, value) != value for other in others)
    )


def setting_text(value: Any) -> str:
    """As a flag would give it."""
    if isinstance(value, list):
        return ",".join(map(setting_text, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


def as_csv(groups: Sequence[Group]) -> str:
    """A row for each run, and after repeats, one for their mean and one for their deviation."""
    runs = [run for group in groups for run in group.runs]
    keys = differing_settings(runs)
    figures = distinct((split, metric) for run in runs for split, own in run.scores.items() for metric in own)
    splits = distinct(split for split, _ in figures)
    rows: list[list[Any]] = [
        [
            *("name", "row", "runs", "state", "step", "examples_per_second"),
            *(f"config.{key}" for key in keys),
            *(f"{split} scored at step" for split in splits),
            *map("/".join, figures),
            *("model", "data", "options"),
            *(f"{split} size" for split in splits),
        ]
    ]
    for group in groups:
        for run in group.runs:
            scored = (run.evaluations[split].step if split in run.scores else None for split in splits)
            scores = (run.scores.get(split, {}).get(metric) for split, metric in figures)
            settings = map(run.settings.get, keys)
            main = run.evaluations.get(run.eval_split, Evaluation())
            sizes = (run.evaluations[split].size if split in run.scores else None for split in splits)
            described = [main.model, main.data, options_text(main, runs), *sizes]
            head = [run.name, "evaluation" if run.parent else "run", 1, run.state, run.history.step, run.speed]
            rows.append([*head, *settings, *scored, *scores, *described])
        if len(group.runs) > 1:
            shared = [None if _OWN_TO_A_REPEAT.fullmatch(key) else group.runs[0].settings.get(key) for key in keys]
            columns = [[run.speed for run in group.runs], *([*group.values(*figure).values()] for figure in figures)]
            summed = (mean_and_deviation(own) if len(own) == len(group.runs) else (None, None) for own in columns)
            for kind, (speed, *each) in zip(("mean", "deviation"), zip(*summed, strict=True), strict=True):
                row = [group.name, kind, len(group.runs), "", "", speed, *shared, *[""] * len(splits), *each]
                rows.append(row + [""] * (len(rows[0]) - len(row)))
    return files.csv_text(map(_cell, row) for row in rows).encode(errors="replace").decode()


def _cell(value: Any) -> str | float:
    if isinstance(value, int | float):
        return "" if value != value else value
    return "" if value is None else setting_text(value)
