"""The sections of curves: which logged figures get a chart, and how a chart is drawn as SVG."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlp_jax.metrics.classes import is_confusion
from vlp_jax.report.comparison import Group, distinct
from vlp_jax.report.markup import Content, Html, folded, number, tag
from vlp_jax.report.runs import Run, Series
from vlp_jax.train.workdir import contents

# The figures that the engine logs for every recipe.
_TRAIN = "train/"
_OPTIMISER = ("loss", "grad_norm", "learning_rate", "skipped_steps", "loss_scale")
_THROUGHPUT = ("examples_per_second", "tokens_per_second", "utilisation", "fill", "data_wait_seconds")
_MAY_BE_LOG = ("loss", "grad_norm", "loss_scale")  # endings of those that may span several powers of ten
_RESTING_VALUES = {"train/skipped_steps": 0, "train/loss_scale": 1}  # These get no chart while they stay so.

_UNFOLDED_SCORES = 6
_COLOURS, _DASHES = 8, 4  # as many as style.css has

_WIDTH, _HEIGHT = 360, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 346, 10, 178
_MOST_POINTS = 200  # of a curve, however long its series is
_MOST_DOTS = 30  # A curve with more points is only a line.
_MOST_BANDS = 4  # A chart with more curves shows no ranges.
_LOG_RATIO = 300  # of the largest value to the smallest, above which an axis may be logarithmic


class Curve(NamedTuple):
    """One run's series in a chart."""

    name: str
    classes: str  # the CSS classes of its colour and dashes, joined by dots
    series: Series


def sections(runs: Sequence[Run], classes: Mapping[str, str]) -> dict[str, Content]:
    """Return the charts of each section by its heading. `classes` are the runs' `line_classes`."""
    curves = {
        key: [Curve(run.name, classes[run.name], run.history.series[key]) for run in runs if key in run.history.series]
        for key in distinct(key for run in runs for key in run.history.series)
        if not is_confusion(key)
    }

    def charts(keys: Sequence[str], from_zero: bool = False) -> Content:
        figures = []
        for key in keys:
            steps = max(run.history.step for run in runs if key in run.history.series)
            title = key.removeprefix(_TRAIN)
            figures.append(chart(title, curves[key], steps, may_be_log=key.endswith(_MAY_BE_LOG), from_zero=from_zero))
        return tag("div.charts", figures) if figures else None

    throughput = [_TRAIN + name for name in _THROUGHPUT if _TRAIN + name in curves]
    optimiser = [_TRAIN + name for name in _OPTIMISER if _TRAIN + name in curves]
    optimiser = distinct(optimiser + [key for key in curves if key.endswith("/loss_scale")])
    others = [key for key in curves if key not in (*throughput, *optimiser, f"{_TRAIN}epoch", "best_score")]

    main_scores = [key for key in (f"{run.eval_split}/{run.metric}" for run in runs) if key in curves]
    not_scores = (_TRAIN, contents.BEST, contents.START)
    scores = [key for key in others if not key.startswith(not_scores) and _varies(curves[key])]
    scores = distinct(main_scores + sorted(scores, key=lambda key: not key.endswith("loss")))
    objectives = [key for key in others if key.startswith(_TRAIN) and key not in main_scores]

    evaluation = [charts(scores[:_UNFOLDED_SCORES])] if scores else []
    if more_scores := scores[_UNFOLDED_SCORES:]:
        evaluation.append(folded(f"{len(more_scores)} more", charts(more_scores)))
    return {
        "Evaluation": evaluation,
        "Objectives": charts(sorted(objectives, key=_loss_first)),
        "Optimiser": charts([key for key in optimiser if not _is_resting(key, curves[key])]),
        "Throughput": charts(throughput, from_zero=True),
    }


def _loss_first(key: str) -> tuple[str, bool]:
    source, _, name = key.rpartition("/")
    return source, name != "loss"


def _varies(curves: Sequence[Curve]) -> bool:
    """Return whether a figure is worth a chart. One that is scored once, or is constant like chance, is not."""
    return any(len(np.unique(curve.series.value_N)) > 1 for curve in curves)


