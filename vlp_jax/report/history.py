"""A run's metrics.jsonl as one series for each key. The file may be huge, damaged, or still being written."""

import array
import collections
import dataclasses
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_LARGEST = 1e150  # Anything beyond counts as infinite, so that sums and squares stay finite.


class Series(NamedTuple):
    step_N: np.ndarray  # ascending
    value_N: np.ndarray  # NaN for whatever was not a finite number


@dataclasses.dataclass(frozen=True)
class History:
    series: dict[str, Series] = dataclasses.field(default_factory=dict)
    step: int = 0  # the last
    damaged: tuple[int, ...] = ()  # the numbers of lines that were passed over


def read_history(path: Path) -> History:
    """A last line without its end is one that is being written, or that a kill cut short, and so no damage."""
    blocks: dict[tuple[str, ...], array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    damaged = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if entry := _entry(line):
                blocks[tuple(entry)].extend(_floats([number, *entry.values()]))
            elif line.strip() and line.endswith(b"\n"):
                damaged.append(number)
    parts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for keys, block in blocks.items():
        table_NK = np.frombuffer(block).reshape(-1, 1 + len(keys))
        for column, key in enumerate(keys, 1):
            parts[key].append(table_NK[:, [0, 1 + keys.index("step"), column]])
    series = {key: _series(np.concatenate(own)) for key, own in parts.items()}
    steps = series.pop("step", None)
    return History(series, int(steps.step_N[-1]) if steps else 0, tuple(damaged))


def as_float(value: Any) -> float:
    return float(value) if isinstance(value, int | float) and abs(value) < _LARGEST else math.nan


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
        return entry if 0 <= entry["step"] < 2**53 else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _floats(values: list[Any]) -> "array.array[float]":
    try:
        return array.array("d", values)
    except (TypeError, OverflowError):
        return array.array("d", map(as_float, values))


def _series(table_N3: np.ndarray) -> Series:
    """From line numbers, steps and values. Of a step that stands twice, the later line counts."""
    _, step_N, value_N = table_N3[np.lexsort((table_N3[:, 0], table_N3[:, 1]))].T
    last_N = np.append(step_N[1:] != step_N[:-1], True)
    return Series(step_N[last_N], np.where(np.abs(value_N) < _LARGEST, value_N, np.nan)[last_N])
