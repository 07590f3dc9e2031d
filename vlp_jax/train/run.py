"""Trains or evaluates in a workdir."""

import contextlib
import dataclasses
import functools
from pathlib import Path

from jax.sharding import Mesh

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.models import parameters
from vlp_jax.train import checkpoints, hosts, names, seals, status, workdir
from vlp_jax.train.evaluation import PackRunner
from vlp_jax.train.loading import load_checkpoint, load_model, split_checkpoint
from vlp_jax.train.logs import MetricsLog
from vlp_jax.train.loop import Loop
from vlp_jax.train.mesh import replicated
from vlp_jax.train.plan import Plan, make_plan, with_pack_counts
from vlp_jax.train.profiling import Profiler, profiled_steps
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.saving import Saver
from vlp_jax.train.scoring import Scoreboard
from vlp_jax.train.selection import Selector
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import State
from vlp_jax.train.stopping import stoppable
from vlp_jax.train.supply import Supply
from vlp_jax.train.tracking import tracked
from vlp_jax.weights.convert import warn_of_assumed_heads

Scores = dict[str, dict[str, float]]  # by split and metric
_OTHER = "other-model"  # for the scores of any model but the run's final one, whose own stay as they are


def train(
    recipe_type: type[Recipe], settings: Settings, folder: Path, mesh: Mesh, profile: int | None = None
) -> Scores:
    """Starts a run in `folder`, or continues the one that is there. `profile` is as for `profiled_steps`."""
    with workdir.occupy(folder, recipe_type.report_files), contextlib.ExitStack() as stack:
        begin = stack.enter_context(status.recorded(folder, workdir.devices_in_words())) if hosts.is_first() else None
        plan = make_plan(recipe_type, settings, folder, mesh)
        settings, progress, runner = plan.settings, plan.progress, PackRunner(mesh, folder / names.PREDICTIONS)
        done, selector = progress.position.step, Selector(settings, plan.recipe.score, plan.recipe.lowest)
        profiler = Profiler(folder / "tensorboard", profiled_steps(profile, done, settings.steps))
        hosts.once(lambda: _furnish(plan, folder))
        metrics = MetricsLog(folder, done, plan.recipe.reports, stack.enter_context(tracked(settings, folder)))
        if progress.unscored or (done < settings.steps and not selector.exhausted(progress.best)):
            log.info(f"Resuming {folder} after step {done}." if done else f"Training in {folder}.")
            if begin:
                begin(done)
            progress = _trained(plan, selector, folder, runner, metrics, profiler)
        elif done >= settings.steps:
            longer = "epochs" if settings.epochs else "steps"
            log.info(f"{folder} is trained to step {done}. Raise config.{longer} to go on.")
        last = progress.position.step
        if last < settings.steps:
            log.info(
                f"Stopped early, at step {last}: no better {selector.metric} in over {selector.patience:,.0f} steps. "
                "Raise config.best.patience to go on."
            )
        _close(plan, last, folder, runner, metrics)
    return plan.scores.latest


def _furnish(plan: Plan, folder: Path) -> None:
    checkpoints.set_aside_after(folder, plan.progress.position.step)
    files.write_json(folder / names.CONFIG, plan.settings.model_dump(mode="json"))
    if not plan.progress.position.step:
        workdir.delete_results(folder, plan.recipe.report_files)
        plan.start.card.save(folder)


def _trained(
    plan: Plan, selector: Selector, folder: Path, runner: PackRunner, metrics: MetricsLog, profiler: Profiler
) -> checkpoints.Progress:
    settings, done = plan.settings, plan.progress.position.step
    mined = checkpoints.read_mined(folder, done) if done else {}
    with stoppable(runner.mesh) as check_stop, contextlib.closing(Saver(folder, settings.keep, done)) as saver:
        runner = dataclasses.replace(runner, check_stop=check_stop)
        with Supply(plan.recipe, plan.sources, settings, runner, plan.progress.position, mined) as supply, profiler:
            loop = Loop(
                settings=settings,
                stepper=plan.stepper,
                evaluate=functools.partial(plan.scores, runner),
                selector=selector,
                final_splits=plan.final_splits if settings.final_checkpoint == "last" else [],
                metrics=metrics,
                saver=saver,
                supply=supply,
                check_stop=check_stop,
                profiler=profiler,
                progress=plan.progress,
            )
            loop.run(_starting_state(plan, folder))
    return loop.progress


