"""All that is decided and checked before a run's first step. It writes nothing to the workdir."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from clu import parameter_overview
from jax.sharding import Mesh

from vlp_jax.console import log
from vlp_jax.data.splits import validation_split
from vlp_jax.data.streams import Position, Source
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.precision import activation_dtype
from vlp_jax.train.checkpoint import resume, storage
from vlp_jax.train.checkpoint.best import BestSelector, is_test_split
from vlp_jax.train.checkpoint.storage import Progress
from vlp_jax.train.config import with_setting
from vlp_jax.train.distributed import hosts
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.scorer import Scorer
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import Stepper
from vlp_jax.train.workdir import logs
from vlp_jax.weights.folder import Model, ModelCard, read_card
from vlp_jax.weights.tables import Weights

_SAME_FILES = "Give every machine the same files."


@dataclasses.dataclass
class RunPlan:
    """A run that is ready for its next step: its recipe, data, compiled steps and progress."""

    settings: Settings  # with the derived ones filled in
    recipe: Recipe
    start: Model  # Its weights may lack parts. A resumed run has those of its start file, or none.
    stores_start: bool  # whether a new run needs a start file
    fixed: Weights  # the recipe's `fixed_weights`
    sources: Sequence[Source]
    shapes: dict[str, jax.ShapeDtypeStruct]
    stepper: Stepper
    final_splits: list[str]
    scorer: Scorer
    selector: BestSelector
    progress: Progress

    @property
    def steps_per_epoch(self) -> float:
        return _steps_per_epoch(self.settings, self.sources)


def make_plan(recipe_type: type[Recipe], settings: Settings, workdir: Path, mesh: Mesh) -> RunPlan:
    """Plan a new run in `workdir`, or the rest of the one that is there, from its last whole checkpoint."""
    logs.require_wandb_extra(settings)
    settings = _without_choosing_on_test(with_pack_counts(settings))
    earlier = _saved_progress(workdir)
    settings = with_precision(settings, earlier)
    if settings.eval_split != "val" and not (earlier and earlier.settings.get("data.held_out")):
        settings = with_setting(settings, "data.held_out", 0.0)  # Nothing would be scored on it.
    if earlier:
        settings = resume.with_earlier_values(settings, earlier.settings)
        resume.check_same_settings(workdir, earlier.settings, settings)
        if settings.best.from_start and not earlier.start:
            raise UserError(
                f"{workdir} has not kept its starting weights, so they cannot compete for the best. "
                "Continue it with --config.best.from_start=False, or start again in another --workdir."
            )

    start = Model(read_card(workdir), {}) if earlier else recipe_type.starting_model(settings)
    settings, recipe = open_recipe(recipe_type, settings, start.card)
    final_splits = _final_splits(settings, recipe)
    if not earlier:
        recipe.check_inputs(["train", settings.eval_split, *final_splits], training=True)
    sources = recipe.sources()
    fixed = recipe.fixed_weights()
    data = resume.describe_data(sources, fixed)
    if earlier:
        resume.check_same_data(workdir, earlier.data, data)
    if hosts.several():
        _require_same_inputs(start, data)

    settings = with_steps(settings, sources)
    shapes = shapes_of(recipe.model)
    scorer = Scorer(recipe, settings, [settings.eval_split, *final_splits], training=True)
    conditions = scorer.record(settings.eval_split).conditions
    hosts.require_same({"validation data": conditions}, _SAME_FILES)
    rules = {path: recipe.parameter_rule(path) for path in shapes}
    stepper = Stepper(recipe.objectives, rules, settings, mesh)
    freezes = any(rule.used and path not in stepper.trainable for path, rule in rules.items())
    if earlier and earlier.start:
        start = Model(start.card, earlier.start.read(workdir, shapes))
    beginning = Progress(Position(), None, resume.fixed_settings(settings), data, unscored=settings.best.from_start)
    plan = RunPlan(
        settings=settings,
        recipe=recipe,
        start=start,
        stores_start=not earlier and (freezes or settings.best.from_start or settings.start_share > 0),
        fixed=fixed,
        sources=sources,
        shapes=shapes,
        stepper=stepper,
        final_splits=final_splits,
        scorer=scorer,
        selector=BestSelector(settings, recipe.score, recipe.lowest, conditions),
        progress=earlier or beginning,
    )
    _log_plan(plan, mesh)
    return plan


def _saved_progress(workdir: Path) -> Progress | None:
    hosts.once(lambda: storage.require_mounted(workdir))
    done = hosts.once(lambda: storage.last_whole_step(workdir))
    if not done:
        return None
    progress = storage.read_progress(workdir, done)
    # The next checkpoint then records a type, even if this one has auto.
    return dataclasses.replace(progress, settings=progress.settings | {"precision": _precision_of(progress)})


def with_precision(settings: Settings, run: Progress | None) -> Settings:
    """Turn `precision=auto` into a type: that of the saved `run`, or else one that suits every process's hardware."""
    if settings.precision != "auto":
        return settings
    choices = hosts.all_gather(activation_dtype("auto").name)
    usual = "float32" if "float32" in choices else "bfloat16"
    chosen = _precision_of(run) if run else usual
    if chosen != usual:
        log.info(f"The run keeps its precision, {chosen}. A new one would take {usual} here.")
    return with_setting(settings, "precision", chosen)


