"""Scoring a recipe's splits: what was scored, whether it beats chance, and the summary that ends a run."""

import dataclasses
import fnmatch
import functools
import math
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.nn.parameters import Params
from vlp_jax.train.config import flatten
from vlp_jax.train.distributed import hosts
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.recipe import PredictionTable, Recipe
from vlp_jax.train.settings import Settings
from vlp_jax.train.workdir.contents import SCORES
from vlp_jax.train.workdir.scores import (
    EvaluationRecord,
    Scores,
    SplitResult,
    SplitScores,
    beats_chance,
    chance_of,
    nearest_figure,
)

_DEMO = "demo:"


class Scorer:
    """The evaluation of weights on the given splits, which it checks at once. It writes nothing.

    In `training`, `eval_split` is scored again and again to pick the best checkpoint, which a recipe may do cheaply.
    """

    def __init__(self, recipe: Recipe, settings: Settings, splits: Sequence[str], *, training: bool) -> None:
        self._recipe = recipe
        self._describe = functools.cache(recipe.describe)  # A fingerprint may read the whole split.
        self._evaluators = {
            split: recipe.evaluator(split, training and split == settings.eval_split) for split in splits
        }
        self.metric = settings.best.metric or recipe.score  # A recipe may choose its score once it has seen the data.
        self._data = full_path(settings.data.path)
        self._options = _scoring_options(settings)

    def record(self, split: str, step: int = 0) -> EvaluationRecord:
        """Return the record that the workdir's own weights of `step` would get on `split`."""
        facts = self._describe(split)
        return EvaluationRecord(
            step=step,
            data=self._data,
            fingerprint=facts.fingerprint,
            counts=facts.counts,
            options=self._options,
            metric=self.metric,
        )

    def __call__(self, runner: PackRunner, params: Params, split: str, record: EvaluationRecord) -> SplitResult:
        """Score `params`. Every process makes this call, and gets the scores of the first."""
        tables: list[PredictionTable] = []
        texts: dict[str, str] = {}
        runner = runner.using(params, record.step or 0)
        runner = dataclasses.replace(runner, offer=tables.append, keep=texts.__setitem__)
        local = {name: float(value) for name, value in self._evaluators[split](runner).items()}
        scores = hosts.all_gather(local)[0]  # Machines may round differently, and all must decide alike.
        record = record.model_copy(update={"at_chance": self._is_at_chance(scores, record)})
        return SplitResult(split, record, scores, tables, texts)

    def judged_metric(self, scores: Mapping[str, float]) -> str:
        """Return the figure that picks the best checkpoint, or the recipe's own if only that has a chance level."""
        chosen, usual = nearest_figure(self.metric, scores), nearest_figure(self._recipe.score, scores)
        if chance_of(chosen, scores) is None and chance_of(usual, scores) is not None:
            return usual
        return chosen

    def _is_at_chance(self, scores: Mapping[str, float], record: EvaluationRecord) -> bool:
        metric = self.judged_metric(scores)
        if not metric:
            return False
        score, chance = scores[metric], chance_of(metric, scores)
        if chance is None:
            return math.isnan(score)
        if metric.endswith("loss"):
            return not score < chance
        examples = next(iter(record.counts.values()))
        return not beats_chance(score, chance, self._recipe.perfect_score, examples)


def full_path(data: str) -> str:
    """Return `config.data.path` as an absolute path, unless it names a demo or something else that is no file."""
    path = Path(data).expanduser()
    return str(path.resolve()) if data and path.exists() else data


def _scoring_options(settings: Settings) -> dict[str, Any]:
    """Return the settings that bear on the scores."""
    flat = flatten(settings.model_dump(mode="json"))
    return {key: flat[key] for pattern in settings.scoring_keys for key in fnmatch.filter(flat, pattern)}


def final_summary(
    recipe: Recipe,
    settings: Settings,
    scorer: Scorer,
    entries: Mapping[str, SplitScores],
    model: str,
    folder: Path,
    remarks: Sequence[str] = (),
) -> str:
    """Return the text that ends a run, whose scores by split are `entries` and are kept in `folder`.

    It recommends `model`, unless the scores are those of chance. The `remarks` are further lines below the scores.
    """
    lines = [recipe.table({split: entry.scores for split, entry in entries.items()}), ""]
    lines += [_headline(split, entry, scorer) for split, entry in entries.items()]
    lines += remarks
    lines.append(f"All figures are in {folder / SCORES}.")
    validated = entries[settings.eval_split].record
    if validated.at_chance:
        lines.append(
            f"This model is not recommended: on {settings.eval_split} ({validated.size}), it cannot be told from "
            "chance. Train for longer, on more data or from pretrained weights, or score it on a larger split."
        )
    if settings.data.path.startswith(_DEMO) and recipe.prepare_arguments:
        lines += [
            f"These scores are on synthetic {settings.data.path.removeprefix(_DEMO)}. Next, train on your own data:",
            f"  vlp-jax prepare {recipe.prepare_arguments} --out my-data",
            f"  python -m vlp_jax.main --config={settings.recipe}:small --config.data.path=my-data",
        ]
    elif not validated.at_chance:
        lines.append(recipe.advice(shlex.quote(model), shlex.quote(settings.data.path)))
    return "\n".join(lines).rstrip()


def before_and_after(metric: str, before: Scores, after: Scores) -> list[str]:
    """Return a line for each split, such as "val: mean_recall 46.5 before training, 57.2 after (+10.7)"."""
    lines = []
    for split in after:
        if name := nearest_figure(metric, after[split]):
            old, new = before[split][name], after[split][name]
            lines.append(f"{split}: {name} {old:.4g} before training, {new:.4g} after ({new - old:+.3g})")
    return lines


def _headline(split: str, entry: SplitScores, scorer: Scorer) -> str:
    """Return a line such as "val: mean_recall 54.7 on 100 images, 500 captions (chance: 5.3)"."""
    metric = scorer.judged_metric(entry.scores)
    if not metric:
        return f"{split}: {entry.record.size}"
    line = f"{split}: {metric} {entry.scores[metric]:.4g} on {entry.record.size}"
    chance = chance_of(metric, entry.scores)
    return line if chance is None else f"{line} (chance: {chance:.3g})"
