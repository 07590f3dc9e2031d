"""The validation losses, and retrieval over a whole split."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from vlp_jax.data.layout import Pack
from vlp_jax.metrics.recall import DEPTHS, chance_mean_recall, retrieval_recall
from vlp_jax.models.parameters import Params, variables
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.tasks import PairTask
from vlp_jax.train.recipe import Objective, Runner


def validation_figures(runner: Runner, name: str, objective: Objective, task: PairTask) -> dict[str, float]:
    figures = runner.outcome(name, objective.loss, task)
    if "kl" in figures:  # The original validates mrckl per region.
        figures["loss"] = figures.pop("kl")
    return {f"{name}/{key}": value for key, value in figures.items()}


@dataclasses.dataclass(frozen=True)
class Retrieval:
    """Encodes each caption and each image once."""

    model: TwoTowers
    captions: PairTask
    images: PairTask

    def __call__(self, runner: Runner) -> dict[str, float]:
        text_NP, image_MP = self._vectors(runner, self.captions), self._vectors(runner, self.images)
        image_of_N = self.captions.pairs.caption_images
        chance = chance_mean_recall(image_of_N, len(image_MP))
        return retrieval_recall(text_NP, image_MP, image_of_N) | {"chance_mean_recall": chance}

    def _vectors(self, runner: Runner, task: PairTask) -> np.ndarray:
        (stream,) = task.view.streams

        def encode(params: Params, pack: Pack) -> object:
            return self.model.apply(variables(params), pack, stream, method="vectors")

        results = list(runner.map(f"{stream}_vectors", encode, task))
        order = np.argsort(np.concatenate([plan.drawn["item"] for plan, _ in results]))
        return np.concatenate([vectors[: plan.examples] for plan, vectors in results])[order]


def recall_table(scores: Mapping[str, Mapping[str, float]]) -> str:
    """A row for each split of each data set."""
    rows = {
        f"{key.removesuffix('chance_mean_recall')}{split}": (figures, key.removesuffix("chance_mean_recall"))
        for split, figures in scores.items()
        for key in figures
        if key.endswith("chance_mean_recall")
    }
    depths, width = "".join(f"{f'R@{k}':>6}" for k in DEPTHS), max(5, *map(len, rows))
    lines = [
        f"{'':{width}}  {'text to image':>18}  {'image to text':>18}",
        f"{'':{width}}  {depths}  {depths}  mean_recall  (chance)",
    ]
    for label, (figures, prefix) in rows.items():
        row = {key.removeprefix(prefix): value for key, value in figures.items() if key.startswith(prefix)}
        ways = ("".join(f"{row[f'{way}_r{k}']:6.1f}" for k in DEPTHS) for way in ("text_to_image", "image_to_text"))
        lines.append(
            f"{label:{width}}  {'  '.join(ways)}  {row['mean_recall']:11.1f}  {row['chance_mean_recall']:8.1f}"
        )
    return "\n".join(lines)
