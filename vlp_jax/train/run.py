"""Sets up a training run or an evaluation from settings."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

import jax
from clu import parameter_overview
from jax.sharding import Mesh

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.mixing import Position, Source
from vlp_jax.errors import UserError
from vlp_jax.models import parameters
from vlp_jax.train import checkpoints, workdir
from vlp_jax.train.evaluation import PackRunner
from vlp_jax.train.loading import load_model, split_checkpoint
from vlp_jax.train.logs import MetricsLog, as_json
from vlp_jax.train.loop import Loop
from vlp_jax.train.mesh import replicated
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.selection import Selector
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import State, Stepper
from vlp_jax.train.supply import Supply
from vlp_jax.weights.convert import warn_of_assumed_heads
from vlp_jax.weights.folder import Model, read_card


class _Scoreboard:
    """Evaluates splits, and keeps eval.json up to date."""

    def __init__(self, recipe: Recipe, splits: Sequence[str], selecting: str | None, folder: Path, mesh: Mesh) -> None:
        self._evaluators = {split: recipe.evaluator(split, split == selecting) for split in splits}
        self._runner, self._path = PackRunner(mesh, folder / workdir.PREDICTIONS), folder / workdir.SCORES
        self.latest: dict[str, dict[str, float]] = {}

    def __call__(self, params: parameters.Params, step: int, split: str) -> dict[str, float]:
        self._runner.params, self._runner.step = params, step
        self.latest[split] = self._evaluators[split](self._runner)
        earlier = files.read_json_object(self._path) if self._path.exists() else {}
        files.write_json(self._path, earlier | {split: as_json(self.latest[split])})
        return self.latest[split]


def train(recipe_type: type[Recipe], settings: Settings, folder: Path, mesh: Mesh) -> None:
    """Starts a run in `folder`, or continues the one that is there."""
    settings = _with_pack_counts(settings)
    with workdir.occupy(folder):
        earlier = checkpoints.latest_progress(folder)
        if earlier:
            workdir.check_same_settings(folder, earlier.settings, settings)
        start = Model(read_card(folder), {}) if earlier else recipe_type.starting_model(settings)
        recipe = recipe_type(settings, start.card)
        sources, fixed = recipe.sources(), recipe.fixed_weights()
        data = workdir.describe_data(sources, fixed)
        if earlier:
            workdir.check_same_data(folder, earlier.data, data)
        settings = with_steps(settings, sources)
        final_splits, selector = _final_splits(settings, recipe), Selector(settings, recipe.score)
        scores = _Scoreboard(recipe, [settings.eval_split, *final_splits], settings.eval_split, folder, mesh)
        shapes = parameters.shapes_of(recipe.model)
        stepper = Stepper(recipe.objectives, {path: recipe.role(path) for path in shapes}, settings, mesh)
        _describe(settings, sources, shapes, stepper, mesh)

        files.write_json(folder / workdir.CONFIG, settings.model_dump(mode="json"))
        if earlier:
            state = checkpoints.restore(folder, earlier.position.step, _abstract_state(stepper, shapes, mesh))
        else:
            (folder / workdir.SCORES).unlink(missing_ok=True)  # Whatever it scored, it was not this run.
            start.card.save(folder)
            params = parameters.complete(recipe.model, start.weights, settings.seed, replicated(mesh))
            state = stepper.initial_state(params)
        state = state._replace(fixed=jax.device_put(fixed, replicated(mesh)))
        del start, fixed  # The devices have the weights now.
        progress = earlier or checkpoints.Progress(Position(), None, workdir.fixed_settings(settings), data)

        done, of_last = progress.position.step, settings.final_checkpoint == "last"
        if done >= settings.steps:
            log.info(
                f"{folder} is trained to step {done}. Raise config.{'epochs' if settings.epochs else 'steps'} to go on."
            )
        elif not selector.exhausted(progress.best):
            log.info(f"Resuming {folder} after step {done}." if done else f"Training in {folder}.")
            mined = checkpoints.read_mined(folder, done) if earlier else {}
            with (
                contextlib.closing(checkpoints.Checkpoints(folder, settings.keep)) as saver,
                contextlib.closing(MetricsLog(folder, done, recipe.reports)) as metrics,
                Supply(recipe, sources, settings, mesh, progress.position, mined) as supply,
            ):
                closing = final_splits if of_last else []
                loop = Loop(settings, stepper, scores, selector, closing, metrics, saver, supply, progress)
                loop.run(state)
            progress = loop.progress
        del state
        last = progress.position.step
        if last < settings.steps:
            log.info(
                f"Stopped early, at step {last}: no better {selector.metric} in over {selector.patience:,.0f} steps. "
                "Raise config.best.patience to go on."
            )
        step = checkpoints.find_step(folder, "best") if progress.best and not of_last else last
        wanted = [settings.eval_split, *final_splits]
        if unscored := [split for split in wanted if step != last or split not in scores.latest]:
            params = jax.device_put(checkpoints.read_weights(folder, step, shapes), replicated(mesh))
            for split in unscored:
                scores(params, step, split)
        log.info(
            f"\nScores after step {step}{'' if of_last else ', the best'}:\n{recipe.summary(scores.latest, folder)}"
        )


def evaluate(recipe_type: type[Recipe], settings: Settings, folder: Path, mesh: Mesh) -> None:
    """Scores the workdir's `final_checkpoint`, or `init` if that is not merely where the workdir's run began."""
    name, run = settings.init, checkpoints.latest_progress(folder)
    if run and name in ("", run.settings["init"]):
        if name:
            log.warning(f"Scoring the run in {folder}, which began at {name}. To score that, give another --workdir.")
        name = f"{folder}@best" if settings.final_checkpoint == "best" and run.best else str(folder)
    elif run and split_checkpoint(name)[0].resolve() != folder.resolve():
        folder = folder / "other-model"  # The run's own scores stay as they are.
    if not name:
        raise UserError(f"{folder} has no checkpoint to evaluate. Give a trained --workdir, or --config.init=MODEL.")
    with workdir.occupy(folder):
        model = load_model(name, recipe_type.kinds)
        if model.card.kind != recipe_type.kinds[0].name:
            raise UserError(
                f"{name} is of the kind {model.card.kind}, which {settings.recipe} can only start from. Train first."
            )
        warn_of_assumed_heads(name, model.card)
        recipe = recipe_type(_with_pack_counts(settings), model.card)
        scores = _Scoreboard(recipe, [settings.eval_split], None, folder, mesh)
        absent = parameters.shapes_of(recipe.model).keys() - model.weights.keys()
        if fresh := parameters.parts_of(path for path in absent if recipe.role(path).used):
            log.warning(f"{name} lacks {', '.join(fresh)}, so the figures that use them are those of random weights.")
        params = parameters.complete(recipe.model, model.weights, settings.seed, replicated(mesh))
        scores(params, model.step, settings.eval_split)
        log.info(f"\nScores of {name}:\n{recipe.summary(scores.latest, folder)}")


def _final_splits(settings: Settings, recipe: Recipe) -> list[str]:
    others = [split for split in recipe.splits() if split != "train"] if "all" in settings.final_splits else []
    named = (split for split in (*settings.final_splits, *others) if split in recipe.splits())
    return [split for split in dict.fromkeys(named) if split != settings.eval_split]


def _with_pack_counts(settings: Settings) -> Settings:
    """`examples_per_step` becomes the fewest equal packs that are no larger than `examples_per_pack`."""
    if not settings.examples_per_step:
        return settings
    packs = math.ceil(settings.examples_per_step / settings.examples_per_pack)
    size = round(settings.examples_per_step / packs)
    return settings.model_copy(update={"packs_per_step": packs, "examples_per_pack": size})


def with_steps(settings: Settings, sources: Sequence[Source]) -> Settings:
    in_epochs = {"steps": settings.epochs, "eval_every": settings.eval_every_epochs}
    each = _steps_per_epoch(settings, sources)
    return settings.model_copy(update={key: math.ceil(epochs * each) for key, epochs in in_epochs.items() if epochs})


def _steps_per_epoch(settings: Settings, sources: Sequence[Source]) -> float:
    """An epoch is as many examples, over all objectives, as the data sets hold; in turns, that for each objective."""
    sizes: dict[str, int] = {}
    for source in sources:
        sizes[source.dataset] = max(sizes.get(source.dataset, 0), len(source.task))
    rounds = len(sources) if all(source.in_turn for source in sources) else 1
    examples = sum(max(size, settings.examples_per_pack) for size in sizes.values())  # A pack ends with its epoch.
    return rounds * examples / (settings.examples_per_pack * settings.packs_per_step)


def _abstract_state(stepper: Stepper, shapes: dict[str, jax.ShapeDtypeStruct], mesh: Mesh) -> State:
    state = jax.eval_shape(stepper.initial_state, shapes)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=replicated(mesh)), state)


def _describe(
    settings: Settings, sources: Sequence[Source], shapes: dict[str, jax.ShapeDtypeStruct], stepper: Stepper, mesh: Mesh
) -> None:
    log.debug(parameter_overview.get_parameter_overview(shapes, include_stats=False))
    total, trained = (sum(shapes[path].size for path in paths) for paths in (shapes, stepper.trainable))
    device = f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
    log.info(f"Model: {total:,} parameters, {trained:,} trained, in {activation_dtype(settings.precision)} on {device}")
    log.info(
        f"Plan: {settings.steps:,} steps of about {settings.examples_per_pack * settings.packs_per_step:,} examples "
        f"in {settings.packs_per_step} pack(s), {settings.steps / _steps_per_epoch(settings, sources):.2f} epochs"
    )
    weights = sum(source.weight for source in sources)
    for source in sources:
        share = f"{source.weight / weights:.0%} of steps"
        log.info(f"  {source.name}: {share}, {len(source.task):,} examples; a pack is {source.task.shape}")
    if settings.optimizer.warmup_fraction is None and settings.optimizer.warmup_steps > settings.steps:
        log.warning(f"The run ends before config.optimizer.warmup_steps={settings.optimizer.warmup_steps} do.")
    if settings.packs_per_step < mesh.size:
        log.warning(f"config.packs_per_step={settings.packs_per_step} leaves some of the {mesh.size} devices idle.")
