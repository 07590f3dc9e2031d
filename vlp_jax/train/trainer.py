"""`--mode=train`: start or resume the run in a workdir, and end it with the scores of the model it recommends."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

from jax.sharding import Mesh

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.nn.parameters import Params
from vlp_jax.train.checkpoint import checksums, start_file, storage
from vlp_jax.train.checkpoint.best import Best
from vlp_jax.train.distributed import hosts
from vlp_jax.train.loader import DataLoader
from vlp_jax.train.loop import Loop
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.profiling import Profiler, profiled_steps
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.run_plan import RunPlan, make_plan
from vlp_jax.train.run_weights import RunWeights
from vlp_jax.train.scorer import before_and_after, final_summary
from vlp_jax.train.settings import Settings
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
        metrics = MetricsLog(folder, done, plan.recipe.reports, wandb)
        trainer = _Trainer(plan, folder, PackRunner(mesh), metrics, RunWeights(plan, folder))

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
        start_file.path_of(folder).unlink(missing_ok=True)  # No checkpoint is left that needs it.
        plan.start.card.save(folder)
    files.write_json(folder / contents.CONFIG, config)


@dataclasses.dataclass
class _Trainer:
    """The phases of one start of a run, which keep `plan.progress` up to date."""

    plan: RunPlan
    folder: Path
    runner: PackRunner
    metrics: MetricsLog
    weights: RunWeights
    validated: dict[int, SplitResult] = dataclasses.field(default_factory=dict)  # of step 0 and the latest, by step

    def choose_again_if_outdated(self) -> None:
        """Score the former bests and the last checkpoint anew, if the validation data, metric or options changed.

        With `best.from_start`, the starting model competes with them.
        """
        plan = self.plan
        old, last = plan.progress.best, plan.progress.position.step
        selector = plan.selector
        if old is None:
            if last and selector.from_start:  # The setting was turned on before the first evaluation.
                self._record_best(selector.after(None, 0, self._validation_scores(0)))
            return
        if selector.stands(old):
            return
        log.warning(
            f"Step {old.step} no longer stands as the best: it is not known to have been chosen by {selector.metric} "
            f"on {selector.split} as that is now. Scoring it again."
        )
        former = sorted({*old.former, old.step})
        contenders = {*former, last} if old.evaluated == last else former
        steps = hosts.once(lambda: storage.whole_steps(self.folder, contenders)) or [last]
        best = None
        for step in [0, *steps] if selector.from_start else steps:
            best = selector.after(best, step, self._validation_scores(step))
        assert best
        provisional = bool(old.conditions) and best.step > 0  # Only a better score replaces the starting model.
        self._record_best(dataclasses.replace(best, evaluated=old.evaluated, provisional=provisional, former=former))

    def train(self, profiler: Profiler) -> None:
        """Run the loop, from the last checkpoint if there is one."""
        plan, folder = self.plan, self.folder
        settings, position = plan.settings, plan.progress.position
        with hosts.interruptible():
            if plan.stores_start:
                self.weights.store_start()
            plan.recipe.precompute(self.weights.untrained_on_host)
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
                self.weights.keep_frozen(loop.run(self.weights.training_state()).params)
        plan.progress = loop.progress

    def finish(self) -> Scores:
        """Score the final checkpoint on `eval_split` and the final splits, and recommend that same checkpoint."""
        plan, folder = self.plan, self.folder
        settings = plan.settings
        last = plan.progress.position.step
        hosts.all_gather(None)  # The first process has finished with the checkpoints.
        wants_best = settings.final_checkpoint == "best" and plan.selector.chooses
        best = hosts.once(lambda: storage.best_step(folder)) if wants_best else None
        step = last if best is None else best
        entries = {}
        for result in self._final_results(step):
            self._keep(result)
            entries[result.split] = SplitScores(result.record, result.scores)
        scores = {split: entry.scores for split, entry in entries.items()}
        before: Scores = {}
        if settings.best.from_start:
            before = {result.split: result.scores for result in self._final_results(0)} if step else scores

        logged = _figures({split: scores[split] for split in plan.final_splits}) if step == last else {}
        if best is not None:
            logged |= {f"{contents.BEST}step": best, **_figures(scores, contents.BEST)}
        logged |= _figures(before, contents.START)
        if logged:
            self.metrics.write(last, logged)
        log.info(self._summary(best, entries, before))
        return scores

    def _summary(self, best: int | None, entries: Mapping[str, SplitScores], before: Scores) -> str:
        """Return the closing text for the step `best`, or else the last. `before` has the start's scores, if any."""
        plan, folder = self.plan, self.folder
        split, last = plan.selector.split, plan.progress.position.step
        if best is None:
            model, title = str(folder), f"Scores after step {last}, the last"
        elif best:
            model, title = f"{folder}@best", f"Scores after step {best}, the best of {last}"
        else:
            model, title = f"{folder}@best", "Scores of the starting model, at step 0"

        remarks = []
        if before:
            after = {name: entry.scores for name, entry in entries.items()}
            remarks = before_and_after(plan.selector.metric, before, after)
            if best == 0 and before[split].get(plan.selector.metric) == plan.recipe.perfect_score:
                remarks.append(
                    f"The starting model is perfect on {split}, so no step could beat it, and {model} is the starting "
                    f"model. The trained one is {folder}@last. To compare them, use a larger {split}."
                )
            elif best == 0:
                remarks.append(
                    f"Training did not help: no evaluation in {last:,} steps beat the starting model on {split}, "
                    f"so {model} is the starting model."
                )
            elif plan.selector.is_worse(after[split], before[split]):
                model = f"{folder}@0"
                remarks.append(f"This model is worse on {split} than the starting model. Use that instead: {model}.")
        summary = final_summary(plan.recipe, plan.settings, plan.scorer, entries, model, folder, remarks)
        return f"\n{title}:\n{summary}"

    def _record_best(self, best: Best) -> None:
        """Make `best` the run's best checkpoint, also in the last checkpoint's record."""
        plan = self.plan
        plan.progress = dataclasses.replace(plan.progress, best=best)
        last = storage.folder_of(self.folder, plan.progress.position.step)
        hosts.once(lambda: checksums.amend(last, {"best": dataclasses.asdict(best)}))

    def _validation_scores(self, step: int) -> dict[str, float]:
        """Score a saved step on `eval_split`, and write nothing."""
        scorer, split = self.plan.scorer, self.plan.settings.eval_split
        return scorer(self.runner, self.weights.of_step(step), split, scorer.record(split, step)).scores

    def _validate(self, runner: PackRunner, params: Params, step: int) -> dict[str, float]:
        """Evaluate on `eval_split` during training, and keep the result as an interim one."""
        scorer, split = self.plan.scorer, self.plan.settings.eval_split
        result = scorer(runner, self.weights.to_score(params, step), split, scorer.record(split, step))
        self.validated = {0: self.validated[0]} if 0 in self.validated else {}
        self.validated[step] = result
        self._keep(dataclasses.replace(result, record=result.record.model_copy(update={"interim": True})))
        return result.scores

    def _final_results(self, step: int) -> Iterator[SplitResult]:
        """Yield a step's results on `eval_split` and the final splits. One that training has left is not made again."""
        plan = self.plan
        weights = functools.cache(lambda: self.weights.of_step(step))
        for split in (plan.settings.eval_split, *plan.final_splits):
            if split == plan.settings.eval_split and step in self.validated:
                yield self.validated[step]
            else:
                yield plan.scorer(self.runner, weights(), split, plan.scorer.record(split, step))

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


def _figures(scores: Scores, prefix: str = "") -> dict[str, float]:
    """Return scores under the keys that metrics.jsonl has for them."""
    return {f"{prefix}{split}/{name}": value for split in scores for name, value in scores[split].items()}
