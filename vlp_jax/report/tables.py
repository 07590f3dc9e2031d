"""The sections that compare runs in figures: the overview, the scores and the settings."""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

from vlp_jax.errors import some
from vlp_jax.metrics.classes import is_confusion
from vlp_jax.report.comparison import (
    Group,
    as_csv,
    differing_settings,
    distinct,
    mean_and_deviation,
    options_text,
    setting_text,
)
from vlp_jax.report.curves import swatch
from vlp_jax.report.markup import Content, Html, data_url, folded, number, tag
from vlp_jax.report.runs import EVALUATED, FAILED, Run
from vlp_jax.train.workdir.scores import EvaluationRecord, chance_of, nearest_figure

_ABSENT = tag("span.note", "\N{EN DASH}")
_UNFOLDED_SETTINGS = 16


def overview(runs: Sequence[Run], line_classes: Mapping[str, str]) -> Html:
    """Return a summary of each run: its state, its main scores, and anything that went wrong."""
    return tag("div.runs", (_summary(run, line_classes[run.name]) for run in runs))


def _summary(run: Run, line_class: str) -> Html:
    title = tag(
        "h3",
        swatch(line_class) if run.history.step else None,
        tag("bdi", run.name, title=str(run.folder)),
        tag(f"span.state.{'good' if run.complete else run.state}", run.state),
    )
    at_chance = run.validation.at_chance and not run.validation.interim
    verdict = f"Not recommended: on {run.eval_split}, this model cannot be told from chance."
    problems = [run.status.error, *run.notes] if run.state == FAILED else run.notes
    return tag(
        "article.run",
        tag("div", title, tag("p.note", _description(run))),
        tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in _key_figures(run).items())),
        tag("p.verdict", verdict) if at_chance else None,
        (tag("p.problem", text) for text in problems),
    )


def _description(run: Run) -> str:
    data = setting_text(run.settings.get("data.path", run.validation.data))
    parts = [run.recipe, run.validation.model, data, run.status.devices]
    if run.status.resumed:
        parts.append(f"resumed after step {some([str(step) for step in run.status.resumed])}")
    return " · ".join(part for part in parts if part)


def _key_figures(run: Run) -> dict[str, Content]:
    figures: dict[str, Content] = {}
    for split, split_scores in run.scores.items():
        if metric := nearest_figure(run.metric, split_scores):
            figures[f"{split} {metric}"] = _main_score(run, split, metric)
    if run.state != EVALUATED:
        planned = f" of {run.planned_steps:,.0f}" if run.history.step < run.planned_steps else ""
        figures["steps"] = f"{run.history.step:,}{planned}"
    if run.best_step is not None:
        figures["best at step"] = f"{run.best_step:,}"
    if not math.isnan(run.speed):
        figures["examples/s"] = f"{run.speed:,.0f}" if run.speed >= 100 else f"{run.speed:.1f}"
    return figures


def _main_score(run: Run, split: str, metric: str) -> Content:
    """Return a split's main score, above the step that was scored, the start's score, the split's size and chance."""
    evaluation = run.evaluations[split]
    chance = chance_of(metric, run.scores[split])
    before = run.score_at_start(split, metric)
    remarks = (
        f"step {evaluation.step:,}" if evaluation.step else "",
        "the starting model" if evaluation.of_start else "",
        f"{number(before)} before training" if before is not None and evaluation.step else "",
        evaluation.size,
        "" if chance is None else f"chance {number(chance)}",
    )
    return number(run.scores[split][metric]), [tag("div.note", remark) for remark in remarks if remark]


def scores(groups: Sequence[Group]) -> list[Html]:
    """Return the tables of scores, below a link to their CSV. Runs with a common recipe or main metric share one."""
    tables: list[list[Group]] = []
    for group in (group for group in groups if group.splits):
        for table in tables:
            if any(_comparable(group.runs[0], other.runs[0]) for other in table):
                table.append(group)
                break
        else:
            tables.append([group])
    if not tables:
        return []

    has_repeats = any(len(group.runs) > 1 for group in groups)
    remark = "Runs that differ only by seed share a column: mean ± standard deviation. " if has_repeats else None
    link = tag("a", "Save as CSV", href=data_url("text/csv", as_csv(groups).encode()), download="scores.csv")
    named = has_repeats or len(groups) > 1
    return [tag("p.note", remark, link), tag("div.tables", (_score_table(table, named=named) for table in tables))]


def _comparable(run: Run, other: Run) -> bool:
    return run.recipe == other.recipe or (run.metric != "" and run.metric == other.metric)


