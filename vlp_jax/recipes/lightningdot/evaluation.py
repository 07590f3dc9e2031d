"""Retrieval over a whole split, with and without re-ranking."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from vlp_jax.data.layout import Pack
from vlp_jax.imagetext.cross import CrossModel
from vlp_jax.imagetext.mapping import PerExample, collected
from vlp_jax.imagetext.scoring import PairScorer
from vlp_jax.imagetext.tasks import PairTask, share_shape
from vlp_jax.imagetext.views import Selection, View
from vlp_jax.metrics.ranking import reranked_recall
from vlp_jax.metrics.recall import chance_mean_recall, retrieval_recall
from vlp_jax.models.parameters import Params, variables
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.train.recipe import Runner

VIEWS = {"text": View(("text",)), "regions": View(("regions",), per_image=True)}


def encoder(model: TwoTowers, stream: str) -> PerExample:
    def encode(params: Params, pack: Pack) -> jax.Array:
        return model.bind(variables(params)).vectors(pack, stream)

    return encode


class SplitVectors:
    """Encodes each caption and each image once."""

    def __init__(self, model: TwoTowers, data: Selection, examples_per_pack: int) -> None:
        self._model, self.tasks = model, {stream: PairTask(data, view) for stream, view in VIEWS.items()}
        for task in self.tasks.values():
            share_shape([task], [1], examples_per_pack)

    def __call__(self, runner: Runner) -> list[np.ndarray]:
        """The captions' vectors and the images'."""
        return [collected(runner, f"{s}_vectors", encoder(self._model, s), task) for s, task in self.tasks.items()]


@dataclasses.dataclass(frozen=True)
class Reranking:
    model: CrossModel
    scorer: PairScorer
    depths: Sequence[int]


def retrieval_figures(runner: Runner, vectors: SplitVectors, reranking: Reranking | None) -> dict[str, float]:
    text_NP, image_MP = vectors(runner)
    image_of_N = vectors.tasks["text"].pairs.caption_images
    chance = {"chance_mean_recall": chance_mean_recall(image_of_N, len(image_MP))}
    figures = retrieval_recall(text_NP, image_MP, image_of_N) | chance
    if reranking:
        score = functools.partial(reranking.scorer, runner.using(reranking.model.weights))
        by_depth = reranked_recall(text_NP, image_MP, image_of_N, reranking.depths, score, runner.mesh)
        for depth, recalls in by_depth.items():
            figures |= {f"rerank{depth}/{key}": value for key, value in (recalls | chance).items()}
    return figures
