"""Retrieval over a whole split, with and without re-ranking."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from vlp_jax.data.layout import Pack
from vlp_jax.imagetext.cross import CrossModel
from vlp_jax.imagetext.mapping import PerExample, collected
from vlp_jax.imagetext.rankings import Rankings, by_product, reordered
from vlp_jax.imagetext.scoring import PairScorer
from vlp_jax.imagetext.tasks import PairTask, relevance_of, share_shape
from vlp_jax.imagetext.views import Selection, View
from vlp_jax.metrics.ranking import reranked_recall
from vlp_jax.metrics.recall import retrieval_recall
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


@dataclasses.dataclass
class _Rescoring:
    """Scores the candidate pairs, which come in ascending order, and keeps the scores for the predictions."""

    scorer: PairScorer
    runner: Runner
    text_NP: np.ndarray
    image_MP: np.ndarray

    def __call__(self, caption_K: np.ndarray, image_K: np.ndarray) -> np.ndarray:
        self._key_K = caption_K * len(self.image_MP) + image_K
        self._score_K = self.scorer(self.runner, caption_K, image_K)
        return self._score_K

    def offer(self, runner: Runner, rankings: Rankings, depth: int) -> None:
        of_caption, of_image = by_product(self.text_NP, self.image_MP), by_product(self.image_MP, self.text_NP)
        rankings.offer_both(
            runner,
            lambda n: reordered(of_caption(n), depth, lambda image_D: self._kept(n, image_D)),
            lambda m: reordered(of_image(m), depth, lambda caption_D: self._kept(caption_D, m)),
        )

    def _kept(self, caption: np.ndarray | int, image: np.ndarray | int) -> np.ndarray:
        """The host may round differently from the devices, and so choose a last candidate that was not scored."""
        key_D = np.asarray(caption, np.int64) * len(self.image_MP) + image
        at_D = np.searchsorted(self._key_K, key_D).clip(max=len(self._key_K) - 1)
        return np.where(self._key_K[at_D] == key_D, self._score_K[at_D], np.nan)


def retrieval_figures(runner: Runner, vectors: SplitVectors, reranking: Reranking | None) -> dict[str, float]:
    text_NP, image_MP = vectors(runner)
    data = vectors.tasks["text"].data
    relevance = relevance_of(data)
    Rankings.of(data).offer_vectors(runner, text_NP, image_MP)
    figures = retrieval_recall(text_NP, image_MP, relevance)
    chance = {name: value for name, value in figures.items() if name.endswith("chance_mean_recall")}
    if reranking:
        score = _Rescoring(reranking.scorer, runner.using(reranking.model.weights), text_NP, image_MP)
        by_depth = reranked_recall(text_NP, image_MP, relevance, reranking.depths, score, runner.mesh)
        for depth, recalls in by_depth.items():
            score.offer(runner, Rankings.of(data, f"rerank{depth}_"), depth)
            figures |= {f"rerank{depth}/{key}": value for key, value in (recalls | chance).items()}
    return figures
