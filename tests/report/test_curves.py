"""From metrics.jsonl to charts."""

import json
import math
import random
import re

import numpy as np
import pytest

from tests.report.pages import parsed
from vlp_jax.report.curves import Curve, chart
from vlp_jax.report.runs import Series, read_history

VALUES = [0, 1, -2.5, 1e-300, 1e140, 1e308, 10**400, math.inf, math.nan, None, "text", [1], {"a": 1}]
RUBBISH = [b"\0\0\0", b'{"step": 1, "a"', b"[]", b"7", b'{"a": 1}', b'{"step": "x"}', b'{"step": -1}', b"\xff\xfe{"]


def drawn(values, **options):
    series = Series(1.0 + np.arange(len(values)), np.array(values, float))
    return parsed(chart("loss", [Curve("run", "c0", series)], len(values), **options))


def points(path):
    return np.array([pair.split(",") for pair in re.findall(r"[^ M]+", path.attributes["d"])], float).reshape(-1, 2)


@pytest.mark.parametrize("seed", range(30))
def test_a_log_reads_as_its_whole_lines_do(tmp_path, seed):
    rng, lines, expected, damaged = random.Random(seed), [], {}, []
    for number in range(1, rng.randrange(1, 40)):
        if rng.random() < 0.2:
            lines.append(rng.choice(RUBBISH))
            damaged.append(number)
            continue
        step, entry = rng.randrange(20), {key: rng.choice(VALUES) for key in rng.sample("abcd", rng.randrange(4))}
        lines.append(json.dumps(entry | {"step": step}).encode())
        for key, value in entry.items():
            usable = isinstance(value, int | float) and abs(value) < 1e150
            expected.setdefault(key, {})[step] = value if usable else math.nan
    end = rng.choice([b"\n", b"\r\n"])
    (tmp_path / "log").write_bytes(b"".join(line + end for line in lines) + b'{"step": 99, "a')

    history = read_history(tmp_path / "log")

    assert history.damaged == tuple(damaged) and history.series.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_array_equal(np.transpose(history.series[key]), sorted(values.items()))


@pytest.mark.parametrize("log_scale", [False, True])
def test_points_lie_where_the_axes_say(log_scale):
    values = [4000, 300, 20, 1, 0.5]
    figure = drawn(values, may_be_log=log_scale)
    scale = np.log10 if log_scale else np.asarray
    x_N, y_N = points(figure.all("path.line")[0]).T
    across, up = (
        np.array([(float(t.attributes[axis]), float(t.text.replace("k", "e3"))) for t in figure.all(f"text.{axis}")]).T
        for axis in "xy"
    )
    np.testing.assert_allclose(x_N, np.polyval(np.polyfit(across[1], across[0], 1), range(1, 6)), atol=0.2)
    baseline = 4  # of a label, below its line
    np.testing.assert_allclose(y_N, np.polyval(np.polyfit(scale(up[1]), up[0] - baseline, 1), scale(values)), atol=0.2)
    assert ("log scale" in figure.text) == log_scale


@pytest.mark.parametrize("seed", range(40))
def test_any_series_stays_inside_a_chart_with_distinct_labels(seed):
    rng = np.random.default_rng(seed)
    size, spread = 10.0 ** rng.integers(-12, 12), rng.choice([0, 1e-9, 1, 8])
    value_N = rng.choice([-1, 0, 1, 1]) * size * np.exp(spread * rng.normal(size=rng.choice([1, 2, 50, 900])))
    value_N[rng.random(len(value_N)) < rng.choice([0, 0, 0.3, 1])] = np.nan
    figure = drawn(value_N, may_be_log=bool(seed % 2), from_zero=bool(seed % 3))
    for path in (*figure.all("path.line"), *figure.all("path.band")):
        assert ((points(path) >= 0) & (points(path) <= (360, 200))).all()
    labels = [label.text for label in figure.all("text.y")]
    assert 1 < len(labels) == len(set(labels)) and bool(figure.all("path.nan")) == np.isnan(value_N).any()


def test_a_long_series_is_thinned_but_keeps_its_spike():
    value_N = np.ones(200_000)
    value_N[123_456] = 50
    figure = drawn(value_N)
    line, band = (points(figure.all(f"path.{name}")[0]) for name in ("line", "band"))
    assert len(line) == 200 and band[:, 1].min() < 25 and line[:, 1].min() > 150
