"""`--profile`: a trace of a few steps, for XProf."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from vlp_jax.console import log
from vlp_jax.errors import UserError

_STEPS, _WARM_UP = 5, 20


def profiled_steps(first: int | None, done: int, steps: int) -> range:
    """From `first`; with 0, once the objectives have most likely compiled; with None, none."""
    if first is None:
        return range(0)
    first = first or max(done + 1, min(done + _WARM_UP, steps - _STEPS) + 1)
    if first <= done or done >= steps:  # The command that began a run must also continue it.
        log.warning(f"--profile traces nothing, since the run is at step {done} already.")
        return range(0)
    if first > steps:
        raise UserError(f"--profile={first} lies after the run's end. Give one of {done + 1} to {steps}.")
    return range(first, min(first + _STEPS, steps + 1))


class Profiler(contextlib.ExitStack):
    """Leaving it writes a trace that a stop or a fault has cut short."""

    def __init__(self, folder: Path, steps: range) -> None:
        super().__init__()
        self._folder, self._steps = folder, steps

    @contextlib.contextmanager
    def around(self, step: int, finish: Callable[[], None]) -> Iterator[None]:
        """`finish` waits for the steps that are queued."""
        if step not in self._steps:
            yield
            return
        if step == self._steps[0]:
            finish()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the loop, and flood the trace if a step compiles.
            self.callback(log.info, f"Traced from step {step}. To look at it: xprof --logdir {self._folder}")
            self.enter_context(jax.profiler.trace(self._folder, profiler_options=options))
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if step == self._steps[-1]:
            finish()
            self.close()
