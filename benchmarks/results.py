"""From the figures of each round to a benchmark's result."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import jax


def summarised(rounds: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    medians = {key: round(statistics.median(one[key] for one in rounds), 3) for key in rounds[0]}
    spread = [round(extreme(one["ratio"] for one in rounds), 3) for extreme in (min, max)]
    return medians | {"ratio_spread": spread, "device": jax.devices()[0].device_kind, "jax": jax.__version__}
