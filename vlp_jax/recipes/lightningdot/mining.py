"""Hard negatives: for each pair, wrong images and captions that the model ranks highly."""

from collections.abc import Callable

import numpy as np
from jax.sharding import Mesh

from vlp_jax.metrics.ranking import top_items
from vlp_jax.metrics.relevance import Relevance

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