def _precision_of(run: Progress) -> str:
    """Return the precision of a saved run. The releases that recorded auto meant float32 by it on every CPU."""
    recorded = run.settings["precision"]
    if recorded != "auto":
        return recorded
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def _require_same_inputs(start: Model, data: dict[str, Any]) -> None:
    """Refuse to train if the processes have read different data or starting models."""
    tokenizer = start.card.tokenizer
    inputs = {
        "training data": data,
        "models": start.card.config,
        "tokenisers": tokenizer.fingerprint if tokenizer else None,
        "weights": resume.weights_digest(start.weights),
    }
    hosts.require_same(inputs, _SAME_FILES)


def _without_choosing_on_test(settings: Settings) -> Settings:
    """Return settings in which a test split that was named as `eval_split` is scored only at the end."""
    split = settings.eval_split
    if not is_test_split(split):
        return settings
    log.info(f"A test split never picks the best checkpoint, so {split} counts as one of config.final_splits.")
    final_splits = tuple(dict.fromkeys((split, *settings.final_splits)))
    return settings.model_copy(update={"eval_split": "val", "final_splits": final_splits})


def open_recipe(recipe_type: type[Recipe], settings: Settings, card: ModelCard) -> tuple[Settings, Recipe]:
    """Return the recipe, and settings whose `eval_split` it has.

    For want of `val`, a run takes another validation split, or else follows a test split, which chooses nothing.
    """
    recipe = recipe_type(settings, card)
    if settings.eval_split != "val" or "val" in recipe.splits():
        return settings, recipe
    tests = filter(is_test_split, _final_splits(settings, recipe))
    split = validation_split(recipe.splits()) or next(tests, None)
    if not split:
        return settings, recipe
    log.info(f"There is no split val, so {split} is scored in its place.")
    settings = settings.model_copy(update={"eval_split": split})
    return settings, recipe_type(settings, card)


def _final_splits(settings: Settings, recipe: Recipe) -> list[str]:
    """Return those of `config.final_splits` that the data has, apart from `eval_split`."""
    others = [split for split in recipe.splits() if split != "train"] if "all" in settings.final_splits else []
    named = (split for split in (*settings.final_splits, *others) if split in recipe.splits())
    return [split for split in dict.fromkeys(named) if split != settings.eval_split]


def with_pack_counts(settings: Settings) -> Settings:
    """Turn `examples_per_step` into the fewest equal packs that are no larger than `examples_per_pack`."""
    if not settings.examples_per_step:
        return settings
    packs = math.ceil(settings.examples_per_step / settings.examples_per_pack)
    size = round(settings.examples_per_step / packs)
    return settings.model_copy(update={"packs_per_step": packs, "examples_per_pack": size})


def with_steps(settings: Settings, sources: Sequence[Source]) -> Settings:
    """Turn the durations that are given in epochs into steps. Where `min_steps` stretches one, it stretches both."""
    epochs = {"steps": settings.epochs, "eval_every": settings.eval_every_epochs}
    length = _steps_per_epoch(settings, sources)
    steps = {key: math.ceil(count * length) for key, count in epochs.items() if count}
    if settings.epochs and settings.min_steps and steps["steps"] < settings.min_steps:
        steps = {key: math.ceil(count / settings.epochs * settings.min_steps) for key, count in epochs.items() if count}
    return settings.model_copy(update=steps)


def _steps_per_epoch(settings: Settings, sources: Sequence[Source]) -> float:
    """Return the length of an epoch, which is as many examples, over all objectives, as the data sets hold.

    Where the objectives take turns, it is so many for each objective.
    """
    sizes: dict[str, int] = {}
    for source in sources:
        sizes[source.dataset] = max(sizes.get(source.dataset, 0), len(source.task))
    rounds = len(sources) if all(source.in_turn for source in sources) else 1
    examples = sum(max(size, settings.examples_per_pack) for size in sizes.values())  # A pack ends with its epoch.
    return rounds * examples / (settings.examples_per_pack * settings.packs_per_step)


def _log_plan(plan: RunPlan, mesh: Mesh) -> None:
    settings, sources, shapes, stepper = plan.settings, plan.sources, plan.shapes, plan.stepper
    log.debug(parameter_overview.get_parameter_overview(shapes, include_stats=False))
    total, trained = (sum(shapes[path].size for path in paths) for paths in (shapes, stepper.trainable))
    device = f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
    if hosts.several():
        device += f" in {jax.process_count()} processes"
    log.info(f"Model: {total:,} parameters, {trained:,} trained, in {settings.precision} on {device}")
    log.info(
        f"Plan: {settings.steps:,} steps of about {settings.examples_per_pack * settings.packs_per_step:,} examples "
        f"in {settings.packs_per_step} pack(s), {settings.steps / plan.steps_per_epoch:.2f} epochs"
    )
    weights = sum(source.weight for source in sources)
    for source in sources:
        share = f"{source.weight / weights:.0%} of steps"
        log.info(f"  {source.name}: {share}, {len(source.task):,} examples; a pack is {source.task.shape}")
    if settings.optimizer.warmup_fraction is None and settings.optimizer.warmup_steps > settings.steps:
        log.warning(f"The run ends before config.optimizer.warmup_steps={settings.optimizer.warmup_steps} do.")
    if settings.packs_per_step < mesh.size:
        log.warning(f"config.packs_per_step={settings.packs_per_step} leaves some of the {mesh.size} devices idle.")
