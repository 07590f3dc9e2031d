"""Random negatives. None ever shares the image of its positive."""

import numpy as np

from vlp_jax.imagetext.tasks import PairTask


def has_negatives(task: PairTask) -> bool:
    images = task.pairs.caption_images[task.items]
    return bool((images != images[0]).any())


def other_images(task: PairTask, image_N: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    images = len(task.pairs.region_counts)
    return (image_N[:, None] + rng.integers(1, images, (len(image_N), count))) % images


def other_captions(task: PairTask, image_N: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """From the captions that the task uses, of which `has_negatives` must hold."""
    caption_NK = rng.choice(task.items, (len(image_N), count))
    while (clash_NK := task.pairs.caption_images[caption_NK] == image_N[:, None]).any():
        caption_NK[clash_NK] = rng.choice(task.items, clash_NK.sum())
    return caption_NK
