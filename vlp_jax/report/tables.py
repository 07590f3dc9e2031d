"""The runs' states, scores and settings."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from vlp_jax.errors import some
from vlp_jax.report.comparison import (
    Group,
    differing_settings,
    distinct,
    mean_and_deviation,
    options_text,
    setting_text,
)
from vlp_jax.report.curves import swatch
from vlp_jax.report.markup import Content, Html, folded, number, tag
from vlp_jax.report.runs import EVALUATED, FAILED, Run
from vlp_jax.train.records import Evaluation, chance_of, nearest_figure

_ABSENT = tag("span.note", "\N{EN DASH}")
_UNFOLDED_SETTINGS = 16


def overview(runs: Sequence[Run], classes: Mapping[str, str]) -> Html:
    return tag("div.runs", (_card(run, classes[run.name]) for run in runs))


def _card(run: Run, classes: str) -> Html:
    main = {split: nearest_figure(run.metric, own) for split, own in run.scores.items()}
    facts = {f"{split} {metric}": _headline(run, split, metric) for split, metric in main.items() if metric}
    if run.state != EVALUATED:
        facts["steps"] = f"{run.history.step:,}" + f" of {run.steps:,.0f}" * (run.history.step < run.steps)
    if run.best_step is not None:
        facts["best at step"] = f"{run.best_step:,}"
    if not math.isnan(run.speed):
        facts["examples/s"] = f"{run.speed:,.{0 if run.speed >= 100 else 1}f}"
    resumed = f"resumed after step {some([str(step) for step in run.status.resumed])}" * bool(run.status.resumed)
    validated = run.evaluations.get(run.eval_split, Evaluation())
    data = setting_text(run.settings.get("data.path", validated.data))
    about = (run.recipe, validated.model, data, run.status.devices, resumed)
    problems = [run.status.error] if run.state == FAILED else []
    at_chance = validated.at_chance and not validated.interim
    verdict = f"Not recommended: on {run.eval_split}, this model cannot be told from chance."
    title = tag(
        "h3",
        swatch(classes) if run.history.step else None,
        tag("bdi", run.name, title=str(run.folder)),
        tag(f"span.state.{'good' if run.complete else run.state}", run.state),
    )
    return tag(
        "article.run",
        tag("div", title, tag("p.note", " · ".join(filter(None, about)))),
        tag("dl", (tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items())),
        tag("p.verdict", verdict) if at_chance else None,
        (tag("p.problem", text) for text in [*problems, *run.notes]),
    )


def _headline(run: Run, split: str, metric: str) -> Content:
    """Return a split's main score, above the step that was scored, the split's size and the chance level."""
    evaluation, chance = run.evaluations[split], chance_of(metric, run.scores[split])
    remarks = (
        f"step {evaluation.step:,}" if evaluation.step else "",
        evaluation.size,
        "" if chance is None else f"chance {number(chance)}",
    )
    return number(run.scores[split][metric]), [tag("div.note", remark) for remark in remarks if remark]


def scores(groups: Sequence[Group]) -> list[Html]:
    """Runs share a table if they have their recipe or their main metric in common."""
    families: list[list[Group]] = []
    for group in filter(lambda group: group.splits, groups):
        if family := next((family for family in families if any(_comparable(group, g) for g in family)), None):
            family.append(group)
        else:
            families.append([group])
    return [_score_table(family, named=len(groups) > 1 or len(groups[0].runs) > 1) for family in families]


def _comparable(group: Group, other: Group) -> bool:
    ours, theirs = group.runs[0], other.runs[0]
    return ours.recipe == theirs.recipe or (ours.metric == theirs.metric != "")


def _score_table(groups: Sequence[Group], named: bool) -> Html:
    columns = [(group, split) for group in groups for split in group.splits]
    runs = [run for group in groups for run in group.runs]
    main = {run.metric for run in runs}
    holders = collections.Counter(metric for run in runs for metric in distinct(itertools.chain(*run.scores.values())))

    def origin(label: str, text: Callable[[Evaluation], str | None], least: int) -> Content:
        """A row, if at least so many different things can be said."""
        cells = [
            distinct(filter(None, (text(run.evaluations[split]) for run in group.runs if split in run.scores)))
            for group, split in columns
        ]
        shown = len({said for cell in cells for said in cell}) >= least
        return _row(label, (tag("td.text", some(cell, 3) or _ABSENT) for cell in cells), "note") if shown else None

    head = (
        _row("", (_heading(group, len(group.splits)) for group in groups)) if named else None,
        _row("", (tag("th", split, scope="col") for _, split in columns)),
    )
    body = (
        origin("model", lambda one: one.model, 1),
        origin("data", lambda one: one.data, 2),
        origin("options", lambda one: options_text(one, runs), 1),
        origin("after step", lambda one: str(one.step or ""), 1),
        origin("size", lambda one: one.size, 1),
        (
            _row(metric, (_score(group, split, metric) for group, split in columns), "main" * (metric in main))
            for metric in sorted(holders, key=lambda metric: (metric not in main, -holders[metric]))
        ),
    )
    return _table(head, body)


def _score(group: Group, split: str, metric: str) -> Html:
    if not (values := group.values(split, metric)):
        return tag("td", _ABSENT)
    mean, deviation = mean_and_deviation(list(values.values()))
    spread = None if math.isnan(deviation) else tag("span.note", f" ± {number(deviation, like=mean)}")
    fewer = tag("span.note", f" ({len(values)} of {len(group.runs)})") if len(values) < len(group.runs) else None
    each = "\n".join(f"{name}: {number(value)}" for name, value in values.items())
    return tag("td.bad" if math.isnan(mean) else "td", number(mean), spread, fewer, title=each)


def settings(groups: Sequence[Group]) -> list[Html]:
    groups = [group for group in groups if not group.runs[0].parent]
    runs = [run for group in groups for run in group.runs]
    differing, parts = differing_settings(runs), []
    if differing:
        rows = (_row(key, (_setting(group.runs, key) for group in groups)) for key in differing)
        table = _table(_row("", (_heading(group, 1) for group in groups)), rows)
        parts.append(table if len(differing) <= _UNFOLDED_SETTINGS else folded(f"{len(differing)} that differ", table))
    if same := [key for key in distinct(key for run in runs for key in run.settings) if key not in differing]:
        label = f"{len(same)} that are the same" if len(runs) > 1 else f"All {len(same)}"
        parts.append(folded(label, _table(None, (_row(key, _setting(runs, key)) for key in same))))
    return parts


def _setting(runs: Sequence[Run], key: str) -> Html:
    texts = distinct(setting_text(run.settings[key]) for run in runs if key in run.settings)
    return tag("td.text", ", ".join(texts) if texts else _ABSENT)


def _heading(group: Group, columns: int) -> Html:
    run, count = group.runs[0], len(group.runs)
    remark = f"{count} seeds" if count > 1 else "" if run.complete else run.state
    return tag("th.group", tag("bdi", group.name), tag("div.note", remark), colspan=columns, scope="col")


def _row(label: str, cells: Iterable[Html] | Html, classes: str = "") -> Html:
    return tag(f"tr.{classes}", tag("th", label, scope="row"), cells)


def _table(head: Content, body: Content) -> Html:
    return tag("div.table", tag("table", tag("thead", head), tag("tbody", body)))
