"""Training figures: averaged over an interval, and written to metrics.jsonl and TensorBoard."""

import json
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.data.mixing import Contents
from vlp_jax.train.evaluation import means, merge
from vlp_jax.train.recipe import Outcome
from vlp_jax.train.step import Report

METRICS = "metrics.jsonl"


class Interval:
    """The steps since the last entry in the logs."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self._steps: list[tuple[Contents, Report]] = []
        self.waited = 0.0

    def add(self, contents: Contents, report: Report) -> None:
        self._steps.append((contents, report))

    def figures(self) -> dict[str, float]:
        """Skipped steps count towards the speed, but not towards the losses."""
        seconds = time.perf_counter() - self._began
        contents, last = [contents for contents, _ in self._steps], self._steps[-1][1]
        applied = [(contents, report) for contents, report in self._steps if not report.skipped_in_a_row]
        figures = {}
        if applied:
            figures["loss"] = statistics.fmean(means(report.outcome)["loss"] for _, report in applied)
            figures["grad_norm"] = statistics.fmean(float(report.grad_norm) for _, report in applied)
        by_source: dict[str, Outcome] = {}
        for step, report in applied:
            earlier = by_source.get(step.source)
            by_source[step.source] = merge(earlier, report.outcome) if earlier else report.outcome
        for source, outcome in sorted(by_source.items()):
            figures |= {f"{source}/{name}": value for name, value in means(outcome).items()}
        figures |= {f"{c.objective}/loss_scale": float(r.loss_scale) for c, r in self._steps if r.loss_scale != 1}
        tokens = sum(step.tokens for step in contents)
        return figures | {
            "epoch": contents[-1].after.epoch,
            "learning_rate": float(last.rate),
            "loss_scale": float(last.loss_scale),
            "skipped_steps": int(last.skipped),
            "fill": tokens / sum(step.slots for step in contents),
            "examples_per_second": sum(step.examples for step in contents) / seconds,
            "tokens_per_second": tokens / seconds,
            "data_wait_seconds": self.waited,
        }


class MetricsLog:
    """One entry per step. Opening it drops the entries after `step`, which a resumed run will write again."""

    def __init__(self, workdir: Path, step: int, reports: Callable[[Sequence[Any]], Mapping[str, Any]]) -> None:
        from tensorboardX import SummaryWriter

        self._path, self._reports = workdir / METRICS, reports
        lines = self._path.read_text(encoding="utf-8").splitlines(keepends=True) if self._path.exists() else []
        lines = [line for line in lines if _step_of(line) <= step]
        files.write_text(self._path, "".join(lines))
        self._evaluations = list(filter(_has_evaluation, map(json.loads, lines)))
        self._events = SummaryWriter(str(workdir / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        entry = {"step": step} | as_json(figures)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
        if _has_evaluation(entry):
            self._evaluations.append(entry)
            for name, report in self._reports(self._evaluations).items():
                files.write_json(self._path.with_name(name), report)
        for name, value in figures.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()

    def close(self) -> None:
        self._events.close()


def as_json(figures: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def _has_evaluation(entry: Mapping[str, Any]) -> bool:
    return "best_score" in entry


def _step_of(line: str) -> float:
    """Infinite for a line that a kill cut short."""
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