def _score_table(groups: Sequence[Group], *, named: bool) -> Html:
    """Return a table with a column for each split of each group. The main metrics come first, then the commonest."""
    columns = [(group, split) for group in groups for split in group.splits]
    runs = [run for group in groups for run in group.runs]
    head = (
        _row("", (_heading(group, len(group.splits)) for group in groups)) if named else None,
        _row("", (tag("th", split, scope="col") for _, split in columns)),
    )
    rows = [
        _evaluation_row("model", columns, lambda evaluation: evaluation.model),
        _evaluation_row("data", columns, lambda evaluation: evaluation.data, least=2),
        _evaluation_row("options", columns, lambda evaluation: options_text(evaluation, runs)),
        _evaluation_row("after step", columns, _step_text),
        _evaluation_row("size", columns, lambda evaluation: evaluation.size),
    ]
    main = {run.metric for run in runs}
    counts = collections.Counter(metric for run in runs for metric in distinct(itertools.chain(*run.scores.values())))
    for metric in sorted(
        itertools.filterfalse(is_confusion, counts), key=lambda metric: (metric not in main, -counts[metric])
    ):
        cells = [_score_cell(group, split, metric) for group, split in columns]
        rows.append(_row(metric, cells, "main" if metric in main else ""))
    return _table(head, rows)


def _step_text(evaluation: EvaluationRecord) -> str:
    return str(evaluation.step) if evaluation.step or evaluation.of_start else ""


def _evaluation_row(
    label: str, columns: Sequence[tuple[Group, str]], describe: Callable[[EvaluationRecord], str | None], least: int = 1
) -> Html | None:
    """Return a row that says what was scored, unless it would have fewer than `least` different texts."""
    cells = []
    for group, split in columns:
        texts = (describe(run.evaluations[split]) for run in group.runs if split in run.scores)
        cells.append(distinct(text for text in texts if text))
    if len(set(itertools.chain(*cells))) < least:
        return None
    return _row(label, (tag("td.text", some(cell, 3) or _ABSENT) for cell in cells), "note")


def _score_cell(group: Group, split: str, metric: str) -> Html:
    values = group.values(split, metric)
    if not values:
        return tag("td", _ABSENT)
    mean, deviation = mean_and_deviation(list(values.values()))
    spread = None if math.isnan(deviation) else tag("span.note", f" ± {number(deviation, like=mean)}")
    fewer = tag("span.note", f" ({len(values)} of {len(group.runs)})") if len(values) < len(group.runs) else None
    tooltip = "\n".join(f"{name}: {number(value)}" for name, value in values.items())
    return tag("td.bad" if math.isnan(mean) else "td", number(mean), spread, fewer, title=tooltip)


def settings(groups: Sequence[Group]) -> list[Html]:
    """Return a table of the settings in which the runs differ, and a folded one of the rest."""
    groups = [group for group in groups if not group.runs[0].parent]
    runs = [run for group in groups for run in group.runs]
    differing = differing_settings(runs)
    same = [key for key in distinct(key for run in runs for key in run.settings) if key not in differing]
    parts = []
    if differing:
        rows = (_row(key, (_setting_cell(group.runs, key) for group in groups)) for key in differing)
        table = _table(_row("", (_heading(group, 1) for group in groups)), rows)
        parts.append(table if len(differing) <= _UNFOLDED_SETTINGS else folded(f"{len(differing)} that differ", table))
    if same:
        label = f"{len(same)} that are the same" if len(runs) > 1 else f"All {len(same)}"
        parts.append(folded(label, _table(None, (_row(key, _setting_cell(runs, key)) for key in same))))
    return parts


def _setting_cell(runs: Sequence[Run], key: str) -> Html:
    texts = distinct(setting_text(run.settings[key]) for run in runs if key in run.settings)
    return tag("td.text", ", ".join(texts) if texts else _ABSENT)


def _heading(group: Group, columns: int) -> Html:
    if len(group.runs) > 1:
        remark = f"{len(group.runs)} seeds"
    else:
        remark = "" if group.runs[0].complete else group.runs[0].state
    return tag("th.group", tag("bdi", group.name), tag("div.note", remark), colspan=columns, scope="col")


def _row(label: str, cells: Content, classes: str = "") -> Html:
    return tag(f"tr.{classes}", tag("th", label, scope="row"), cells)


def _table(head: Content, body: Content) -> Html:
    return tag("div.table", tag("table", tag("thead", head), tag("tbody", body)))
