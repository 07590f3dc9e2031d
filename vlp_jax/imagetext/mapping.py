"""One result for each example of a task."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import Task
from vlp_jax.models.parameters import Params
from vlp_jax.train.recipe import Runner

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
