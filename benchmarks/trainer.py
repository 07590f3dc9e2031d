"""Our side of a training case: the real step, on packs that are loaded already."""

import statistics
import time
from typing import Any

import jax
import numpy as np

from benchmarks.alternation import Case, Memory
from benchmarks.flops import matmul_flops
from benchmarks.ours import BaseModel
from benchmarks.trial import accelerated, step_repeats
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import PackPlan, PackStream
from vlp_jax.precision import activation_dtype
from vlp_jax.train.distributed.mesh import shard_packs
from vlp_jax.train.profiling import peak_flops
from vlp_jax.train.step import Stepper, StepReport


class Trainer:
    report: StepReport  # of the latest step

    def __init__(self, base: BaseModel, mix: dict[str, int] | None = None, packs_per_step: int = 1) -> None:
        """`mix` has each objective's steps in a cycle. By default they take turns."""
        self.packs_per_step = packs_per_step
        self.base, self.mix = base, mix or dict.fromkeys(base.recipe.objectives, 1)
        self.tasks: dict[str, Any] = {source.objective: source.task for source in base.recipe.sources()}
        self._streams = {name: PackStream(self.tasks[name], name, base.settings.seed) for name in self.mix}
        self._cursors = {name: list(stream.first_epoch()) for name, stream in self._streams.items()}
        self.epochs = {name: list(map(self._streams[name].plan, own)) for name, own in self._cursors.items()}
        rules = {path: base.recipe.parameter_rule(path) for path in base.params}
        self.stepper = Stepper(base.recipe.objectives, rules, base.settings, base.mesh)
        self._state = self.stepper.initial_state(base.params)

    def compile(self) -> None:
        """Ahead of time, since a step on a CPU takes about as long as its compilation."""
        self.stepper.compile(self._state, {name: stream.empty for name, stream in self._streams.items()})

    def step(self, objective: str, number: int) -> tuple[float, PackPlan]:
        """Return the seconds of the epoch's step of that number, without loading, and its packs' plans as one."""
        packs, repeats = self._packs(objective, number), step_repeats()
        if accelerated():
            self._queue(objective, packs, 1)
        began = time.perf_counter()
        self._queue(objective, packs, repeats)
        seconds = (time.perf_counter() - began) / repeats
        if self.report.skipped:
            raise RuntimeError(f"Our {objective} step was not finite.")
        return seconds, _joined([self.epochs[objective][place] for place in self._places(objective, number)])

    def mean_examples(self, objective: str) -> float:
        """A step costs the same whatever its pack holds, so it may count as an epoch's mean, last packs included."""
        return statistics.fmean(plan.examples for plan in self.epochs[objective])

    def fill(self) -> float:
        """Over a whole epoch of each objective, part-empty last packs included, weighted by the mix."""
        tokens = slots = 0.0
        for name, steps in self.mix.items():
            tokens += steps * statistics.fmean(plan.tokens for plan in self.epochs[name])
            slots += steps * self.tasks[name].shape.slots
        return tokens / slots

    def _places(self, objective: str, number: int) -> list[int]:
        """Return where in the epoch a step's packs are."""
        first = number * self.packs_per_step
        return [place % len(self.epochs[objective]) for place in range(first, first + self.packs_per_step)]

    def _packs(self, objective: str, number: int) -> Pack:
        stream, cursors, plans = self._streams[objective], self._cursors[objective], self.epochs[objective]
        packs = [stream.load(cursors[place], plans[place]) for place in self._places(objective, number)]
        return jax.block_until_ready(shard_packs(packs, self.base.mesh))

    def _queue(self, objective: str, packs: Pack, steps: int) -> None:
        for _ in range(steps):
            self._state, self.report = self.stepper.steps[objective](self._state, packs)
        jax.block_until_ready((self._state, self.report))


def _joined(plans: list[PackPlan]) -> PackPlan:
    """Return a plan with the examples of all `plans`, to count by."""
    columns = jax.tree.map(lambda *parts: np.concatenate(parts), *[(plan.drawn, plan.starts) for plan in plans])
    return PackPlan(*columns)


class TrainingCase(Case):
    memory: Memory = "claimed"
    ours: Trainer

    def prepare(self) -> None:
        self.ours.compile()

    def our_claim(self) -> None:
        self.ours.step(next(iter(self.ours.mix)), 0)

    def shares(self, flops: float) -> dict[str, float]:
        dtype = activation_dtype(self.ours.base.settings.precision)
        ceiling = matmul_flops(dtype, self.ours.stepper.layout.compiler_options)
        shares, peak = (
            {"ceiling_share": flops / ceiling, "ceiling_gflops": ceiling / 1e9},
            peak_flops(jax.devices()[0], dtype),
        )
        return shares | {"utilisation": flops / peak} if peak else shares

    def facts(self) -> dict[str, Any]:
        fills = {name: round(fill, 4) for name, fill in ({"fill": self.ours.fill()} | self.fills()).items()}
        return fills | {"packs_per_step": self.ours.packs_per_step}

    def fills(self) -> dict[str, float]:
        """The baseline's, and ours if it is not that of the packs."""
        raise NotImplementedError
