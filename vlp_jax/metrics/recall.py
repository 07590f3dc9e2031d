"""Two-way retrieval recall over a whole split."""

from collections.abc import Callable

import numpy as np

DEPTHS = (1, 5, 10)
_SCORES_AT_ONCE = 1 << 24
_Scores = Callable[[np.ndarray], np.ndarray]  # of the given queries with every item


def retrieval_recall(text_ND: np.ndarray, image_MD: np.ndarray, image_of_N: np.ndarray) -> dict[str, float]:
    """Recall in percent by inner product. An image is found through any of its captions; ties go to the lower index."""
    ranks = _both_ways(lambda n: text_ND[n] @ image_MD.T, lambda m: image_MD[m] @ text_ND.T, image_of_N, len(image_MD))
    return recall_of_ranks(**ranks)


def matrix_recall(scores_NM: np.ndarray, image_of_N: np.ndarray) -> dict[str, float]:
    """Likewise, from the score of every caption with every image."""
    return recall_of_ranks(**matrix_ranks(scores_NM, image_of_N))


def matrix_ranks(scores_NM: np.ndarray, image_of_N: np.ndarray) -> dict[str, np.ndarray]:
    return _both_ways(lambda n: scores_NM[n], lambda m: scores_NM[:, m].T, image_of_N, scores_NM.shape[1])


def candidate_ranks(scores_QK: np.ndarray, right_QK: np.ndarray) -> np.ndarray:
    """How many candidates come before each query's first right one; infinite if there is none with a finite score."""
    own_QK = np.where(right_QK, scores_QK, -np.inf)
    best_Q1, first_Q1 = own_QK.max(1, keepdims=True), own_QK.argmax(1)[:, None]
    ahead_QK = (scores_QK > best_Q1) | ((scores_QK == best_Q1) & (np.arange(scores_QK.shape[1]) < first_Q1))
    return np.where(np.isfinite(best_Q1[:, 0]), ahead_QK.sum(1), np.inf)


def recall_of_ranks(**ranks: np.ndarray) -> dict[str, float]:
    """Each keyword names a direction."""
    recalls = {f"{way}_r{k}": 100 * float(np.mean(rank < k)) for way, rank in ranks.items() for k in DEPTHS}
    return recalls | {"mean_recall": float(np.mean(list(recalls.values())))}


def chance_mean_recall(image_of_N: np.ndarray, images: int) -> float:
    """The expected `mean_recall` of a random ranking."""
    own_M = np.unique(image_of_N, return_counts=True)[1]
    return 100 * float(np.mean([(min(1, k / images), chance_in_top(own_M, len(image_of_N), k).mean()) for k in DEPTHS]))


def chance_in_top(right_Q: np.ndarray, candidates: int, k: int) -> np.ndarray:
    """That a random order puts one of a query's `right_Q` right candidates among the first `k`."""
    return 1 - np.clip(1 - right_Q[:, None] / (candidates - np.arange(min(k, candidates))), 0, 1).prod(1)


def _both_ways(of_captions: _Scores, of_images: _Scores, image_of_N: np.ndarray, images: int) -> dict[str, np.ndarray]:
    captioned = np.unique(image_of_N)
    return {
        "text_to_image": _ranks(of_captions, np.arange(len(image_of_N)), image_of_N, np.arange(images)),
        "image_to_text": _ranks(of_images, captioned, captioned, image_of_N),
    }


def _ranks(scores: _Scores, query_Q: np.ndarray, wanted_Q: np.ndarray, owner_I: np.ndarray) -> np.ndarray:
    size = max(1, _SCORES_AT_ONCE // len(owner_I))
    chunks = (slice(start, start + size) for start in range(0, len(query_Q), size))
    return np.concatenate([candidate_ranks(scores(query_Q[at]), wanted_Q[at, None] == owner_I) for at in chunks])
