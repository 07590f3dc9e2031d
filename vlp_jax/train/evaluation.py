"""Runs a recipe's evaluation functions over the devices."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from clu.metrics import Average
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vlp_jax import files
from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import PackPlan, PackStream, Task
from vlp_jax.models.parameters import Params
from vlp_jax.train.mesh import AXIS, deal, replicated
from vlp_jax.train.recipe import Loss, Outcome

_SEED = 0  # Masks and batches are the same in every evaluation of every run, so that scores can be compared.


class PackRunner:
    """A `Runner`. Set `params` before each evaluation; the compiled programs are kept."""

    def __init__(self, mesh: Mesh, predictions: Path | None = None) -> None:
        self.params: Params = {}
        self.step = 0
        self._mesh, self._predictions = mesh, predictions
        self._programs: dict[str, Callable[[Params, Pack], Any]] = {}

    def map(self, name: str, function: Callable[[Params, Pack], Any], task: Task) -> Iterator[tuple[PackPlan, Any]]:
        if name not in self._programs:
            self._programs[name] = self._compiled(name, function)
        stream = PackStream(task, name, _SEED)
        loaded = ((stream.plan(cursor), stream.load(cursor)) for cursor in stream.first_epoch())
        running: list[tuple[PackPlan, Any, int]] = []
        while True:  # Each group of packs loads while the group before it runs.
            group = list(itertools.islice(loaded, self._mesh.size))
            results = (
                self._programs[name](self.params, deal([pack for _, pack in group], self._mesh)) if group else None
            )
            for plan, earlier, row in running:
                yield plan, jax.tree.map(lambda rows, row=row: np.asarray(rows)[row], earlier)
            if not group:
                return
            running = [(plan, results, row) for row, (plan, _) in enumerate(group)]

    def outcome(self, name: str, loss: Loss, task: Task) -> dict[str, float]:
        outcomes = [outcome for _, outcome in self.map(name, lambda params, pack: loss(params, pack, None), task)]
        return means(functools.reduce(merge, outcomes)) if outcomes else {}

    def using(self, weights: Mapping[str, Any]) -> "PackRunner":
        other = PackRunner(self._mesh)
        other.params, other._programs = jax.device_put(dict(weights), replicated(self._mesh)), self._programs
        return other

    def keep(self, name: str, text: str) -> None:
        if self._predictions:
            files.write_text(self._predictions / name, text)

    def _compiled(self, name: str, function: Callable[[Params, Pack], Any]) -> Callable[[Params, Pack], Any]:
        def on_device(params: Params, packs: Pack) -> Any:
            return jax.tree.map(lambda x: x[None], function(params, jax.tree.map(lambda rows: rows[0], packs)))

        on_device.__name__ = f"evaluate_{name}"
        return jax.jit(jax.shard_map(on_device, mesh=self._mesh, in_specs=(P(), P(AXIS)), out_specs=P(AXIS)))


def merge(first: Outcome, second: Outcome) -> Outcome:
    """On the host, in float64: counts of feature values soon pass 32 bits."""
    first, second = jax.tree.map(np.float64, (first, second))
    return jax.tree.map(Average.merge, first, second, is_leaf=lambda node: isinstance(node, Average))


def means(outcome: Outcome) -> dict[str, float]:
    """`loss`, its terms if there are several, and the metrics."""
    terms, metrics = ({name: float(a.compute()) for name, a in group.items() if a.count} for group in outcome)
    return {"loss": sum(terms.values())} | (terms if len(outcome.terms) > 1 else {}) | metrics
