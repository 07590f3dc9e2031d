"""Times a case in bfloat16 against our own float32. PyTorch takes no part, and `ratio` is float32's time over ours."""

import dataclasses
from collections.abc import Callable
from typing import Any

from benchmarks.alternation import Case
from benchmarks.results import summarised
from benchmarks.trial import Trial
from vlp_jax.console import log
from vlp_jax.precision import has_quick_bfloat16

# One side of the comparison: the seconds for a unit of the case, in the round of that number.
Side = Callable[[int], float]


def compare_case(kind: type[Case], trial: Trial) -> dict[str, Any]:
    """Compare the precisions on one of the cases that otherwise run against PyTorch."""
    layers = min(trial.layers, kind.most_layers or trial.layers)

    def prepare(precision: str) -> Side:
        scratch = trial.scratch / precision
        scratch.mkdir()
        overrides = {**trial.overrides, "precision": precision}
        case = kind(dataclasses.replace(trial, layers=layers, scratch=scratch, overrides=overrides))
        case.prepare()
        return lambda number: case.our_turn(number).seconds

    return compare_sides(prepare, trial.rounds, kind.unit) | {"layers": layers, "overrides": dict(trial.overrides)}


def compare_sides(prepare: Callable[[str], Side], rounds: int, unit: str) -> dict[str, Any]:
    """Prepare a side for each precision, warm both up, and time them in turns. Who ends a round begins the next."""
    if not has_quick_bfloat16():
        log.warning("This CPU or this JAX only emulates bfloat16, so precision=auto is float32 here.")
    log.info("Compiling and warming up both sides.")
    sides = {precision: prepare(precision) for precision in ("float32", "bfloat16")}
    for side in sides.values():
        side(0)
    results = []
    for number in range(rounds):
        rates = {precision: 1 / sides[precision](number) for precision in sorted(sides, reverse=number % 2 == 1)}
        narrow, wide = rates["bfloat16"], rates["float32"]
        log.info(f"round {number + 1}: {narrow:,.4g} {unit}/s against {wide:,.4g} in float32")
        results.append({"ratio": narrow / wide, "per_second": narrow, "baseline_per_second": wide})
    facts = {"unit": unit, "precision": "bfloat16", "baseline": "float32", "emulated": not has_quick_bfloat16()}
    return summarised(results) | facts
