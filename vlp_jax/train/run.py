"""Trains in a workdir: starts or resumes the run, and closes it with the scores of the model that it recommends."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from jax.sharding import Mesh

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.nn import parameters
from vlp_jax.nn.parameters import Params
from vlp_jax.train import names, records, workdir
from vlp_jax.train.checkpoint import checksums, reading
from vlp_jax.train.checkpoint.saving import Saver
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import replicated
from vlp_jax.train.distributed.stopping import stoppable
from vlp_jax.train.loader import DataLoader
from vlp_jax.train.logs import MetricsLog, tracked
from vlp_jax.train.loop import Loop
from vlp_jax.train.plan import RunPlan, make_plan
from vlp_jax.train.profiling import Profiler, profiled_steps
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.records import Evaluation
from vlp_jax.train.results import Result, ScoreFolder, SplitScores
from vlp_jax.train.runner import PackRunner
from vlp_jax.train.scoring import final_summary
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import State

Scores = dict[str, dict[str, float]]  # by split and metric


def train(
    recipe_type: type[Recipe], settings: Settings, folder: Path, mesh: Mesh, profile: int | None = None
) -> Scores:
    """Start a run in `folder`, or continue the one that is there. `profile` is as for `profiled_steps`."""
    with workdir.occupy(folder, recipe_type.report_files), contextlib.ExitStack() as stack:
        begin = stack.enter_context(records.recorded(folder, workdir.devices_in_words())) if hosts.is_first() else None
        plan = make_plan(recipe_type, settings, folder, mesh)
        settings, selector, done = plan.settings, plan.selector, plan.progress.position.step
        profiler = Profiler(folder / names.TENSORBOARD, profiled_steps(profile, done, settings.steps))
        hosts.once(lambda: _furnish(plan, folder))
        metrics = MetricsLog(folder, done, plan.recipe.reports, stack.enter_context(tracked(settings, folder)))
        run = _Run(plan, folder, PackRunner(mesh), metrics)
        run.choose_again_if_outdated()
        if plan.progress.unscored or (done < settings.steps and not selector.exhausted(plan.progress.best)):
            log.info(f"Resuming {folder} after step {done}." if done else f"Training in {folder}.")
            if begin:
                begin(done)
            run.train(profiler)
        elif done >= settings.steps:
            longer = "epochs" if settings.epochs else "steps"
            log.info(f"{folder} is trained to step {done}. Raise config.{longer} to go on.")
        if (last := plan.progress.position.step) < settings.steps:
            log.info(
                f"Stopped early, at step {last}: no better {selector.metric} in over {selector.patience:,.0f} steps. "
                "Raise config.best.patience to go on."
            )
        return run.close()


def _furnish(plan: RunPlan, folder: Path) -> None:
    """Write the run's settings and its model's card, once an earlier run's results are out of harm's way."""
    done, config = plan.progress.position.step, plan.settings.model_dump(mode="json")
    reading.set_aside_after(folder, done)
    if not done:
        workdir.set_aside_earlier_run(folder, config, plan.recipe.report_files)
        plan.start.card.save(folder)
    files.write_json(folder / names.CONFIG, config)


@dataclasses.dataclass
class _Run:
    """The phases of one start of a run. They keep `plan.progress` up to date."""

    plan: RunPlan
    folder: Path
    runner: PackRunner
    metrics: MetricsLog
    latest: Result | None = None  # of the evaluations during training

    def choose_again_if_outdated(self) -> None:
        """If the validation data, its metric or its options have changed, score the former bests and the last anew."""
        plan, old, last = self.plan, self.plan.progress.best, self.plan.progress.position.step
        selector = plan.selector
        if old is None or selector.stands(old):
            return
        log.warning(
            f"Step {old.step} no longer stands as the best: it is not known to have been chosen by {selector.metric} "
            f"on {selector.split} as that is now. Scoring it again."
        )

        def scores_of(step: int) -> dict[str, float]:
            record = plan.scorer.record(selector.split, step)
            return plan.scorer(self.runner, self._weights(step), selector.split, record).scores

        former = sorted({*old.former, old.step})
        contenders = {*former, last} if old.evaluated == last else former
        best = None
        for step in hosts.once(lambda: reading.whole_steps(self.folder, contenders)) or [last]:
            best = selector.after(best, step, scores_of(step))
        assert best
        best = dataclasses.replace(best, evaluated=old.evaluated, provisional=bool(old.conditions), former=former)
        plan.progress = dataclasses.replace(plan.progress, best=best)
        hosts.once(lambda: checksums.amend(reading.folder_of(self.folder, last), {"best": dataclasses.asdict(best)}))

    def train(self, profiler: Profiler) -> None:
        plan, folder = self.plan, self.folder
        settings, position = plan.settings, plan.progress.position
        mined = reading.read_mined(folder, position.step) if position.step else {}
        with (
            stoppable(self.runner.mesh) as check_stop,
            contextlib.closing(Saver(folder, settings.keep, position.step)) as saver,
        ):
            runner = dataclasses.replace(self.runner, check_stop=check_stop)
            with DataLoader(plan.recipe, plan.sources, settings, runner, position, mined) as supply, profiler:
                loop = Loop(
                    settings=settings,
                    stepper=plan.stepper,
                    validate=functools.partial(self._validate, runner),
                    selector=plan.selector,
                    metrics=self.metrics,
                    saver=saver,
                    supply=supply,
                    check_stop=check_stop,
                    profiler=profiler,
                    progress=plan.progress,
                )
                loop.run(self._starting_state())
        plan.progress = loop.progress

    def close(self) -> Scores:
        """Score the final checkpoint on each closing split, and recommend that same checkpoint."""
        plan, folder, last = self.plan, self.folder, self.plan.progress.position.step
        settings = plan.settings
        hosts.gathered(None)  # The first process has finished with the checkpoints.
        wants_best = settings.final_checkpoint == "best" and plan.selector.chooses
        best = hosts.once(lambda: reading.best_step(folder)) if wants_best else None
        step, weights = best or last, functools.cache(lambda: self._weights(best or last))
        entries = {}
        for split in (settings.eval_split, *plan.final_splits):
            record = plan.scorer.record(split, step)
            entries[split] = self._score_finally(split, record, weights)

        def figures(splits: list[str]) -> dict[str, float]:
            return {f"{split}/{key}": value for split in splits for key, value in entries[split].scores.items()}

        logged = figures(plan.final_splits) if step == last else {}
        if best:
            logged |= {names.BEST + key: value for key, value in {"step": best, **figures([*entries])}.items()}
        if logged:
            self.metrics.write(last, logged)
        model, which = (f"{folder}@best", f"the best of {last}") if best else (str(folder), "the last")
        words = final_summary(plan.recipe, settings, plan.scorer, entries, model, folder)
        log.info(f"\nScores after step {step}, {which}:\n{words}")
        return {split: entry.scores for split, entry in entries.items()}

    def _starting_state(self) -> State:
        plan = self.plan
        stepper, shardings = plan.stepper, plan.stepper.layout.shardings
        if done := plan.progress.position.step:
            state = reading.restore(self.folder, done, stepper.abstract_state(plan.shapes, {}))
        else:
            seed = plan.settings.seed
            state = stepper.initial_state(
                parameters.complete(plan.recipe.model, plan.start.weights, seed, shardings(plan.shapes))
            )
        state = state._replace(fixed=parameters.placed(plan.fixed, shardings(plan.fixed)))
        plan.start, plan.fixed = dataclasses.replace(plan.start, weights={}), {}  # The devices have the weights now.
        return state

    def _weights(self, step: int) -> Params:
        weights = reading.read_weights(self.folder, step, self.plan.shapes)
        return parameters.placed(weights, replicated(self.runner.mesh))

    def _validate(self, runner: PackRunner, params: Params, step: int) -> dict[str, float]:
        split = self.plan.settings.eval_split
        record = self.plan.scorer.record(split, step).model_copy(update={"interim": True})
        self.latest = self.plan.scorer(runner, params, split, record)
        self._keep(self.latest)
        return self.latest.scores

    def _score_finally(self, split: str, record: Evaluation, weights: Callable[[], Params]) -> SplitScores:
        if self.latest and (self.latest.split, self.latest.record.step) == (split, record.step):
            result = dataclasses.replace(self.latest, record=self.latest.record.model_copy(update={"interim": False}))
        else:
            result = self.plan.scorer(self.runner, weights(), split, record)
        self._keep(result)
        return SplitScores(result.record, result.scores)

    def _keep(self, result: Result) -> None:
        """Put a result in the run's eval.json. Final scores of other weights or data move to further evaluations."""
        if not hosts.is_first():
            return
        folder = ScoreFolder(self.folder)
        for split, (held, _) in folder.entries().items():
            if held.interim:
                continue
            outdated = result.record.interim or not held.has_same_weights(result.record)
            if outdated or (split == result.split and not folder.can_take(result)):
                folder.set_aside(split)
        folder.add(result, self.plan.settings.keep.predictions)
