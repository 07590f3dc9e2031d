"""`--mode=eval`: score a model on one split, and keep the result without replacing another."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jax.sharding import Mesh

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.nn import parameters
from vlp_jax.nn.parameters import Params
from vlp_jax.train.checkpoint import checksums, resume, storage
from vlp_jax.train.checkpoint.best import is_test_split
from vlp_jax.train.checkpoint.loading import load_checkpoint, load_model, split_checkpoint
from vlp_jax.train.config import with_setting
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import replicated
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.run_plan import open_recipe, with_pack_counts, with_precision
from vlp_jax.train.scorer import Scorer, final_summary, full_path
from vlp_jax.train.settings import Settings
from vlp_jax.train.starting import AUTO
from vlp_jax.train.workdir import contents, ownership
from vlp_jax.train.workdir.scores import ScoreFolder, Scores, SplitResult, SplitScores, differing_figures
from vlp_jax.weights.folder import Model
from vlp_jax.weights.sizes import warn_of_assumed_heads


class _Subject(NamedTuple):
    """The model to score."""

    name: str
    step: int | None = None  # if it is one of the workdir's own checkpoints
    is_final: bool = False  # whether it is the one whose scores are the run's final ones


def evaluate(recipe_type: type[Recipe], settings: Settings, folder: Path, mesh: Mesh) -> Scores:
    """Score `eval_split` with `init`, or with the workdir's `final_checkpoint`.

    The workdir's eval.json is for one model on one data set: the run's own, or else the first that is scored there.
    Every other result gets a folder among the further evaluations.
    """
    subject = _Subject(*hosts.once(lambda: _subject(settings, folder)))
    has_run = bool(storage.saved_steps(folder)) or (folder / contents.METRICS).exists()
    is_main = subject.is_final or not has_run
    ownership.require_usable(folder, recipe_type.report_files)
    # Another model can be scored while the run is training, since it writes none of the run's files.
    with ownership.occupy(folder, recipe_type.report_files) if is_main else contextlib.nullcontext():
        model = _load(subject, recipe_type, settings, folder)
        settings = _as_trained(with_pack_counts(settings), subject, model)
        # In the run's own precision, its checkpoints repeat the scores that it recorded.
        settings = with_precision(settings, None if subject.step is None else storage.latest_progress(folder))
        settings, recipe = open_recipe(recipe_type, settings, model.card)
        split = settings.eval_split
        recipe.check_inputs([split], training=False)
        scorer = Scorer(recipe, settings, [split], training=False)
        record = scorer.record(split, model.step)
        if subject.step is None:
            record = record.model_copy(update={"model": subject.name, "weights": resume.weights_digest(model.weights)})
        score = functools.partial(scorer, PackRunner(mesh), split=split, record=record)
        result = _score(subject.name, model, recipe, score, mesh)

        def keep() -> str:
            place = ScoreFolder(folder)
            if not (is_main and _belongs_in(place, result, recipe, scorer) and place.can_take(result)):
                place = place.further(result)
            _add(place, result, settings.model_copy(update={"init": subject.name}))
            return str(place.path)

        entries = {split: SplitScores(result.record, result.scores)}
        kept_in = Path(hosts.once(keep))
        summary = final_summary(recipe, settings, scorer, entries, subject.name, kept_in)
        log.info(f"\nScores of {subject.name}:\n{summary}")
    return {split: result.scores}


def _subject(settings: Settings, folder: Path) -> _Subject:
    """Return the model to score: `init`, unless that is unset or merely where the workdir's run began."""
    name = "" if settings.init == AUTO else settings.init  # That names an encoder to start from, and nothing to score.
    done = storage.last_whole_step(folder, checksums.RECORD)
    if not done:
        if not name:
            storage.require_mounted(folder)
            raise UserError(
                f"{folder} has no checkpoint to evaluate. Give a trained --workdir, or --config.init=MODEL."
            )
        return _Subject(name)
    run = storage.read_progress(folder, done)
    best = run.best if run.best and settings.final_checkpoint == "best" and not run.best.saw_test else None
    final = best.step if best else done
    if name not in ("", run.settings["init"]):
        path, which = split_checkpoint(name)
        if path.resolve() != folder.resolve():
            return _Subject(name)
        step = storage.find_step(folder, which or "last")
        return _Subject(name, step, step == final)
    if name:
        log.warning(f"Scoring the run in {folder}, which began at {name}. To score that, give another --workdir.")
    if best and storage.best_step(folder) is not None:
        return _Subject(f"{folder}@best", best.step, is_final=True)
    last = storage.find_step(folder, "last")
    return _Subject(str(folder), last, last == final)


