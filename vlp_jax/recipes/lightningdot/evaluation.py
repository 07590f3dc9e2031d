"""LightningDOT's evaluation: retrieval over a whole split, and re-ranking.

N counts captions, M images, and P is a vector's width.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.inference.regions import Reranker
from vlp_jax.metrics.reranking import UNFITTED_WEIGHT
from vlp_jax.metrics.retrieval import Figures, retrieval_recall
from vlp_jax.regiontext.evaluation import PairScorer, Rankings
from vlp_jax.regiontext.vectors import SplitVectors
from vlp_jax.train.recipe import Runner


@dataclasses.dataclass(frozen=True)
class Reranking:
    """A cross-encoder that helps to order each query's best candidates, to each of several depths.

    Its weight in the mix of the two scores is `weight`, or else is fitted on the split of `validation`.
    """

    model: Reranker
    depths: Sequence[int]
    temperature: float  # of the towers' scores
    weight: float | None
    validation: tuple[SplitVectors, PairScorer] | None

    def figures(self, runner: Runner, vectors: SplitVectors, scorer: PairScorer) -> Figures:
        """Return a split's recalls without and with re-ranking, and offer its rankings for saving."""
        text_NP, image_MP = vectors(runner)
        figures = _recalls(runner, vectors, text_NP, image_MP)
        chance = {name: value for name, value in figures.items() if name.endswith("chance_mean_recall")}
        text_NP = text_NP / self.temperature
        rescored = scorer.rescore(runner.using(self.model.model.weights), text_NP, image_MP, max(self.depths))
        for depth, weight in zip(self.depths, self._weights(runner), strict=True):
            rankings = Rankings.of(vectors.data, f"rerank{depth}_")
            rankings.offer_reranked(runner, text_NP, image_MP, rescored, depth, weight)
            reranked = rescored.recall(depth, weight) | chance | {"weight": weight}
            figures |= {f"rerank{depth}/{key}": value for key, value in reranked.items()}
        return figures

    def _weights(self, runner: Runner) -> list[float]:
        """Return the weight for each depth."""
        if self.weight is not None:
            return [self.weight for _ in self.depths]
        if self.validation is None:
            log.warning("There is no validation split to fit config.rerank.weight on, so both scores count alike.")
            return [UNFITTED_WEIGHT for _ in self.depths]
        vectors, scorer = self.validation
        text_NP, image_MP = vectors(runner)
        cross = runner.using(self.model.model.weights)
        rescored = scorer.rescore(cross, text_NP / self.temperature, image_MP, max(self.depths))
        return [rescored.fitted_weight(depth) for depth in self.depths]


def retrieval_figures(runner: Runner, vectors: SplitVectors) -> Figures:
    """Return a split's recalls, and offer its rankings for saving."""
    return _recalls(runner, vectors, *vectors(runner))


def _recalls(runner: Runner, vectors: SplitVectors, text_NP: np.ndarray, image_MP: np.ndarray) -> Figures:
    Rankings.of(vectors.data).offer_vectors(runner, text_NP, image_MP)
    return retrieval_recall(text_NP, image_MP, vectors.data.relevance)
