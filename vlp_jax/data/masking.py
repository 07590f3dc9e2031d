"""Masking of regions."""

import numpy as np

from vlp_jax.data.texts import *  # noqa: F403


def mask_regions(regions: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` random regions to hide and predict, and at least one."""
    return np.sort(rng.permutation(regions)[: max(1, count)])
