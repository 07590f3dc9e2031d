"""Which of the logged figures become charts, and under which heading."""

from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.report.charts import Line, chart
from vlp_jax.report.comparison import Group, distinct
from vlp_jax.report.markup import Content, Html, folded, tag
from vlp_jax.report.runs import Run
from vlp_jax.train import names

_TRAIN = "train/"
_OPTIMISER = ("loss", "grad_norm", "learning_rate", "skipped_steps", "loss_scale")
_THROUGHPUT = ("examples_per_second", "tokens_per_second", "utilisation", "fill", "data_wait_seconds")
_COLOURS, _DASHES, _UNFOLDED = 8, 4, 6
_SPANS_POWERS = ("loss", "grad_norm", "loss_scale")


def line_classes(groups: Sequence[Group]) -> dict[str, str]:
    """By run. Repeats share a colour and differ in dashes, unless there is nothing else to tell them from."""
    families = [group.runs for group in groups] if len(groups) > 1 else [[run] for run in groups[0].runs]
    looks = [
        (run.name, f"c{colour % _COLOURS}.d{(place + colour // _COLOURS) % _DASHES}")
        for colour, runs in enumerate(families)
        for place, run in enumerate(runs)
    ]
    return {name: f"{look}.r{number}" for number, (name, look) in enumerate(looks)}


def highlighting(runs: int) -> str:
    """CSS with which pointing at a run in the legend dims the others."""
    return "".join(
        f"body:has(.key.r{n}:is(:hover, :focus)) .series:not(.r{n}) {{ opacity: .1; }}\n" for n in range(runs)
    )


def swatch(classes: str) -> Html:
    return tag(f"svg.swatch.{classes}", tag("path.line", d="M2 4H26"), viewBox="0 0 28 8", aria_hidden="true")


def legend(runs: Sequence[Run], classes: Mapping[str, str]) -> Content:
    keys = [
        tag(f"span.key.{classes[r.name]}", swatch(classes[r.name]), r.name, tabindex=0) for r in runs if r.history.step
    ]
    return tag("div.legend", keys) if len(keys) > 1 else None


def sections(runs: Sequence[Run], classes: Mapping[str, str]) -> dict[str, Content]:
    """By heading. A section that would be empty is left out."""

    def lines_of(key: str) -> list[Line]:
        return [Line(r.name, classes[r.name], r.history.series[key]) for r in runs if key in r.history.series]

    def charts(keys: Sequence[str], from_zero: bool = False) -> Content:
        drawn = []
        for key, lines in zip(keys, map(lines_of, keys), strict=True):
            steps = max(run.history.step for run in runs if key in run.history.series)
            drawn.append(chart(key.removeprefix(_TRAIN), lines, steps, key.endswith(_SPANS_POWERS), from_zero))
        return tag("div.charts", drawn) if drawn else None

    keys = distinct(key for run in runs for key in run.history.series)
    speed = [_TRAIN + name for name in _THROUGHPUT if _TRAIN + name in keys]
    optimiser = [_TRAIN + name for name in _OPTIMISER if _TRAIN + name in keys]
    optimiser += [key for key in keys if key.endswith("/loss_scale") and key not in optimiser]
    others = [key for key in keys if key not in (*speed, *optimiser, f"{_TRAIN}epoch", "best_score")]
    objectives = sorted((key for key in others if key.startswith(_TRAIN)), key=_loss_first)
    headline = distinct(key for run in runs if (key := f"{run.eval_split}/{run.metric}") in keys)
    scores = [key for key in others if not key.startswith((_TRAIN, names.BEST)) and _moves(lines_of(key))]
    scores = distinct(headline + sorted(scores, key=lambda key: not key.endswith("loss")))
    rest = scores[_UNFOLDED:]
    found: dict[str, Content] = {
        "Evaluation": scores
        and [charts(scores[:_UNFOLDED]), folded(f"{len(rest)} more", charts(rest)) if rest else None],
        "Objectives": charts([key for key in objectives if key not in headline]),
        "Optimiser": charts([key for key in optimiser if not _is_idle(key, lines_of(key))]),
        "Throughput": charts(speed, from_zero=True),
    }
    return {heading: content for heading, content in found.items() if content}


def _loss_first(key: str) -> tuple[str, bool]:
    source, _, name = key.rpartition("/")
    return source, name != "loss"


def _moves(lines: Sequence[Line]) -> bool:
    """A figure that is scored once, or is a constant such as chance, is in the table alone."""
    return any(len(np.unique(line.series.value_N)) > 1 for line in lines)


def _is_idle(key: str, lines: Sequence[Line]) -> bool:
    usual = {f"{_TRAIN}skipped_steps": 0, f"{_TRAIN}loss_scale": 1}.get(key)
    return usual is not None and all((line.series.value_N == usual).all() for line in lines)
