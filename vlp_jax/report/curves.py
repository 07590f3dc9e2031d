"""Series over steps as an SVG chart, of bounded size however long they are."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlp_jax.report.comparison import Group, distinct
from vlp_jax.report.markup import Content, Html, folded, number, tag
from vlp_jax.report.runs import Run, Series
from vlp_jax.train import names

_WIDTH, _HEIGHT = 360, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 346, 10, 178
_MOST_POINTS, _MOST_DOTS, _MOST_BANDS = 200, 30, 4
_LOG_FROM = 300  # times the smallest value


class Curve(NamedTuple):
    name: str
    classes: str  # of its colour and dashes, joined by dots
    series: Series


class _Thinned(NamedTuple):
    """Of each stretch of a series. A stretch without a finite value has NaN."""

    step_K: np.ndarray
    mean_K: np.ndarray
    low_K: np.ndarray
    high_K: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: int  # in the drawing
    end: int
    logarithmic: bool = False

    def at(self, value: np.ndarray | float) -> np.ndarray:
        place = np.log10(value) if self.logarithmic else np.asarray(value)
        share = (place - self.low) / (self.high - self.low)
        return np.asarray(self.start + (self.end - self.start) * share).round(1)

    def ticks(self, least: float = 0) -> dict[float, str]:
        """Round values, no closer than `least`, and their labels."""
        rough = max((self.high - self.low) / 6, least, self.logarithmic)
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        places = [gap * n for n in range(math.ceil(self.low / gap - 1e-9), math.floor(self.high / gap + 1e-9) + 1)]
        values = [10.0**place for place in places] if self.logarithmic else places
        return {value: _short(value) for value in values}


def chart(title: str, lines: Sequence[Curve], steps: float, may_be_log: bool = False, from_zero: bool = False) -> Html:
    """A long series shows the means of its stretches, over a band of their ranges. A mark on top stands for NaN."""
    thinned, banded = [_thinned(line.series) for line in lines], len(lines) <= _MOST_BANDS
    value_N = np.concatenate([part for one in thinned for part in (one[2:] if banded else [one.mean_K])])
    x, y = _Axis(0, max(steps, 1), _LEFT, _RIGHT), _value_axis(value_N[np.isfinite(value_N)], may_be_log, from_zero)
    drawn = (_drawn(line, one, x, y, banded) for line, one in zip(lines, thinned, strict=True))
    svg = tag("svg", _grid(x, y), drawn, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{title} by step")
    remarks = [
        *["log scale"] * y.logarithmic,
        *["has NaN"] * any(np.isnan(line.series.value_N).any() for line in lines),
        *[f"last {number(lines[0].series.value_N[-1])}"] * (len(lines) == 1),
    ]
    return tag("figure.chart", tag("figcaption", tag("b", title), tag("span.note", " · ".join(remarks))), svg)


def _thinned(series: Series) -> _Thinned:
    step_N, value_N = series
    start_K = np.arange(count := min(len(step_N), _MOST_POINTS)) * len(step_N) // count
    finite_K = np.add.reduceat(np.isfinite(value_N), start_K, dtype=int)
    mean_K = np.add.reduceat(np.nan_to_num(value_N), start_K) / np.where(finite_K, finite_K, np.nan)
    middle_K = np.add.reduceat(step_N, start_K) / np.diff(start_K, append=len(step_N))
    return _Thinned(middle_K, mean_K, np.fmin.reduceat(value_N, start_K), np.fmax.reduceat(value_N, start_K))


def _value_axis(value_N: np.ndarray, may_be_log: bool, from_zero: bool) -> _Axis:
    low, high = (float(value_N.min()), float(value_N.max())) if len(value_N) else (0.0, 1.0)
    if logarithmic := may_be_log and 0 < _LOG_FROM * low < high:
        low, high = math.log10(low), math.log10(high)
    elif from_zero:
        low = min(low, 0)
    size = max(abs(low), abs(high))
    margin = max(0.06 * (high - low), 0.002 * size) if size > 1e-100 else 1
    floor = 0 if low >= 0 and not logarithmic else -math.inf
    return _Axis(max(floor, low - margin), high + margin, _BOTTOM, _TOP, logarithmic)


def _grid(x: _Axis, y: _Axis) -> Content:
    rows = {float(y.at(value)): label for value, label in y.ticks().items()}
    return (
        tag("path.grid", d="".join(f"M{_LEFT} {at}H{_RIGHT}" for at in rows)),
        tag("path.axis", d=f"M{_LEFT} {_BOTTOM}H{_RIGHT}"),
        (tag("text.y", label, x=_LEFT - 6, y=round(at + 4, 1)) for at, label in rows.items()),
        (tag("text.x", label, x=x.at(step), y=_HEIGHT - 6) for step, label in x.ticks(least=1).items()),
    )


def _drawn(line: Curve, thinned: _Thinned, x: _Axis, y: _Axis, banded: bool) -> Html:
    (step_N, value_N), x_K, parts = line.series, x.at(thinned.step_K), list[Html]()
    finite = itertools.groupby(range(len(x_K)), lambda k: bool(np.isfinite(thinned.mean_K[k])))
    stretches = [list(places) for is_finite, places in finite if is_finite]
    if banded and len(step_N) > _MOST_POINTS:
        low_K, high_K = y.at(thinned.low_K), y.at(thinned.high_K)
        outlines = (_path([*x_K[own], *x_K[own[::-1]]], [*high_K[own], *low_K[own[::-1]]]) for own in stretches)
        parts.append(tag("path.band", d="".join(outlines)))
    y_K, title = y.at(thinned.mean_K), tag("title", f"{line.name}: {number(value_N[-1])} at step {step_N[-1]:,.0f}")
    parts.append(tag("path.line", title, d="".join(_path(x_K[own], y_K[own]) for own in stretches)))
    for k in (k for own in stretches if len(own) == 1 or len(x_K) <= _MOST_DOTS for k in own):
        title = tag("title", f"{line.name}: {number(thinned.mean_K[k])} at step {thinned.step_K[k]:,.0f}")
        parts.append(tag("circle", title, cx=x_K[k], cy=y_K[k], r=2.6))
    if len(bad_N := step_N[np.isnan(value_N)]):
        title = tag("title", f"{line.name}: not finite in {len(bad_N):,} entries, the first at step {bad_N[0]:,.0f}")
        parts.append(tag("path.nan", title, d="".join(f"M{at:g} 1v7" for at in np.unique(x.at(bad_N).round()))))
    return tag(f"g.series.{line.classes}", parts)


def _path(xs: Iterable[float], ys: Iterable[float]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in zip(xs, ys, strict=True))


def _short(value: float) -> str:
    size = abs(value)
    if 0 < size < 1e-4 or size >= 1e9:
        digits, power = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    unit, suffix = (1e6, "M") if size >= 1e6 else (1e3, "k") if size >= 1e3 else (1, "")
    return f"{value / unit:.5g}{suffix}"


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

    def lines_of(key: str) -> list[Curve]:
        return [Curve(r.name, classes[r.name], r.history.series[key]) for r in runs if key in r.history.series]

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


def _moves(lines: Sequence[Curve]) -> bool:
    """A figure that is scored once, or is a constant such as chance, is in the table alone."""
    return any(len(np.unique(line.series.value_N)) > 1 for line in lines)


def _is_idle(key: str, lines: Sequence[Curve]) -> bool:
    usual = {f"{_TRAIN}skipped_steps": 0, f"{_TRAIN}loss_scale": 1}.get(key)
    return usual is not None and all((line.series.value_N == usual).all() for line in lines)
