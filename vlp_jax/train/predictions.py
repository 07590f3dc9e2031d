"""What an evaluation predicted for each example, as JSON Lines."""

import dataclasses
import json
import math
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files
from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import PackPlan
from vlp_jax.nn.parameters import Params

SAMPLE = 24
Row = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class PredictionTable:
    """A row is made only if it is saved, and only by the first process, so `row` must not use the devices."""

    name: str
    examples: int
    row: Callable[[int], Row]


@dataclasses.dataclass(frozen=True)
class PackPredictions:
    """How to get a `PredictionTable` from the packs on which a loss is evaluated."""

    name: str
    guess: Callable[[Params, Pack], Any]  # is compiled together with the loss, so that the model runs once
    row: Callable[[PackPlan, Any, int], Row]  # of a pack's plan, its guesses, and an example's place in it


def save(path: Path, table: PredictionTable, whole: bool) -> int:
    """Returns the number of rows. A sample is the same in every evaluation of a split."""
    every = range(table.examples)
    numbers = every if whole else sorted(random.Random(0).sample(every, min(SAMPLE, len(every))))
    # A name that is not Unicode gets the escape that JSON has for it.
    with files.staged(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number in numbers:
            file.write(json.dumps(_plain(table.row(number)), ensure_ascii=False) + "\n")
    return len(numbers)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value
