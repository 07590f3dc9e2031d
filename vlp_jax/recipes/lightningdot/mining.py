"""Hard negatives: for each pair, wrong images and captions that the model ranks highly."""

import numpy as np
from jax.sharding import Mesh

from vlp_jax.metrics.ranking import top_items


def mine_negatives(
    text_NP: np.ndarray,
    image_MP: np.ndarray,
    image_of_N: np.ndarray,
    count: int,
    rng: np.random.Generator,
    mesh: Mesh | None = None,
) -> np.ndarray:
    """[captions, 2, count]: captions for the pair's image, and images for its caption. None is of the pair's image."""
    depth, images_M = min(max(2 * count + 10, 50), 1000), np.arange(len(image_MP))
    caption_MK = _draw(top_items(image_MP, text_NP, depth, mesh), images_M, image_of_N, count, rng)
    image_NK = _draw(top_items(text_NP, image_MP, depth, mesh), image_of_N, images_M, count, rng)
    return np.stack([caption_MK[image_of_N], image_NK], 1).astype(np.int32)


def _draw(
    found_QD: np.ndarray, wanted_Q: np.ndarray, owner_I: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Uniformly, without replacement. A query that found too few wrong items takes random ones for the rest."""
    order_QD = np.argsort(rng.random(found_QD.shape, np.float32) + 2 * (owner_I[found_QD] == wanted_Q[:, None]), 1)
    drawn_QK = np.take_along_axis(found_QD, order_QD[:, np.arange(count) % found_QD.shape[1]], 1)
    while (right_QK := owner_I[drawn_QK] == wanted_Q[:, None]).any():
        drawn_QK[right_QK] = rng.integers(len(owner_I), size=right_QK.sum())
    return drawn_QK
