"""Series over steps as an SVG chart, of bounded size however long they are."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from vlp_jax.report.history import Series
from vlp_jax.report.markup import Content, Html, number, tag

_WIDTH, _HEIGHT = 360, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 346, 10, 178
_MOST_POINTS, _MOST_DOTS, _MOST_BANDS = 200, 30, 4
_LOG_FROM = 300  # times the smallest value


class Line(NamedTuple):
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


def chart(title: str, lines: Sequence[Line], steps: float, may_be_log: bool = False, from_zero: bool = False) -> Html:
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


def _drawn(line: Line, thinned: _Thinned, x: _Axis, y: _Axis, banded: bool) -> Html:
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
