"""Two-way retrieval recall over a whole split."""

import numpy as np

DEPTHS = (1, 5, 10)
_SCORES_AT_ONCE = 1 << 24


def retrieval_recall(text_ND: np.ndarray, image_MD: np.ndarray, image_of_N: np.ndarray) -> dict[str, float]:
    """Recall in percent by inner product. An image is found through any of its captions; ties go to the lower index."""
    images_M = np.arange(len(image_MD))
    captioned = np.unique(image_of_N)
    ranks = {
        "text_to_image": _ranks(text_ND, image_of_N, image_MD, images_M),
        "image_to_text": _ranks(image_MD[captioned], captioned, text_ND, image_of_N),
    }
    recalls = {f"{way}_r{k}": 100 * float(np.mean(rank < k)) for way, rank in ranks.items() for k in DEPTHS}
    return recalls | {"mean_recall": float(np.mean(list(recalls.values())))}


def chance_mean_recall(image_of_N: np.ndarray, images: int) -> float:
    """The expected `mean_recall` of a random ranking."""
    own_M = np.unique(image_of_N, return_counts=True)[1]
    recalls = []
    for k in DEPTHS:
        left = len(image_of_N) - np.arange(min(k, len(image_of_N)))
        recalls += [min(1, k / images), 1 - np.clip(1 - own_M[:, None] / left, 0, 1).prod(1).mean()]
    return 100 * float(np.mean(recalls))


def _ranks(query_QD: np.ndarray, wanted_Q: np.ndarray, item_ID: np.ndarray, owner_I: np.ndarray) -> np.ndarray:
    """How many items come before each query's first right one; infinite if its score is not a finite number."""
    ranks = []
    chunk = max(1, _SCORES_AT_ONCE // len(item_ID))
    for start in range(0, len(query_QD), chunk):
        scores_QI = query_QD[start : start + chunk] @ item_ID.T
        right_QI = np.where(wanted_Q[start : start + chunk, None] == owner_I, scores_QI, -np.inf)
        best_Q1, first_Q1 = right_QI.max(1, keepdims=True), right_QI.argmax(1)[:, None]
        ahead_QI = (scores_QI > best_Q1) | ((scores_QI == best_Q1) & (np.arange(len(item_ID)) < first_Q1))
        ranks.append(np.where(np.isfinite(best_Q1[:, 0]), ahead_QI.sum(1), np.inf))
    return np.concatenate(ranks)
