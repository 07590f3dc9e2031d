"""The training loop."""

import dataclasses
import sys
import time
from collections.abc import Callable, Mapping

import jax

from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.data.mixing import Contents, Position
from vlp_jax.errors import UserError
from vlp_jax.models.parameters import Params
from vlp_jax.train.checkpoints import Checkpoints, Progress
from vlp_jax.train.logs import Interval, MetricsLog
from vlp_jax.train.selection import Selector
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import Report, State, Stepper
from vlp_jax.train.supply import Supply


@dataclasses.dataclass
class Loop:
    settings: Settings
    stepper: Stepper
    evaluate: Callable[[Params, int, str], Mapping[str, float]]  # of a step and a split
    selector: Selector
    final_splits: list[str]
    metrics: MetricsLog
    checkpoints: Checkpoints
    supply: Supply
    progress: Progress

    def run(self, state: State) -> None:
        first, last = self.progress.position.step + 1, self.settings.steps
        interval, note = Interval(), "compiling"
        unread: list[tuple[Contents, Report]] = []
        with console.progress("training", last, first - 1) as show:
            for step in range(first, last + 1):
                show(step - 1, note)
                self.supply.renew(state.params)
                asked = time.perf_counter()
                packs, contents = next(self.supply)
                interval.waited += time.perf_counter() - asked
                state, report = self.stepper.steps[contents.objective](state, packs)

                # A report is read once the next step is queued, so the devices never wait for the host.
                unread.append((contents, report))
                pause = self._due(step, self.settings.log_every) or self._evaluates(step) or self._saves(step)
                while len(unread) > (0 if pause else 1):
                    interval.add(*self._read(*unread.pop(0)))
                if pause:
                    note = self._record(state, contents.after, interval)
                    interval = Interval()
                    if self.selector.exhausted(self.progress.best):
                        break
            show(step, note)

    def _due(self, step: int, *periods: int) -> bool:
        return step == self.settings.steps or any(period and step % period == 0 for period in periods)

    def _evaluates(self, step: int) -> bool:
        return self._due(step, self.settings.eval_every)

    def _saves(self, step: int) -> bool:
        return self._due(step, self.settings.checkpoint_every, self.settings.keep.every)

    def _read(self, contents: Contents, report: Report) -> tuple[Contents, Report]:
        report = jax.device_get(report)
        if report.skipped_in_a_row >= self.settings.stability.max_skipped:
            raise UserError(
                f"The loss or gradient was not finite in {report.skipped_in_a_row} steps in a row, up to step "
                f"{contents.after.step} ({contents.source}). Check the features for NaN, or start again in a new "
                "--workdir with a lower config.optimizer.learning_rate or a wider config.precision."
            )
        return contents, report

    def _record(self, state: State, position: Position, interval: Interval) -> str:
        """Logs before it saves, so that the logs are complete up to any checkpoint. Returns a note for the bar."""
        step, split = position.step, self.selector.split
        trained = interval.figures()
        figures = {f"train/{name}": value for name, value in trained.items()}
        note = _describe(trained)
        (log.debug if sys.stdout.isatty() else log.info)(f"step {step}/{self.settings.steps}  {note}")

        self.progress, ends = dataclasses.replace(self.progress, position=position), False
        try:
            if self._evaluates(step):
                scores = self.evaluate(state.params, step, split)
                best = self.selector.after(self.progress.best, step, scores)
                self.progress, ends = dataclasses.replace(self.progress, best=best), self.selector.exhausted(best)
                figures |= {f"{split}/{key}": value for key, value in scores.items()} | {"best_score": best.score}
                metric = self.selector.metric
                log.info(
                    f"step {step}  {split} {metric} {scores[metric]:.4g} (best {best.score:.4g} at step {best.step})"
                )
            for name in self.final_splits if ends or step == self.settings.steps else []:
                figures |= {f"{name}/{key}": value for key, value in self.evaluate(state.params, step, name).items()}
        except UserError:  # The training so far is not lost with a faulty evaluation.
            ends = True
            raise
        finally:
            self.metrics.write(step, figures)
            if ends or self._saves(step) or (self.progress.best and self.progress.best.step == step):
                self.checkpoints.save(state, self.progress, self.supply.mined)
        return note


def _describe(figures: Mapping[str, float]) -> str:
    loss = f"loss {figures['loss']:.3f}" if "loss" in figures else "no finite loss"
    skipped = f"  {figures['skipped_steps']} skipped" if figures["skipped_steps"] else ""
    return f"{loss}  {figures['examples_per_second']:,.0f} examples/s{skipped}"
