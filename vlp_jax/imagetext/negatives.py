"""Random negatives. A caption is never a negative for an image that has it, or an equal one, among its captions.

Negatives are first drawn from all other images. Only those that turn out to be right are drawn again, directly from
the wrong ones, so a repeated text costs no loop, and data without one uses no further random numbers.
"""

from pathlib import Path

import numpy as np

from vlp_jax.errors import UserError
from vlp_jax.imagetext.tasks import PairTask


def why_no_negatives(task: PairTask) -> str | None:
    """Return the reason why the task's captions and images make no wrong pair, or None if they make one."""
    images = task.pairs.caption_images[task.items]
    if (images == images[0]).all():
        return "only one image has a caption"
    if (task.relevance.image_counts(task.items) == task.relevance.images).all():
        return "all images have the same captions, as the model reads them"
    return None


def has_negatives(task: PairTask) -> bool:
    return why_no_negatives(task) is None


def require_negatives(task: PairTask, root: Path | str) -> None:
    """Refuse a task that needs negatives, on data that has none."""
    if (task.recombines or task.contrasts) and (reason := why_no_negatives(task)):
        raise UserError(
            f"The split {task.data.split} of {root} has no negatives to learn from: {reason}. "
            "Add images with other captions."
        )


def other_images(task: PairTask, caption_N: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` wrong images for each caption. A caption that suits every image gets other images than its own."""
    images = len(task.pairs.region_counts)
    own_N1 = task.pairs.caption_images[caption_N][:, None]
    image_NK = (own_N1 + rng.integers(1, images, (len(caption_N), count))) % images
    return with_wrong_images(task, caption_N, image_NK, rng)


def other_captions(task: PairTask, image_N: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` wrong captions for each image. An image that every caption suits gets those of other images."""
    caption_NK = rng.choice(task.items, (len(image_N), count))
    while (own_NK := task.pairs.caption_images[caption_NK] == image_N[:, None]).any():  # ends if `has_negatives`
        caption_NK[own_NK] = rng.choice(task.items, own_NK.sum())
    return with_wrong_captions(task, image_N, caption_NK, rng)


def with_wrong_images(
    task: PairTask, caption_N: np.ndarray, image_NK: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace each image that has a caption equal to its row's by a wrong one, if there is any."""
    relevance = task.relevance
    wrong_N = relevance.images - relevance.image_counts(caption_N)
    row_X, column_X = np.nonzero(relevance.by_equal_text(caption_N[:, None], image_NK) & (wrong_N[:, None] > 0))
    if not len(row_X):
        return image_NK
    image_NK = image_NK.copy()
    image_NK[row_X, column_X] = relevance.nth_wrong_image(caption_N[row_X], rng.integers(wrong_N[row_X]))
    return image_NK


def with_wrong_captions(
    task: PairTask, image_N: np.ndarray, caption_NK: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace each caption that equals one of its row's image by a wrong one, if there is any."""
    relevance = task.relevance
    row_X, column_X = np.nonzero(relevance.by_equal_text(caption_NK, image_N[:, None]))
    if not len(row_X):
        return caption_NK

    # An image's right captions are a few runs of the grouped ones. Draw a place among the rest, and step over the runs.
    grouped, groups = task.grouped_items
    image_X = image_N[row_X]
    group_XG = np.column_stack([-1 - image_X, relevance.image_texts(image_X, relevance.most_texts)])
    group_XG = group_XG.astype(groups.dtype)  # or else each search would convert all of `groups`
    start_XG = np.searchsorted(groups, group_XG)
    size_XG = np.searchsorted(groups, group_XG, side="right") - start_XG
    wrong_X = len(grouped) - size_XG.sum(1)
    place_X = rng.integers(np.maximum(1, wrong_X))
    for start_X, size_X in zip(start_XG.T, size_XG.T, strict=True):
        place_X += np.where(place_X >= start_X, size_X, 0)

    caption_NK, possible_X = caption_NK.copy(), wrong_X > 0
    caption_NK[row_X[possible_X], column_X[possible_X]] = grouped[place_X[possible_X]]
    return caption_NK


def with_wrong_pairs(
    task: PairTask, caption: np.ndarray, image: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the negatives that are still right by any wrong pair of the split. True pairs stay.

    They are left where a caption suits every image, or an image every caption. The example must keep its shape.
    """
    relevance = task.relevance
    right = relevance.by_equal_text(caption, image)
    if not right.any():
        return caption, image
    caption, image = caption.copy(), image.copy()
    caption[right] = rng.choice(task.telling_items, right.sum())
    wrong_X = relevance.images - relevance.image_counts(caption[right])
    image[right] = relevance.nth_wrong_image(caption[right], rng.integers(wrong_X))
    return caption, image
