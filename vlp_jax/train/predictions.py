"""What an evaluation predicted for each example."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import PackPlan
from vlp_jax.nn.parameters import Params

Row = Mapping[str, Any]  # one example's line in a file of predictions


@dataclasses.dataclass(frozen=True)
class PredictionTable:
    """What an evaluation predicted for each example, as a function from the example's number to its row.

    A row is made only if it is saved, and only by the first process, so `row` must not use the devices.
    """

    name: str
    examples: int
    row: Callable[[int], Row]


@dataclasses.dataclass(frozen=True)
class PackPredictions:
    """The way to get a `PredictionTable` from the packs on which a loss is evaluated."""

    name: str
    predict: Callable[[Params, Pack], Any]  # It is compiled together with the loss, so that the model runs once.
    row: Callable[[PackPlan, Any, int], Row]  # of a pack's plan, its predictions, and an example's place in it
