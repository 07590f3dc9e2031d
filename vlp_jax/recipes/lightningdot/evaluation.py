"""What is done with the vectors of a whole split: retrieval, re-ranking, and the mining of hard negatives.

N counts captions, M images, Q the queries of either kind, and P a vector's width.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jax.sharding import Mesh

from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.retrieval import reranked_recall, retrieval_recall, top_items
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.regiontext.cross import CrossModel
from vlp_jax.regiontext.evaluation import PairScorer, Rankings, by_product, reordered
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.train.pack_runner import PerExample, collect
from vlp_jax.train.recipe import Runner

VIEWS = {"text": View(("text",)), "regions": View(("regions",), per_image=True)}
_DEEPEST = 1000  # the most candidates of a query that mining looks at
_DEEP_QUERIES_AT_ONCE = 8192

_Relation = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of queries' and items' numbers, which are broadcast


def tower_encoder(model: TwoTowers, stream: str) -> PerExample:
    """Return the function from parameters and a pack to one tower's vectors."""
    return lambda params, pack: model.bind(variables(params)).vectors(pack, stream)


class SplitVectors:
    """The tasks that encode each caption and each image of a split once."""

    def __init__(self, model: TwoTowers, data: Selection, examples_per_pack: int) -> None:
        self._model = model
        self.tasks = {stream: PairTask(data, view) for stream, view in VIEWS.items()}
        for task in self.tasks.values():
            share_shape([task], [1], examples_per_pack)

    def __call__(self, runner: Runner) -> list[np.ndarray]:
        """Return the captions' vectors and the images'."""
        return [
            collect(runner, f"{name}_vectors", tower_encoder(self._model, name), self.tasks[name]) for name in VIEWS
        ]


@dataclasses.dataclass(frozen=True)
class Reranking:
    """A UNITER that scores each query's best candidates again, to each of several depths."""

    model: CrossModel
    scorer: PairScorer
    depths: Sequence[int]


def retrieval_figures(runner: Runner, vectors: SplitVectors, reranking: Reranking | None) -> dict[str, float]:
    """Return a split's recalls, also after re-ranking if that is asked for, and offer its rankings for saving."""
    text_NP, image_MP = vectors(runner)
    data = vectors.tasks["text"].data
    relevance = data.relevance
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


@dataclasses.dataclass
class _Rescoring:
    """A scorer of candidate pairs, which come in ascending order, that keeps their scores for the predictions."""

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
            lambda n: reordered(of_caption(n), depth, lambda image_D: self._stored_scores(n, image_D)),
            lambda m: reordered(of_image(m), depth, lambda caption_D: self._stored_scores(caption_D, m)),
        )

    def _stored_scores(self, caption: np.ndarray | int, image: np.ndarray | int) -> np.ndarray:
        """Return the pairs' scores, or NaN: the host may round otherwise, and pick a last candidate without one."""
        key_D = np.asarray(caption, np.int64) * len(self.image_MP) + image
        at_D = np.searchsorted(self._key_K, key_D).clip(max=len(self._key_K) - 1)
        return np.where(self._key_K[at_D] == key_D, self._score_K[at_D], np.nan)


def mine_negatives(
    text_NP: np.ndarray,
    image_MP: np.ndarray,
    caption_N: np.ndarray,
    relevance: Relevance,
    count: int,
    rng: np.random.Generator,
    mesh: Mesh | None = None,
) -> np.ndarray:
    """Draw `count` hard negatives of each kind for every pair, from among the best-scoring wrong candidates.

    The result is [captions, 2, count]: places in `caption_N` for each pair's image, and images for its caption.
    None is of the pair's own image. One with an equal text is left only where the search found too few wrong ones.
    """
    depth = min(max(2 * count + 10, 50), _DEEPEST)

    def mined(query_QP: np.ndarray, item_IP: np.ndarray, right: _Relation, paired: _Relation) -> np.ndarray:
        top_QD = top_items(query_QP, item_IP, depth, mesh)
        query_Q1 = np.arange(len(query_QP))[:, None]
        right_QD = right(query_Q1, top_QD)
        if relevance.repeats:  # A good model fills the first places with equal texts, so look behind them.
            short = np.flatnonzero((~right_QD).sum(1) < count)
            for start in range(0, len(short), _DEEP_QUERIES_AT_ONCE):
                query_S = short[start : start + _DEEP_QUERIES_AT_ONCE]
                deep_SE = top_items(query_QP[query_S], item_IP, _DEEPEST, mesh)
                wrong_first_SE = np.argsort(right(query_S[:, None], deep_SE), axis=1, kind="stable")
                top_QD[query_S] = np.take_along_axis(deep_SE, wrong_first_SE[:, :depth], 1)
                right_QD[query_S] = right(query_S[:, None], top_QD[query_S])

        order_QD = np.argsort(rng.random(top_QD.shape, np.float32) + 2 * right_QD, 1)
        drawn_QK = np.take_along_axis(top_QD, order_QD[:, np.arange(count) % top_QD.shape[1]], 1)
        while (paired_QK := paired(query_Q1, drawn_QK)).any():
            drawn_QK[paired_QK] = rng.integers(len(item_IP), size=paired_QK.sum())
        return drawn_QK

    image_of_N = relevance.image_of_N[caption_N]
    caption_MK = mined(
        image_MP, text_NP, lambda m, n: relevance.right(caption_N[n], m), lambda m, n: image_of_N[n] == m
    )
    image_NK = mined(text_NP, image_MP, lambda n, m: relevance.right(caption_N[n], m), lambda n, m: image_of_N[n] == m)
    return np.stack([caption_MK[image_of_N], image_NK], 1).astype(np.int32)
