"""Runs a recipe's evaluation functions over the devices."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from clu.metrics import Average
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import PackPlan, PackStream, Task
from vlp_jax.nn.parameters import Params, placed
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import AXIS, deal, own_places, replicated
from vlp_jax.train.predictions import PackPredictions, PredictionTable
from vlp_jax.train.recipe import Loss, Outcome, Runner

_SEED = 0  # Masks and batches are the same in every evaluation of every run, so that scores can be compared.


@dataclasses.dataclass(frozen=True)
class PackRunner:
    """A `Runner`, once `using` has given it weights. Its copies share their compiled programs."""

    mesh: Mesh
    check_stop: Callable[[], None] = lambda: None
    params: Params = dataclasses.field(default_factory=dict)
    step: int = 0
    offer: Callable[[PredictionTable], None] = lambda table: None
    keep: Callable[[str, str], None] = lambda name, text: None
    _programs: dict[str, Callable[[Params, Pack], Any]] = dataclasses.field(default_factory=dict)

    def map(self, name: str, function: Callable[[Params, Pack], Any], task: Task) -> Iterator[tuple[PackPlan, Any]]:
        """A process loads only the packs of its own devices, and gets the results of all."""
        if name not in self._programs:
            self._programs[name] = self._compiled(name, function)
        stream, own = PackStream(task, name, _SEED), own_places(self.mesh.size, self.mesh)
        planned = ((cursor, stream.plan(cursor)) for cursor in stream.first_epoch())
        running: list[tuple[PackPlan, Any, int]] = []
        while True:  # Each group of packs loads while the group before it runs.
            self.check_stop()
            group, results = list(itertools.islice(planned, self.mesh.size)), None
            if group:
                packs = [stream.load(*one) for one in group[own.start : own.stop]] or [stream.empty]
                results = self._programs[name](self.params, deal(packs, self.mesh))
            for plan, earlier, row in running:
                yield plan, jax.tree.map(lambda rows, row=row: np.asarray(rows)[row], earlier)
            if not group:
                return
            running = [(plan, results, row) for row, (_, plan) in enumerate(group)]

    def outcome(self, name: str, loss: Loss, task: Task, guesses: PackPredictions | None = None) -> dict[str, float]:
        def both(params: Params, pack: Pack) -> tuple[Outcome, Any]:
            return loss(params, pack, None).sums(), guesses and guesses.guess(params, pack)

        total, examples = None, list[tuple[PackPlan, Any, int]]()
        for plan, (outcome, guessed) in self.map(name, both, task):
            total = outcome if total is None else merge(total, outcome)
            examples += [(plan, guessed, place) for place in range(plan.examples)] if guesses else []
        if guesses:
            self.offer(PredictionTable(guesses.name, len(examples), lambda number: guesses.row(*examples[number])))
        return {} if total is None else means(total)

    def using(self, weights: Mapping[str, Any], step: int = 0) -> "PackRunner":
        """Sliced weights are gathered here, once for all packs."""
        return dataclasses.replace(self, params=placed(weights, replicated(self.mesh)), step=step)

    def _compiled(self, name: str, function: Callable[[Params, Pack], Any]) -> Callable[[Params, Pack], Any]:
        def on_device(params: Params, packs: Pack) -> Any:
            return jax.tree.map(lambda x: x[None], function(params, jax.tree.map(lambda rows: rows[0], packs)))

        on_device.__name__ = f"evaluate_{name}"
        sharded = jax.shard_map(on_device, mesh=self.mesh, in_specs=(P(), P(AXIS)), out_specs=P(AXIS))
        return jax.jit(sharded, out_shardings=replicated(self.mesh) if hosts.several() else None)


def merge(first: Outcome, second: Outcome) -> Outcome:
    """On the host, in float64: counts of feature values soon pass 32 bits."""
    first, second = jax.tree.map(np.float64, (first.sums(), second.sums()))
    return jax.tree.map(Average.merge, first, second, is_leaf=lambda node: isinstance(node, Average))


def means(outcome: Outcome) -> dict[str, float]:
    """`loss`, its terms if there are several, and the metrics."""
    terms, metrics = ({name: float(a.compute()) for name, a in group.items() if a.count} for group in outcome[:2])
    return {"loss": sum(terms.values())} | (terms if len(outcome.terms) > 1 else {}) | metrics


PerExample = Callable[[Params, Pack], jax.Array]


def by_pack(runner: Runner, name: str, function: PerExample, task: Task) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The numbers of each pack's examples, and their results."""
    for plan, results in runner.map(name, function, task):
        yield plan.drawn["example"], results[: plan.examples]


def collected(runner: Runner, name: str, function: PerExample, task: Task) -> np.ndarray:
    """The results in the order of the task's examples."""
    whole = np.zeros(0, np.float32)
    for examples, results in by_pack(runner, name, function, task):
        if not len(whole):
            whole = np.empty((len(task), *results.shape[1:]), results.dtype)
        whole[examples] = results
    return whole
