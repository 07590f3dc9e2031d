"""What a run or an evaluation says at its end: the scores, what they mean, and what to try next."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from vlp_jax.train import names
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.records import chance_of
from vlp_jax.train.results import Entry
from vlp_jax.train.scoring import Scorer
from vlp_jax.train.settings import Settings

_DEMO = "demo:"


def closing_words(
    recipe: Recipe, settings: Settings, scorer: Scorer, entries: Mapping[str, Entry], model: str, folder: Path
) -> str:
    """Return the words for `model`, whose scores by split are `entries` and are kept in `folder`."""
    lines = [recipe.table({split: entry.scores for split, entry in entries.items()}), ""]
    lines += [_headline(split, entry, scorer) for split, entry in entries.items()]
    lines.append(f"All figures are in {folder / names.SCORES}.")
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


def _headline(split: str, entry: Entry, scorer: Scorer) -> str:
    """Return a line such as "val: mean_recall 54.7 on 100 images, 500 captions (chance: 5.3)"."""
    if not (metric := scorer.judged_metric(entry.scores)):
        return f"{split}: {entry.record.size}"
    line = f"{split}: {metric} {entry.scores[metric]:.4g} on {entry.record.size}"
    chance = chance_of(metric, entry.scores)
    return line if chance is None else f"{line} (chance: {chance:.3g})"