def _is_resting(key: str, curves: Sequence[Curve]) -> bool:
    return key in _RESTING_VALUES and all((curve.series.value_N == _RESTING_VALUES[key]).all() for curve in curves)


# Telling the runs apart.


def line_classes(groups: Sequence[Group]) -> dict[str, str]:
    """Return the CSS classes of each run's line, by the run's name.

    Repeats share a colour and differ in dashes, unless there is nothing else to tell them from.
    """
    by_colour = [group.runs for group in groups] if len(groups) > 1 else [[run] for run in groups[0].runs]
    looks = [
        (run.name, f"c{colour % _COLOURS}.d{(place + colour // _COLOURS) % _DASHES}")
        for colour, runs in enumerate(by_colour)
        for place, run in enumerate(runs)
    ]
    return {name: f"{look}.r{index}" for index, (name, look) in enumerate(looks)}


def legend(runs: Sequence[Run], classes: Mapping[str, str]) -> Content:
    """Return the legend of all charts, unless they show only one run."""
    trained = [run.name for run in runs if run.history.step]
    keys = [tag(f"span.key.{classes[name]}", swatch(classes[name]), name, tabindex=0) for name in trained]
    return tag("div.legend", keys) if len(keys) > 1 else None


def swatch(classes: str) -> Html:
    """Return a short sample of a run's line."""
    return tag(f"svg.swatch.{classes}", tag("path.line", d="M2 4H26"), viewBox="0 0 28 8", aria_hidden="true")


def highlighting(runs: int) -> str:
    """Return the CSS with which pointing at a run in the legend dims the others."""
    return "".join(
        f"body:has(.key.r{n}:is(:hover, :focus)) .series:not(.r{n}) {{ opacity: .1; }}\n" for n in range(runs)
    )


# Drawing one chart.


class _Bins(NamedTuple):
    """A series cut into K stretches of steps. A stretch without a finite value has NaN."""

    step_K: np.ndarray
    mean_K: np.ndarray
    low_K: np.ndarray
    high_K: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Axis:
    """A map from the values between `low` and `high` to the coordinates between `start` and `end`."""

    low: float
    high: float
    start: int
    end: int
    logarithmic: bool = False  # If so, `low` and `high` are powers of ten.

    def at(self, value: np.ndarray | float) -> np.ndarray:
        place = np.log10(value) if self.logarithmic else np.asarray(value)
        share = (place - self.low) / (self.high - self.low)
        return np.asarray(self.start + (self.end - self.start) * share).round(1)

    def ticks(self, least_gap: float = 0) -> dict[float, str]:
        """Return a few round values, and their labels."""
        rough_gap = max((self.high - self.low) / 6, least_gap, 1 if self.logarithmic else 0)
        unit = 10.0 ** math.floor(math.log10(rough_gap))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough_gap)
        places = [gap * n for n in range(math.ceil(self.low / gap - 1e-9), math.floor(self.high / gap + 1e-9) + 1)]
        values = [10.0**place for place in places] if self.logarithmic else places
        return {value: _tick_label(value) for value in values}


def chart(
    title: str, curves: Sequence[Curve], steps: float, *, may_be_log: bool = False, from_zero: bool = False
) -> Html:
    """Draw curves over the steps.

    A long series shows the means of its stretches, over a band of their ranges. A mark on top stands for NaN.
    """
    binned = [_bin(curve.series) for curve in curves]
    banded = len(curves) <= _MOST_BANDS
    if banded:
        value_N = np.concatenate([edge_K for bins in binned for edge_K in (bins.low_K, bins.high_K)])
    else:
        value_N = np.concatenate([bins.mean_K for bins in binned])
    x = _Axis(0, max(steps, 1), _LEFT, _RIGHT)
    y = _value_axis(value_N[np.isfinite(value_N)], may_be_log=may_be_log, from_zero=from_zero)
    lines = (_draw_curve(curve, bins, x, y, banded=banded) for curve, bins in zip(curves, binned, strict=True))
    svg = tag("svg", _grid(x, y), lines, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=f"{title} by step")

    remarks = ["log scale"] if y.logarithmic else []
    if any(np.isnan(curve.series.value_N).any() for curve in curves):
        remarks.append("has NaN")
    if len(curves) == 1:
        remarks.append(f"last {number(curves[0].series.value_N[-1])}")
    return tag("figure.chart", tag("figcaption", tag("b", title), tag("span.note", " · ".join(remarks))), svg)