def _starting_state(plan: Plan, folder: Path) -> State:
    stepper, shardings = plan.stepper, plan.stepper.layout.shardings
    if done := plan.progress.position.step:
        state = checkpoints.restore(folder, done, stepper.abstract_state(plan.shapes, {}))
    else:
        params = parameters.complete(plan.recipe.model, plan.start.weights, plan.settings.seed, shardings(plan.shapes))
        state = stepper.initial_state(params)
    state = state._replace(fixed=parameters.placed(plan.fixed, shardings(plan.fixed)))
    plan.start, plan.fixed = dataclasses.replace(plan.start, weights={}), {}  # The devices have the weights now.
    return state


def _best_step(folder: Path) -> int | None:
    try:
        return hosts.once(lambda: checkpoints.find_step(folder, "best"))
    except UserError as error:
        log.warning(f"{error} Trying the last checkpoint in place of the best.")
        return None


def _close(plan: Plan, last: int, folder: Path, runner: PackRunner, metrics: MetricsLog) -> None:
    """Scores the final checkpoint on the splits that the loop has not just scored it on, and logs that."""
    best = _best_step(folder) if plan.settings.final_checkpoint == "best" else None
    step, wanted = best or last, [plan.settings.eval_split, *plan.final_splits]
    if unscored := [split for split in wanted if step != last or split not in plan.scores.latest]:
        hosts.gathered(None)  # The first process has finished with the checkpoints.
        params = parameters.placed(checkpoints.read_weights(folder, step, plan.shapes), replicated(runner.mesh))
        for split in unscored:
            plan.scores(runner, params, step, split)
    logged = wanted if best else [split for split in unscored if split != plan.settings.eval_split]
    figures = {f"{split}/{key}": value for split in logged for key, value in plan.scores.latest[split].items()}
    if figures:
        metrics.write(last, {names.BEST + key: v for key, v in {"step": best, **figures}.items()} if best else figures)
    log.info(
        f"\nScores after step {step}{', the best' * bool(best)}:\n{plan.recipe.summary(plan.scores.latest, folder)}"
    )


def _to_score(settings: Settings, folder: Path) -> tuple[str, int | None, Path]:
    """The model's name, its step if it is the run's best checkpoint, and the folder for its scores."""
    name, done = settings.init, checkpoints.last_whole_step(folder, seals.RECORD)
    if not done:
        if not name:
            raise UserError(
                f"{folder} has no checkpoint to evaluate. Give a trained --workdir, or --config.init=MODEL."
            )
        return name, None, folder
    run = checkpoints.read_progress(folder, done)
    if name not in ("", run.settings["init"]):
        return name, None, folder if _lies_in(name, folder) else folder / _OTHER
    if name:
        log.warning(f"Scoring the run in {folder}, which began at {name}. To score that, give another --workdir.")
    if settings.final_checkpoint == "last" or not run.best:
        return str(folder), None, folder
    best = _best_step(folder)
    return (f"{folder}@best", best, folder) if best else (str(folder), None, folder / _OTHER)


def _lies_in(model: str, folder: Path) -> bool:
    return split_checkpoint(model)[0].resolve() == folder.resolve()


def evaluate(recipe_type: type[Recipe], settings: Settings, folder: Path, mesh: Mesh) -> Scores:
    """Scores the workdir's `final_checkpoint`, or `init` if that is not merely where the workdir's run began."""
    name, best, folder = _to_score(settings, folder)
    with workdir.occupy(folder, recipe_type.report_files):
        model = load_checkpoint(folder, best, recipe_type.kinds) if best else load_model(name, recipe_type.kinds)
        if model.card.kind != recipe_type.kinds[0].name:
            raise UserError(
                f"{name} is of the kind {model.card.kind}, which {settings.recipe} can only start from. Train first."
            )
        warn_of_assumed_heads(name, model.card)
        recipe = recipe_type(with_pack_counts(settings), model.card)
        own = _lies_in(name, folder)
        scores = Scoreboard(recipe, settings, [settings.eval_split], folder, "" if own else name)
        absent = parameters.shapes_of(recipe.model).keys() - model.weights.keys()
        if fresh := parameters.parts_of(path for path in absent if recipe.role(path).used):
            log.warning(f"{name} lacks {', '.join(fresh)}, so the figures that use them are those of random weights.")
        params = parameters.complete(recipe.model, model.weights, settings.seed, replicated(mesh))
        scores(PackRunner(mesh, folder / names.PREDICTIONS), params, model.step, settings.eval_split)
        if hosts.is_first() and not own and not (folder / names.METRICS).exists():  # A run's settings stay.
            files.write_json(folder / names.CONFIG, settings.model_dump(mode="json") | {"init": name})
        log.info(f"\nScores of {name}:\n{recipe.summary(scores.latest, folder)}")
    return scores.latest
