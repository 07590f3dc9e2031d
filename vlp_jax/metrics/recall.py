"""Two-way retrieval recall over a whole split.

Candidates with equal scores count as if they were in random order, and a query gets its expected credit. So the order
of the data does not matter, and a model that scores everything alike is exactly at chance.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from vlp_jax.metrics.relevance import Relevance

DEPTHS = (1, 5, 10)
EQUAL_TEXT = "equal_text/"  # stands before the figures that accept an equal caption
_SCORES_AT_ONCE = 1 << 24

Figures = dict[str, float]
Scores = Callable[[np.ndarray], np.ndarray]  # of the queries at the given places, with every candidate


class Standing(NamedTuple):
    """Where each query's best right candidate stands. Every field has an entry for each query."""

    ahead: np.ndarray  # candidates with a higher score; infinite if no right one has a finite score
    tied: np.ndarray  # candidates with that very score, itself included
    tied_right: np.ndarray  # the right ones among those
    candidates: np.ndarray
    right: np.ndarray  # the right ones among all candidates

    @classmethod
    def of(cls, scores_QK: np.ndarray, right_QK: np.ndarray) -> "Standing":
        best_Q1 = np.fmax.reduce(scores_QK, axis=1, where=right_QK, initial=-np.inf, keepdims=True)
        ahead_Q = np.where(np.isfinite(best_Q1[:, 0]), np.count_nonzero(scores_QK > best_Q1, axis=1), np.inf)
        tied_QK = scores_QK == best_Q1
        tied_Q, tied_right_Q, right_Q = (np.count_nonzero(x, axis=1) for x in (tied_QK, tied_QK & right_QK, right_QK))
        return cls(ahead_Q, tied_Q, tied_right_Q, np.full(len(right_QK), right_QK.shape[1]), right_Q)

    @classmethod
    def joined(cls, parts: Iterable["Standing"]) -> "Standing":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def at_chance(self) -> "Standing":
        """The standing under a model that gives all candidates one score."""
        return Standing(np.zeros(len(self.ahead)), self.candidates, self.right, self.candidates, self.right)

    def found(self, k: int) -> np.ndarray:
        """Return each query's chance of having a right candidate among its first `k`."""
        missed_Q = np.ones(len(self.ahead))
        for place in range(k):
            right_here_Q = np.minimum(1, self.tied_right / np.maximum(1, self.tied - place))
            missed_Q *= np.where(self.ahead + place < k, 1 - right_here_Q, 1)
        return 1 - missed_Q

    def expected_ranks(self) -> np.ndarray:
        """Return the mean rank, from 0, of each query's first right candidate. Without a score it comes last."""
        among_tied_Q = (self.tied - self.tied_right) / (self.tied_right + 1)
        return np.minimum(self.ahead + among_tied_Q, self.candidates - self.right)


def recall_figures(ways: Mapping[str, Standing]) -> Figures:
    """Return each direction's recalls in percent, their mean, and that mean for a random ranking."""
    recalls = {f"{way}_r{k}": 100 * float(one.found(k).mean()) for way, one in ways.items() for k in DEPTHS}
    chances = [100 * one.at_chance.found(k).mean() for one in ways.values() for k in DEPTHS]
    means = {"mean_recall": float(np.mean(list(recalls.values()))), "chance_mean_recall": float(np.mean(chances))}
    return recalls | means


def with_equal_text(figures_of: Callable[[Relevance], Figures], relevance: Relevance) -> Figures:
    """Return the papers' figures and, if texts repeat, the same figures with an equal caption accepted."""
    figures = figures_of(relevance.own)
    if relevance.repeats:
        figures |= {EQUAL_TEXT + name: value for name, value in figures_of(relevance).items()}
    return figures


def selecting_recall(relevance: Relevance) -> str:
    """Return the name of the figure that picks the best checkpoint on a split."""
    return f"{EQUAL_TEXT}mean_recall" if relevance.repeats else "mean_recall"


def retrieval_recall(text_ND: np.ndarray, image_MD: np.ndarray, relevance: Relevance) -> Figures:
    """Return the recalls of a split by inner product. An image is found through any caption that is right for it."""
    return with_equal_text(lambda one: recall_figures(vector_standings(text_ND, image_MD, one)), relevance)


def matrix_recall(scores_NM: np.ndarray, relevance: Relevance, caption_N: np.ndarray, image_M: np.ndarray) -> Figures:
    """Return the recalls of some captions and images of a split, from the score of every pair of them."""
    return with_equal_text(lambda one: recall_figures(matrix_standings(scores_NM, one, caption_N, image_M)), relevance)


def vector_standings(text_ND: np.ndarray, image_MD: np.ndarray, relevance: Relevance) -> dict[str, Standing]:
    caption_N, image_M = np.arange(len(text_ND)), np.arange(len(image_MD))
    return _both_ways(
        lambda n: text_ND[n] @ image_MD.T, lambda m: image_MD[m] @ text_ND.T, relevance, caption_N, image_M
    )


def matrix_standings(
    scores_NM: np.ndarray, relevance: Relevance, caption_N: np.ndarray, image_M: np.ndarray
) -> dict[str, Standing]:
    return _both_ways(lambda n: scores_NM[n], lambda m: scores_NM[:, m].T, relevance, caption_N, image_M)


def _both_ways(
    of_captions: Scores, of_images: Scores, relevance: Relevance, caption_N: np.ndarray, image_M: np.ndarray
) -> dict[str, Standing]:
    """An image without a caption among `caption_N` is a candidate, but no query."""
    captioned = np.flatnonzero(np.isin(image_M, relevance.image_of_N[caption_N]))
    text_to_image = Standing.joined(
        Standing.of(of_captions(n), relevance.grid(caption_N[n], image_M))
        for n in _chunks(np.arange(len(caption_N)), len(image_M))
    )
    image_to_text = Standing.joined(
        Standing.of(of_images(m), relevance.grid(caption_N, image_M[m]).T) for m in _chunks(captioned, len(caption_N))
    )
    return {"text_to_image": text_to_image, "image_to_text": image_to_text}


def _chunks(query_Q: np.ndarray, candidates: int) -> list[np.ndarray]:
    size = max(1, _SCORES_AT_ONCE // candidates)
    return [query_Q[start : start + size] for start in range(0, len(query_Q), size)]
