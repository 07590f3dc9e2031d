"""The training loop."""

import collections
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping

import jax

from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.data.streams import StepInfo
from vlp_jax.errors import Stopped, UserError
from vlp_jax.nn.parameters import Params
from vlp_jax.train.checkpoint.best import BestSelector
from vlp_jax.train.checkpoint.storage import Progress, Saver
from vlp_jax.train.distributed import hosts
from vlp_jax.train.loader import DataLoader
from vlp_jax.train.memory import return_freed_memory
from vlp_jax.train.profiling import Profiler
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import State, Stepper, StepReport
from vlp_jax.train.workdir.logs import LogInterval, MetricsLog


@dataclasses.dataclass
class Loop:
    """The loop that takes steps, and logs, saves and evaluates when each is due."""

    settings: Settings
    stepper: Stepper
    validate: Callable[[Params, int], Mapping[str, float]]  # scores the parameters of a step on `eval_split`
    selector: BestSelector
    metrics: MetricsLog
    saver: Saver
    loader: DataLoader
    check_stop: Callable[[], None]
    profiler: Profiler
    progress: Progress
    _unread: collections.deque[tuple[StepInfo, StepReport]] = dataclasses.field(default_factory=collections.deque)
    _interval: LogInterval = dataclasses.field(default_factory=LogInterval)
    _begun: set[str] = dataclasses.field(default_factory=set)  # the objectives that have had a step
    _note: str = "compiling"  # for the bar

    def run(self, state: State) -> State:
        """Train until the last step or until patience runs out, and return that state. A signal raises `Stopped`."""
        settings = self.settings
        step = self.progress.position.step
        try:
            with console.progress("training", settings.steps, step) as show:
                if self.progress.unscored:
                    self._evaluate(state)
                while step < settings.steps and not self.selector.out_of_patience(self.progress.best):
                    show(step, self._note)
                    self.check_stop()
                    self.saver.check()
                    with self.profiler.around(step + 1, finish=lambda: self._read_reports(leave=0)):
                        state = self._step(state)
                        step += 1
                    if self._due(step, settings.log_every, settings.eval_every) or self._saves(step):
                        self._log()  # First, so that the logs are complete up to any checkpoint.
                    if self._saves(step):
                        self._save(state)
                    if self.progress.unscored:
                        self._evaluate(state)
                show(step, self._note)
        except Stopped:
            self._log()
            if step != self.saver.step:
                self._save(state)
            self.saver.wait()
            log.info(f"Stopped after step {step}. The same command continues from there.")
            raise
        return state

    def _step(self, state: State) -> State:
        """Queue the next step on the devices, and return its state."""
        self.loader.renew(state.params)
        if not self._begun:
            self.stepper.compile(state, self.loader.samples())
        asked = time.perf_counter()
        packs, info = next(self.loader)
        self._interval.data_wait_seconds += time.perf_counter() - asked
        state, report = self.stepper.steps[info.objective](state, packs)
        self._unread.append((info, report))
        # A report is read once the next step is queued, so the devices never wait for the host.
        self._read_reports(leave=1)
        if info.objective not in self._begun:
            # What a first step sets up pins its scratch space in the heap, where the next one's may no longer fit.
            self._begun.add(info.objective)
            self._read_reports(leave=0)
            return_freed_memory()
        return state

    def _due(self, step: int, *periods: int) -> bool:
        """Return whether `step` is the last, or a multiple of one of the periods that are not 0."""
        return step == self.settings.steps or any(period and step % period == 0 for period in periods)

    def _saves(self, step: int) -> bool:
        return self._due(step, self.settings.checkpoint_every, self.settings.keep.every)

    def _save(self, state: State) -> None:
        if self.progress.position.step:  # The starting weights are stored already.
            self.saver.save(state, self.progress, self.loader.mined)

    def _read_reports(self, leave: int) -> None:
        """Fetch the queued steps' reports, apart from the latest `leave`, and stop a run that is no longer finite."""
        while len(self._unread) > leave:
            info, report = self._unread.popleft()
            report = jax.device_get(report)
            self._interval.add(info, report, self.stepper.meter.seconds_at_peak(info))
            if report.skipped_in_a_row >= self.settings.stability.max_skipped:
                raise UserError(
                    f"The loss or gradient was not finite in {report.skipped_in_a_row} steps in a row, up to step "
                    f"{info.after.step} ({info.source}). Check the features for NaN, or start again in a new "
                    "--workdir with a lower config.optimizer.learning_rate or a wider config.precision."
                )

    def _log(self) -> None:
        """Bring `progress` and the logs up to the last step that was queued."""
        self._read_reports(leave=0)
        if not self._interval.last:
            return
        position = self._interval.last[0].after
        figures = self._interval.figures()
        self._interval = LogInterval()
        unscored = self._due(position.step, self.settings.eval_every)
        self.progress = dataclasses.replace(self.progress, position=position, unscored=unscored)
        self.metrics.write(position.step, {f"train/{name}": value for name, value in figures.items()})
        self._note = _describe(figures)
        if "loss" not in figures and self.settings.precision != "float16":  # There, a scale may still be falling.
            log.warning(f"No step since the last entry was applied, at step {position.step}: none was finite.")
        level = logging.DEBUG if console.on_terminal() else logging.INFO  # On a terminal, the bar shows it.
        log.log(level, f"step {position.step}/{self.settings.steps}  {self._note}")

    def _evaluate(self, state: State) -> None:
        """Evaluate this step, and save it if it is the best, the last, or saved already."""
        step = self.progress.position.step
        split, metric = self.selector.split, self.selector.metric
        try:
            scores = self.validate(state.params, step)
            best = self.selector.after(self.progress.best, step, scores)
        except UserError:
            if not hosts.several():  # The training so far is not lost. Of several, the others may know of no fault.
                self._save(state)
            raise
        record = f" (best {best.score:.4g} at step {best.step})" if self.selector.chooses else ""
        log.info(f"step {step}  {split} {metric} {scores[metric]:.4g}{record}")
        figures = {f"{split}/{key}": value for key, value in scores.items()}
        if not step:
            figures["train/epoch"] = 0  # Every entry has its epoch.
        self.metrics.write(step, figures | {"best_score": best.score})
        self.progress = dataclasses.replace(self.progress, best=best, unscored=False)
        ends = self.selector.out_of_patience(best) or step >= self.settings.steps
        if ends or step in (best.step, self.saver.step):
            self._save(state)
        self._interval = LogInterval()


def _describe(figures: Mapping[str, float]) -> str:
    loss = f"loss {figures['loss']:.3f}" if "loss" in figures else "no finite loss"
    skipped = f"  {figures['skipped_steps']} skipped" if figures["skipped_steps"] else ""
    used = f"  {figures['utilisation']:.0%} utilisation" if "utilisation" in figures else ""
    rate = figures["examples_per_second"]
    speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
    return f"{loss}  {speed} examples/s{used}{skipped}"