def _bin(series: Series) -> _Bins:
    step_N, value_N = series
    count = min(len(step_N), _MOST_POINTS)
    start_K = np.arange(count) * len(step_N) // count
    finite_K = np.add.reduceat(np.isfinite(value_N), start_K, dtype=int)
    mean_K = np.add.reduceat(np.nan_to_num(value_N), start_K) / np.where(finite_K, finite_K, np.nan)
    middle_K = np.add.reduceat(step_N, start_K) / np.diff(start_K, append=len(step_N))
    return _Bins(middle_K, mean_K, np.fmin.reduceat(value_N, start_K), np.fmax.reduceat(value_N, start_K))


def _value_axis(value_N: np.ndarray, *, may_be_log: bool, from_zero: bool) -> _Axis:
    low, high = (float(value_N.min()), float(value_N.max())) if len(value_N) else (0.0, 1.0)
    logarithmic = may_be_log and 0 < _LOG_RATIO * low < high
    if logarithmic:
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
        (tag("text.x", label, x=x.at(step), y=_HEIGHT - 6) for step, label in x.ticks(least_gap=1).items()),
    )


def _draw_curve(curve: Curve, bins: _Bins, x: _Axis, y: _Axis, *, banded: bool) -> Html:
    def tooltip(value: float, step: float) -> Html:
        return tag("title", f"{curve.name}: {number(value)} at step {step:,.0f}")

    step_N, value_N = curve.series
    x_K, y_K = x.at(bins.step_K), y.at(bins.mean_K)
    segments = _finite_segments(bins.mean_K)
    parts = []
    if banded and len(step_N) > _MOST_POINTS:
        low_K, high_K = y.at(bins.low_K), y.at(bins.high_K)
        outlines = (_path([*x_K[ks], *x_K[ks[::-1]]], [*high_K[ks], *low_K[ks[::-1]]]) for ks in segments)
        parts.append(tag("path.band", d="".join(outlines)))

    line = "".join(_path(x_K[ks], y_K[ks]) for ks in segments)
    parts.append(tag("path.line", tooltip(value_N[-1], step_N[-1]), d=line))
    dotted = [k for ks in segments if len(ks) == 1 or len(x_K) <= _MOST_DOTS for k in ks]
    parts += [tag("circle", tooltip(bins.mean_K[k], bins.step_K[k]), cx=x_K[k], cy=y_K[k], r=2.6) for k in dotted]

    bad_steps = step_N[np.isnan(value_N)]
    if len(bad_steps):
        text = f"{curve.name}: not finite in {len(bad_steps):,} entries, the first at step {bad_steps[0]:,.0f}"
        marks = "".join(f"M{at:g} 1v7" for at in np.unique(x.at(bad_steps).round()))
        parts.append(tag("path.nan", tag("title", text), d=marks))
    return tag(f"g.series.{curve.classes}", parts)


def _finite_segments(value_K: np.ndarray) -> list[list[int]]:
    """Return the indices of each unbroken sequence of finite values."""
    segments = itertools.groupby(range(len(value_K)), lambda k: math.isfinite(value_K[k]))
    return [list(indices) for is_finite, indices in segments if is_finite]


def _path(xs: Iterable[float], ys: Iterable[float]) -> str:
    return "M" + " ".join(f"{x:g},{y:g}" for x, y in zip(xs, ys, strict=True))


def _tick_label(value: float) -> str:
    size = abs(value)
    if 0 < size < 1e-4 or size >= 1e9:
        digits, power = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(power)}"
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if size >= unit:
            return f"{value / unit:.5g}{suffix}"
    return f"{value:.5g}"
