"""Two-way retrieval between clips and captions, with CLIP4MC's rule for ties."""

import numpy as np

from vlp_jax.metrics.recall import DEPTHS, chance_mean_recall

_SCORES_AT_ONCE = 1 << 24


def video_text_figures(text_ND: np.ndarray, video_MD: np.ndarray, clip_of_N: np.ndarray) -> dict[str, float]:
    """Of every pair, by inner product. A clip is found through the best of its captions."""
    clips = np.arange(len(video_MD))
    ways = {
        "text_to_video": _figures(_rank_counts(text_ND, clip_of_N, video_MD, clips)),
        "video_to_text": _figures(_rank_counts(video_MD, clips, text_ND, clip_of_N)),
    }
    figures = {f"{way}_{name}": value for way, own in ways.items() for name, value in own.items()}
    mean = float(np.mean([own[f"r{k}"] for own in ways.values() for k in DEPTHS]))
    return figures | {"mean_recall": mean, "chance_mean_recall": chance_mean_recall(clip_of_N, len(video_MD))}


def _rank_counts(query_QD: np.ndarray, wanted_Q: np.ndarray, item_ID: np.ndarray, owner_I: np.ndarray) -> np.ndarray:
    """How often each rank from 0 occurs. A query whose right item ties with others has all of their ranks."""
    changes, size = np.zeros(len(item_ID) + 1, np.int64), max(1, _SCORES_AT_ONCE // len(item_ID))
    for start in range(0, len(query_QD), size):
        scores_QI = np.nan_to_num(query_QD[start : start + size] @ item_ID.T, nan=-np.inf, neginf=-np.inf)
        right_QI = wanted_Q[start : start + size, None] == owner_I
        best_Q1 = scores_QI.max(1, where=right_QI, initial=-np.inf, keepdims=True)
        np.add.at(changes, (scores_QI > best_Q1).sum(1), 1)
        np.add.at(changes, ((scores_QI >= best_Q1) & ~right_QI).sum(1) + 1, -1)
    return changes.cumsum()[:-1]


def _figures(counts: np.ndarray) -> dict[str, float]:
    total = counts.sum()
    middle = counts.cumsum().searchsorted([(total - 1) // 2, total // 2], side="right")
    ranks = {"median_rank": float(middle.mean() + 1), "mean_rank": float(counts @ np.arange(len(counts)) / total + 1)}
    return {f"r{k}": float(100 * counts[:k].sum() / total) for k in DEPTHS} | ranks
