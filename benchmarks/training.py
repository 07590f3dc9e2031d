"""The training cases: base size, one published micro-batch a step, in a published task mix."""

import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import flickr_like
from benchmarks.baseline import Baseline, Batch, baseline, collate, token_buckets
from benchmarks.flops import matmul_flops, needed_flops
from benchmarks.memory import release_memory
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from vlp_jax.console import log
from vlp_jax.data.streams import PackPlan, PackStream
from vlp_jax.train.mesh import deal
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.step import Report, Stepper

_CASES = {  # the baseline's model, and one cycle of the mix
    "pretrain": ("Towers", ("itm", "mlm", "itm", "mrfr", "itm", "mlm", "itm", "mrckl")),
    "uniter_pretrain": ("Uniter", ("itm", "mlm", "mrfr", "itm", "mlm", "mrckl")),
}


class Trainer:
    report: Report  # of the latest step

    def __init__(self, base: BaseModel, cycle: tuple[str, ...]) -> None:
        self.base, self.cycle = base, cycle
        self.tasks: dict[str, Any] = {source.objective: source.task for source in base.recipe.sources()}
        self._streams = {name: PackStream(task, name, base.settings.seed) for name, task in self.tasks.items()}
        self._cursors = {name: stream.first_epoch() for name, stream in self._streams.items()}
        roles = {path: base.recipe.role(path) for path in base.params}
        self._stepper = Stepper(base.recipe.objectives, roles, base.settings, base.mesh)
        self._state = self._stepper.initial_state(base.params)

    def step(self, objective: str) -> tuple[float, PackPlan]:
        stream, cursor = self._streams[objective], next(self._cursors[objective])
        packs = jax.block_until_ready(deal([stream.load(cursor)], self.base.mesh))
        began = time.perf_counter()
        self._state, self.report = jax.block_until_ready(self._stepper.steps[objective](self._state, packs))
        seconds = time.perf_counter() - began
        if self.report.skipped:
            raise RuntimeError(f"Our {objective} step was not finite.")
        return seconds, stream.plan(cursor)

    def epoch(self, objective: str) -> list[PackPlan]:
        stream = self._streams[objective]
        return [stream.plan(cursor) for cursor in stream.first_epoch()]

    def fill(self) -> float:
        """Over a whole epoch of each objective, part-empty last packs included, weighted by the mix."""
        tokens = slots = 0.0
        for name, stream in self._streams.items():
            tokens += self.cycle.count(name) * statistics.fmean(plan.tokens for plan in self.epoch(name))
            slots += self.cycle.count(name) * stream.task.shape.slots
        return tokens / slots


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    (model, cycle), rng, results = _CASES[case], np.random.default_rng(0), []
    with baseline(torch_python, model, layers, scratch) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        ours = Trainer(BaseModel(case, *flickr_like.write(scratch), layers), cycle)
        size = ours.base.settings.examples_per_pack
        buckets = {name: token_buckets(task, size, rng) for name, task in ours.tasks.items()}

        def batch_at(objective: str, place: float) -> tuple[str, Batch]:
            drawn = buckets[objective][int(place * len(buckets[objective]))]
            return objective, collate(ours.tasks[objective], drawn, rng)

        for objective in ours.tasks:
            ours.step(objective)
        release_memory()
        for objective in ours.tasks:
            theirs.run(*batch_at(objective, 0.99))
        for number in range(rounds):
            # The original's batches run from long to short, so a round takes evenly spaced ones.
            places = rng.permutation(np.arange(len(cycle)) + (number + 0.5) / rounds) / len(cycle)
            batches = [batch_at("itm", 0.25), *map(batch_at, cycle, places)]
            result = _their_turn(theirs, batches, towers=model == "Towers") | _our_turn(ours)
            speeds = result["tokens_per_second"], result["baseline_tokens_per_second"]
            log.info(f"round {number + 1}: {speeds[0]:,.0f} tokens/s against {speeds[1]:,.0f}")
            results.append({"ratio": speeds[0] / speeds[1]} | result)
    return summarised(results) | {"fill": round(ours.fill(), 4), "layers": layers, "torch": theirs.version}


def _their_turn(theirs: Baseline, batches: list[tuple[str, Batch]], towers: bool) -> dict[str, float]:
    """Each side's turn begins with an untimed step, in which it takes back the memory that it gave up."""
    seconds = sum([theirs.run(*batch) for batch in batches][1:])
    theirs.run("release")
    tokens = slots = 0
    for _, batch in batches[1:]:
        text, regions = batch["text_mask"].sum(1), batch["region_mask"].sum(1) + towers
        tokens += int(text.sum() + regions.sum())
        slots += len(text) * int(text.max() + regions.max() if towers else (text + regions).max())
    return {"baseline_tokens_per_second": tokens / seconds, "baseline_fill": tokens / slots}


def _our_turn(ours: Trainer) -> dict[str, float]:
    times, plans = zip(*[ours.step(objective) for objective in ("itm", *ours.cycle)][1:], strict=True)
    config, ceiling = ours.base.recipe.model.config, matmul_flops(activation_dtype(ours.base.settings.precision))
    release_memory()
    flops = sum(needed_flops(config, objective, plan) for objective, plan in zip(ours.cycle, plans, strict=True))
    return {
        "tokens_per_second": sum(plan.tokens for plan in plans) / sum(times),
        "ceiling_share": flops / sum(times) / ceiling,
        "ceiling_gflops": ceiling / 1e9,
    }
