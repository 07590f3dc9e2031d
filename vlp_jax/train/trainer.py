"""`--mode=train`: start or resume the run in a workdir, and end it with the scores of the model it recommends."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from jax.sharding import Mesh

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.nn import parameters
from vlp_jax.nn.parameters import Params
from vlp_jax.train.checkpoint import checksums, storage
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import replicated
from vlp_jax.train.loader import DataLoader
from vlp_jax.train.loop import Loop
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.profiling import Profiler, profiled_steps
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.run_plan import RunPlan, make_plan
from vlp_jax.train.scorer import final_summary
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import State
from vlp_jax.train.workdir import contents, ownership
from vlp_jax.train.workdir.logs import MetricsLog, open_wandb
from vlp_jax.train.workdir.scores import EvaluationRecord, ScoreFolder, Scores, SplitResult, SplitScores


def train(
    recipe_type: type[Recipe], settings: Settings, folder: Path, mesh: Mesh, profile: int | None = None
) -> Scores:
    """Start a run in `folder`, or continue the one that is there. `profile` is as for `profiled_steps`."""
    with ownership.occupy(folder, recipe_type.report_files), contextlib.ExitStack() as stack:
        record_start = None
        if hosts.is_first():
            record_start = stack.enter_context(contents.recording_status(folder, hosts.describe_devices()))
        plan = make_plan(recipe_type, settings, folder, mesh)
        settings, selector = plan.settings, plan.selector
        done = plan.progress.position.step
        profiler = Profiler(folder / contents.TENSORBOARD, profiled_steps(profile, done, settings.steps))
        hosts.once(lambda: _set_up_workdir(plan, folder))
        wandb = stack.enter_context(open_wandb(settings, folder))
        trainer = _Trainer(plan, folder, PackRunner(mesh), MetricsLog(folder, done, plan.recipe.reports, wandb))

        trainer.choose_again_if_outdated()
        if plan.progress.unscored or (done < settings.steps and not selector.out_of_patience(plan.progress.best)):
            log.info(f"Resuming {folder} after step {done}." if done else f"Training in {folder}.")
            if record_start:
                record_start(done)
            trainer.train(profiler)
        elif done >= settings.steps:
            longer = "epochs" if settings.epochs else "steps"
            log.info(f"{folder} is trained to step {done}. Raise config.{longer} to go on.")
        last = plan.progress.position.step
        if last < settings.steps:
            log.info(
                f"Stopped early, at step {last}: no better {selector.metric} in over {selector.patience:,.0f} steps. "
                "Raise config.best.patience to go on."
            )
        return trainer.finish()


def _set_up_workdir(plan: RunPlan, folder: Path) -> None:
    """Write the run's settings and its model's card, once an earlier run's results are out of harm's way."""
    done = plan.progress.position.step
    config = plan.settings.model_dump(mode="json")
    storage.set_aside_after(folder, done)
    if not done:
        ownership.set_aside_earlier_run(folder, config, plan.recipe.report_files)
        plan.start.card.save(folder)
    files.write_json(folder / contents.CONFIG, config)


@dataclasses.dataclass
class _Trainer:
    """The phases of one start of a run, which keep `plan.progress` up to date."""

    plan: RunPlan
    folder: Path
    runner: PackRunner
    metrics: MetricsLog
    latest: SplitResult | None = None  # of the evaluations during training

    def choose_again_if_outdated(self) -> None:
        """Score the former bests and the last checkpoint anew, if the validation data, metric or options changed."""
        plan = self.plan
        old, last = plan.progress.best, plan.progress.position.step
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
        for step in hosts.once(lambda: storage.whole_steps(self.folder, contenders)) or [last]:
            best = selector.after(best, step, scores_of(step))
        assert best
        best = dataclasses.replace(best, evaluated=old.evaluated, provisional=bool(old.conditions), former=former)
        plan.progress = dataclasses.replace(plan.progress, best=best)
        hosts.once(lambda: checksums.amend(storage.folder_of(self.folder, last), {"best": dataclasses.asdict(best)}))

    def train(self, profiler: Profiler) -> None:
        """Run the loop, from the last checkpoint if there is one."""
        plan, folder = self.plan, self.folder
        settings, position = plan.settings, plan.progress.position
        self._precompute()
        mined = storage.read_mined(folder, position.step) if position.step else {}
        with (
            hosts.stoppable(self.runner.mesh) as check_stop,
            contextlib.closing(storage.Saver(folder, settings.keep, position.step)) as saver,
        ):
            runner = dataclasses.replace(self.runner, check_stop=check_stop)
            with DataLoader(plan.recipe, plan.sources, settings, runner, position, mined) as loader, profiler:
                loop = Loop(
                    settings=settings,
                    stepper=plan.stepper,
                    validate=functools.partial(self._validate, runner),
                    selector=plan.selector,
                    metrics=self.metrics,
                    saver=saver,
                    loader=loader,
                    check_stop=check_stop,
                    profiler=profiler,
                    progress=plan.progress,
                )
                loop.run(self._starting_state())
        plan.progress = loop.progress

    def finish(self) -> Scores:
        """Score the final checkpoint on `eval_split` and the final splits, and recommend that same checkpoint."""
        plan, folder = self.plan, self.folder
        settings = plan.settings
        last = plan.progress.position.step
        hosts.all_gather(None)  # The first process has finished with the checkpoints.
        wants_best = settings.final_checkpoint == "best" and plan.selector.chooses
        best = hosts.once(lambda: storage.best_step(folder)) if wants_best else None
        step = best or last
        weights = functools.cache(lambda: self._weights(step))
        entries = {}
        for split in (settings.eval_split, *plan.final_splits):
            entries[split] = self._score_finally(split, plan.scorer.record(split, step), weights)

        def figures(splits: Iterable[str], prefix: str = "") -> dict[str, float]:
            return {f"{prefix}{split}/{key}": value for split in splits for key, value in entries[split].scores.items()}

        logged = figures(plan.final_splits) if step == last else {}
        if best:
            logged |= {f"{contents.BEST}step": best, **figures(entries, contents.BEST)}
        if logged:
            self.metrics.write(last, logged)
        model = f"{folder}@best" if best else str(folder)
        which = f"the best of {last}" if best else "the last"
        summary = final_summary(plan.recipe, settings, plan.scorer, entries, model, folder)
        log.info(f"\nScores after step {step}, {which}:\n{summary}")
        return {split: entry.scores for split, entry in entries.items()}

    def _precompute(self) -> None:
        plan = self.plan
        if type(plan.recipe).precompute is Recipe.precompute:
            return
        if done := plan.progress.position.step:
            weights = storage.read_weights(self.folder, done, plan.shapes)
        else:
            weights = parameters.complete_on_host(plan.recipe.model, plan.start.weights, plan.settings.seed)
        with hosts.interruptible():
            plan.recipe.precompute({path: weights[path] for path in plan.shapes if path not in plan.stepper.trainable})

    def _starting_state(self) -> State:
        plan = self.plan
        stepper, shardings = plan.stepper, plan.stepper.layout.shardings
        if done := plan.progress.position.step:
            state = storage.read_state(self.folder, done, stepper.abstract_state(plan.shapes, {}))
        else:
            seed = plan.settings.seed
            params = parameters.complete(plan.recipe.model, plan.start.weights, seed, shardings(plan.shapes))
            state = stepper.initial_state(params)
        state = state._replace(fixed=parameters.put_on_devices(plan.fixed, shardings(plan.fixed)))
        plan.start = dataclasses.replace(plan.start, weights={})  # The devices have the weights now.
        plan.fixed = {}
        return state

    def _weights(self, step: int) -> Params:
        weights = storage.read_weights(self.folder, step, self.plan.shapes)
        return parameters.put_on_devices(weights, replicated(self.runner.mesh))

    def _validate(self, runner: PackRunner, params: Params, step: int) -> dict[str, float]:
        """Evaluate on `eval_split` during training, and keep the result as an interim one."""
        split = self.plan.settings.eval_split
        record = self.plan.scorer.record(split, step).model_copy(update={"interim": True})
        self.latest = self.plan.scorer(runner, params, split, record)
        self._keep(self.latest)
        return self.latest.scores

    def _score_finally(self, split: str, record: EvaluationRecord, weights: Callable[[], Params]) -> SplitScores:
        """Score one split, unless the latest evaluation in training has scored the same weights on it."""
        if self.latest and (self.latest.split, self.latest.record.step) == (split, record.step):
            result = dataclasses.replace(self.latest, record=self.latest.record.model_copy(update={"interim": False}))
        else:
            result = self.plan.scorer(self.runner, weights(), split, record)
        self._keep(result)
        return SplitScores(result.record, result.scores)

    def _keep(self, result: SplitResult) -> None:
        """Put a result in the run's eval.json. Final scores of other weights or data move to further evaluations."""
        if not hosts.is_first():
            return
        scores = ScoreFolder(self.folder)

        def is_outdated(split: str, record: EvaluationRecord) -> bool:
            if record.interim:  # The new result simply replaces it.
                return False
            if result.record.interim or not record.has_same_weights(result.record):
                return True
            return split == result.split and not scores.can_take(result)

        scores.set_aside([split for split, entry in scores.entries().items() if is_outdated(split, entry.record)])
        scores.add(result, self.plan.settings.keep.predictions)
