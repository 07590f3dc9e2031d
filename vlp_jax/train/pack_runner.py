"""Inference over a task's packs on all devices, for evaluation, mining and prediction."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from clu.metrics import Average
from jax.sharding import Mesh

from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import Cursor, PackPlan, PackStream, Task
from vlp_jax.data.user_examples import ExampleTask
from vlp_jax.iterators import THREADS, load_ahead
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.replicas import Program, Replicas
from vlp_jax.train.recipe import Loss, Outcome, PackPredictions, PredictionTable, Runner

PerExample = Callable[[Params, Pack], jax.Array]  # gives a row for each of a pack's examples
_SEED = 0  # Masks and batches are the same in every evaluation of every run, so that scores can be compared.


@dataclasses.dataclass(frozen=True)
class PackRunner:
    """The engine's `Runner`, once `using` has given it weights. Its copies share their compiled programs."""

    mesh: Mesh
    check_stop: Callable[[], None] = lambda: None
    replicas: Replicas | None = None
    step: int = 0
    offer: Callable[[PredictionTable], None] = lambda table: None
    keep: Callable[[str, str], None] = lambda name, text: None
    _programs: dict[str, Program] = dataclasses.field(default_factory=dict)

    @classmethod
    def local(cls, weights: Mapping[str, Any]) -> "PackRunner":
        """Return a runner for a predictor. It uses this process's devices, and for a single pack only the first."""
        replicas = Replicas(weights)
        return cls(replicas.mesh, replicas=replicas)

    def map(self, name: str, function: Callable[[Params, Pack], Any], task: Task) -> Iterator[tuple[PackPlan, Any]]:
        """Yield each pack's plan and result. A process loads only its own devices' packs, and gets all results."""
        assert self.replicas, "The runner has no weights."
        if name not in self._programs:
            self._programs[name] = Program(f"evaluate_{name}", function)
        with contextlib.closing(self.packs(name, task)) as packs:
            yield from self.replicas.map(self._programs[name], packs)

    def packs(self, name: str, task: Task) -> Generator[tuple[PackPlan, Pack], None, None]:
        """Yield a task's packs with their plans, in order. Another process's packs are left empty.

        Threads load them ahead. Worker processes would take longer to start than most evaluations take to load.
        """
        stream = PackStream(task, name, _SEED)
        is_local = [device.process_index == jax.process_index() for device in self.mesh.devices.flat]
        planned = ((number, cursor, stream.plan(cursor)) for number, cursor in enumerate(stream.first_epoch()))

        def load(item: tuple[int, Cursor, PackPlan]) -> tuple[PackPlan, Pack]:
            number, cursor, plan = item
            return plan, stream.load(cursor, plan) if is_local[number % len(is_local)] else stream.empty

        # This thread loads the first pack. That opens the task's files once, and a single query needs no other thread.
        # It loads all packs of a user's own examples, whose code may not be safe for threads.
        first = map(load, itertools.islice(planned, None if isinstance(task, ExampleTask) else 1))
        with contextlib.closing(load_ahead(load, planned, ahead=THREADS)) as rest:
            for number, loaded in enumerate(itertools.chain(first, rest)):
                if number % self.mesh.size == 0:
                    self.check_stop()
                yield loaded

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
        return dataclasses.replace(self, replicas=Replicas(weights, self.mesh), step=step)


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
