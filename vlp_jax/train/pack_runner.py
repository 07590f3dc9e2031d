"""Inference over a task's packs on all devices, for evaluation, mining and prediction."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from clu.metrics import Average
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import PackPlan, PackStream, Task
from vlp_jax.nn.parameters import Params, put_on_devices
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import AXIS, local_pack_range, replicated, shard_packs
from vlp_jax.train.recipe import Loss, Outcome, PackPredictions, PredictionTable, Runner

PerExample = Callable[[Params, Pack], jax.Array]  # gives a row for each of a pack's examples
_SEED = 0  # Masks and batches are the same in every evaluation of every run, so that scores can be compared.


@dataclasses.dataclass(frozen=True)
class PackRunner:
    """The engine's `Runner`, once `using` has given it weights. Its copies share their compiled programs."""

    mesh: Mesh
    check_stop: Callable[[], None] = lambda: None
    params: Params = dataclasses.field(default_factory=dict)
    step: int = 0
    offer: Callable[[PredictionTable], None] = lambda table: None
    keep: Callable[[str, str], None] = lambda name, text: None
    _programs: dict[str, Callable[[Params, Pack], Any]] = dataclasses.field(default_factory=dict)

    def map(self, name: str, function: Callable[[Params, Pack], Any], task: Task) -> Iterator[tuple[PackPlan, Any]]:
        """Yield each pack's plan and result. A process loads only its own devices' packs, and gets all results."""
        if name not in self._programs:
            self._programs[name] = self._compiled(name, function)
        stream = PackStream(task, name, _SEED)
        local = local_pack_range(self.mesh.size, self.mesh)
        planned = ((cursor, stream.plan(cursor)) for cursor in stream.first_epoch())
        running: list[tuple[PackPlan, Any, int]] = []
        while True:  # Each group of packs loads while the group before it runs.
            self.check_stop()
            group = list(itertools.islice(planned, self.mesh.size))
            results = None
            if group:
                packs = [stream.load(cursor, plan) for cursor, plan in group[local.start : local.stop]]
                results = self._programs[name](self.params, shard_packs(packs or [stream.empty], self.mesh))
            for plan, earlier, row in running:
                yield plan, jax.tree.map(lambda rows, row=row: np.asarray(rows)[row], earlier)
            if not group:
                return
            running = [(plan, results, row) for row, (_, plan) in enumerate(group)]

    def outcome(
        self, name: str, loss: Loss, task: Task, predictions: PackPredictions | None = None
    ) -> dict[str, float]:
        """Return the mean `loss` and metrics over a task. With `predictions`, also offer their table."""

        def loss_and_predictions(params: Params, pack: Pack) -> tuple[Outcome, Any]:
            outcome = loss(params, pack, None).sums()
            return outcome, predictions.predict(params, pack) if predictions else None

        total = None
        examples: list[tuple[PackPlan, Any, int]] = []
        for plan, (outcome, predicted) in self.map(name, loss_and_predictions, task):
            total = outcome if total is None else add_outcomes(total, outcome)
            if predictions:
                examples += [(plan, predicted, place) for place in range(plan.examples)]
        if predictions:
            row = predictions.row
            self.offer(PredictionTable(predictions.name, len(examples), lambda number: row(*examples[number])))
        return {} if total is None else means(total)

    def using(self, weights: Mapping[str, Any], step: int = 0) -> "PackRunner":
        """Return a runner with these weights. Sliced ones are gathered here, once for all packs."""
        return dataclasses.replace(self, params=put_on_devices(weights, replicated(self.mesh)), step=step)

    def _compiled(self, name: str, function: Callable[[Params, Pack], Any]) -> Callable[[Params, Pack], Any]:
        def on_device(params: Params, packs: Pack) -> Any:
            pack = jax.tree.map(lambda rows: rows[0], packs)
            return jax.tree.map(lambda array: array[None], function(params, pack))

        on_device.__name__ = f"evaluate_{name}"
        sharded = jax.shard_map(on_device, mesh=self.mesh, in_specs=(P(), P(AXIS)), out_specs=P(AXIS))
        return jax.jit(sharded, out_shardings=replicated(self.mesh) if hosts.several() else None)


def add_outcomes(first: Outcome, second: Outcome) -> Outcome:
    """Add two outcomes on the host, in float64, since counts of feature values soon pass 32 bits."""
    first, second = jax.tree.map(np.float64, (first.sums(), second.sums()))
    return jax.tree.map(Average.merge, first, second, is_leaf=lambda node: isinstance(node, Average))


def means(outcome: Outcome) -> dict[str, float]:
    """Return the mean `loss`, its terms if there are several, and the metrics."""
    terms = {name: float(term.compute()) for name, term in outcome.terms.items() if term.count}
    metrics = {name: float(metric.compute()) for name, metric in outcome.metrics.items() if metric.count}
    shown_terms = terms if len(outcome.terms) > 1 else {}
    return {"loss": sum(terms.values())} | shown_terms | metrics


def by_pack(runner: Runner, name: str, function: PerExample, task: Task) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the numbers of each pack's examples, and their results."""
    for plan, results in runner.map(name, function, task):
        yield plan.drawn["example"], results[: plan.examples]


def collect(runner: Runner, name: str, function: Callable[[Params, Pack], Any], task: Task) -> Any:
    """Return every example's result, in the order of the task's examples. A result is an array, or a dict of them."""
    whole = None
    for plan, results in runner.map(name, function, task):
        if whole is None:
            whole = jax.tree.map(lambda rows: np.empty((len(task), *rows.shape[1:]), rows.dtype), results)
        for all_rows, rows in zip(jax.tree.leaves(whole), jax.tree.leaves(results), strict=True):
            all_rows[plan.drawn["example"]] = rows[: plan.examples]
    return np.zeros(0, np.float32) if whole is None else whole
