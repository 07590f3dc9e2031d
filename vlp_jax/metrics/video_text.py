"""Two-way retrieval between clips and captions: the recalls, and the median and mean ranks."""

from typing import Literal

import numpy as np

from vlp_jax.metrics.recall import DEPTHS, Figures, Standing, recall_figures, vector_standings, with_equal_text
from vlp_jax.metrics.relevance import Relevance

Ties = Literal["shared", "repeated"]


def video_text_figures(
    text_ND: np.ndarray, video_MD: np.ndarray, relevance: Relevance, ties: Ties = "shared"
) -> Figures:
    """Return the figures of every pair, by inner product. A clip is found through the best of its captions.

    CLIP4MC's rule for ties, "repeated", never applies to the figures that accept an equal caption.
    """

    def figures_of(one: Relevance) -> Figures:
        standings = vector_standings(text_ND, video_MD, one)
        ways = {way.replace("image", "video"): standing for way, standing in standings.items()}
        figures = recall_figures(ways)
        for way, standing in ways.items():
            own = _with_repeated_ties(standing) if ties == "repeated" and not one.repeats else _ranks(standing)
            figures |= {f"{way}_{name}": value for name, value in own.items()}
        return figures | {"mean_recall": float(np.mean([figures[f"{way}_r{k}"] for way in ways for k in DEPTHS]))}

    return with_equal_text(figures_of, relevance)


def _ranks(standing: Standing) -> Figures:
    rank_Q = 1 + standing.expected_ranks()
    return {"median_rank": float(np.median(rank_Q)), "mean_rank": float(rank_Q.mean())}


def _with_repeated_ties(standing: Standing) -> Figures:
    """Count a query once at every rank that its right candidate shares, so that queries with ties weigh more."""
    scored_Q, wrong_Q = np.isfinite(standing.ahead), standing.candidates - standing.right
    first_Q = np.where(scored_Q, standing.ahead, wrong_Q).astype(int)
    last_Q = first_Q + np.where(scored_Q, standing.tied - standing.tied_right, 0)
    size = last_Q.max() + 2
    counts = np.cumsum(np.bincount(first_Q, minlength=size) - np.bincount(last_Q + 1, minlength=size))
    total = counts.sum()
    middle = counts.cumsum().searchsorted([(total - 1) // 2, total // 2], side="right")
    ranks = {"median_rank": float(middle.mean() + 1), "mean_rank": float(counts @ np.arange(size) / total + 1)}
    return {f"r{k}": float(100 * counts[:k].sum() / total) for k in DEPTHS} | ranks