def _load(subject: _Subject, recipe_type: type[Recipe], settings: Settings, folder: Path) -> Model:
    """Load the model, and refuse one that the recipe cannot score fairly."""
    families = recipe_type.families
    if subject.step is None:
        model = load_model(subject.name, families)
    else:
        model = load_checkpoint(folder, subject.step, families)
    if model.card.kind != families[0].name:
        raise UserError(
            f"{subject.name} is of the kind {model.card.kind}, which {settings.recipe} can only start from. "
            "Train first."
        )
    _require_unseen(subject.name, settings.eval_split)
    warn_of_assumed_heads(subject.name, model.card)
    return model


def _require_unseen(name: str, split: str) -> None:
    """Refuse to score a test split with a checkpoint that a test split chose."""
    path, which = split_checkpoint(name)
    if which != "best" or not is_test_split(split):
        return
    best = storage.latest_progress(path).best
    if best and best.saw_test:
        raise UserError(
            f"{name} was chosen for the {best.criterion}, so its scores on {split} would be too good. "
            f"Score {path}@last, or repeat the training command, which chooses again without the test split."
        )


def _as_trained(settings: Settings, subject: _Subject, model: Model) -> Settings:
    """Return the settings with the share of train that the model's own run held out.

    For a model that is no run's, nothing is held out, since it may have been trained on any example.
    """
    path, which = split_checkpoint(subject.name)
    if not (model.step or which):
        return with_setting(settings, "data.held_out", 0.0)
    run = storage.read_progress(path, model.step) if model.step else storage.latest_progress(path)
    share = run.start.share if run.start else 0.0
    if settings.start_share not in (0, share):
        log.warning(f"config.start_share={settings.start_share} is not used: the model has its run's, {share}.")
    return with_setting(settings, "data.held_out", run.settings.get("data.held_out", 0.0))


def _score(name: str, model: Model, recipe: Recipe, score: Callable[[Params], SplitResult], mesh: Mesh) -> SplitResult:
    """Score a model that may lack some parts, unless a figure depends on the random weights that stand in for them."""
    shapes = parameters.shapes_of(recipe.model)

    def completed(seed: int) -> Params:
        return parameters.complete(recipe.model, model.weights, seed, replicated(mesh), shapes)

    result = score(completed(seed=0))
    absent = shapes.keys() - model.weights.keys()
    fresh = parameters.parts_of(path for path in absent if recipe.parameter_rule(path).used)
    if not fresh:
        return result
    if random := differing_figures(result.scores, score(completed(seed=1)).scores):
        raise UserError(
            f"{name} lacks {', '.join(fresh)}, so {some(random, 3)} would be the scores of random weights. "
            "Train from it first, or turn off those of config.tasks that need these parts."
        )
    return result


def _belongs_in(folder: ScoreFolder, result: SplitResult, recipe: Recipe, scorer: Scorer) -> bool:
    """Return whether the folder's scores are of the same weights and data set as `result`, with the same options."""
    entries = folder.entries()
    for split, (record, _) in entries.items():
        if split not in recipe.splits() or not record.has_same_data(scorer.record(split)):
            return False
        if not result.record.has_same_options(record):
            return False
        if not record.interim and not record.has_same_weights(result.record):
            return False
    if entries or not (folder.path / contents.CONFIG).exists():
        return True
    trained_on = files.read_json_object(folder.path / contents.CONFIG).get("data", {}).get("path", "")
    return full_path(trained_on) == result.record.data


def _add(folder: ScoreFolder, result: SplitResult, settings: Settings) -> None:
    """Add a result to a folder. Where it confirms an earlier one, the record and the settings of that one stay."""
    earlier = folder.entries().get(result.split)
    if earlier and earlier.record.fingerprint and not earlier.record.interim:
        result = dataclasses.replace(result, record=earlier.record)
    folder.add(result, settings.keep.predictions)
    if not (folder.path / contents.CONFIG).exists():
        files.write_json(folder.path / contents.CONFIG, settings.model_dump(mode="json"))
