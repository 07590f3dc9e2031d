"""Retrieval over a whole split, with and without re-ranking."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from vlp_jax.data.layout import Pack
from vlp_jax.metrics.ranking import reranked_recall, top_items
from vlp_jax.metrics.recall import retrieval_recall
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.regiontext.cross import CrossModel
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.rankings import Rankings, by_product, reordered
from vlp_jax.regiontext.scoring import PairScorer
from vlp_jax.regiontext.tasks import PairTask, relevance_of, share_shape
from vlp_jax.train.recipe import Runner
from vlp_jax.train.runner import PerExample, collected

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


_DEEPEST, _DEEP_QUERIES_AT_ONCE = 1000, 8192
_Relation = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of queries' and items' numbers, which are broadcast


def mine_negatives(
    text_NP: np.ndarray,
    image_MP: np.ndarray,
    caption_N: np.ndarray,
    relevance: Relevance,
    count: int,
    rng: np.random.Generator,
    mesh: Mesh | None = None,
) -> np.ndarray:
    """Return [captions, 2, count]: places in `caption_N` for each pair's image, and images for its caption.

    None is of the pair's own image. One with an equal text is left only where the search found too few wrong ones.
    """
    depth = min(max(2 * count + 10, 50), _DEEPEST)

    def mined(query_QP: np.ndarray, item_IP: np.ndarray, right: _Relation, own: _Relation) -> np.ndarray:
        found_QD = top_items(query_QP, item_IP, depth, mesh)
        query_Q1 = np.arange(len(query_QP))[:, None]
        right_QD = right(query_Q1, found_QD)
        if relevance.repeats:  # A good model fills the first places with equal texts, so look behind them.
            short = np.flatnonzero((~right_QD).sum(1) < count)
            for start in range(0, len(short), _DEEP_QUERIES_AT_ONCE):
                query_S = short[start : start + _DEEP_QUERIES_AT_ONCE]
                deep_SE = top_items(query_QP[query_S], item_IP, _DEEPEST, mesh)
                wrong_first_SE = np.argsort(right(query_S[:, None], deep_SE), axis=1, kind="stable")
                found_QD[query_S] = np.take_along_axis(deep_SE, wrong_first_SE[:, :depth], 1)
                right_QD[query_S] = right(query_S[:, None], found_QD[query_S])

        order_QD = np.argsort(rng.random(found_QD.shape, np.float32) + 2 * right_QD, 1)
        drawn_QK = np.take_along_axis(found_QD, order_QD[:, np.arange(count) % found_QD.shape[1]], 1)
        while (own_QK := own(query_Q1, drawn_QK)).any():
            drawn_QK[own_QK] = rng.integers(len(item_IP), size=own_QK.sum())
        return drawn_QK

    image_of_N = relevance.image_of_N[caption_N]
    caption_MK = mined(
        image_MP, text_NP, lambda m, n: relevance.right(caption_N[n], m), lambda m, n: image_of_N[n] == m
    )
    image_NK = mined(text_NP, image_MP, lambda n, m: relevance.right(caption_N[n], m), lambda n, m: image_of_N[n] == m)
    return np.stack([caption_MK[image_of_N], image_NK], 1).astype(np.int32)
