"""Which pairs a retrieval evaluation scores, and their ranks. As in the original, a tie goes to the higher index."""

from pathlib import Path

import numpy as np

from vlp_jax.data.annotations.entries import id_key
from vlp_jax.data.oscar_files.lists import read_candidates, read_image_keys
from vlp_jax.errors import UserError, some
from vlp_jax.imagetext.scoring import PairScorer, places_in
from vlp_jax.imagetext.views import Selection
from vlp_jax.metrics.recall import (
    DEPTHS,
    candidate_ranks,
    chance_in_top,
    chance_mean_recall,
    matrix_ranks,
    recall_of_ranks,
)
from vlp_jax.recipes.oscar.tasks import caption_numbers
from vlp_jax.train.recipe import Runner


def listed_images(data: Selection, path: Path | None) -> np.ndarray:
    if path is None:
        return np.arange(len(data.pairs.region_counts))
    numbers = {id_key(name): number for number, name in enumerate(data.pairs.image_names())}
    keys = read_image_keys(path)
    if unknown := [key for key in keys if key not in numbers]:
        raise UserError(f"{path} lists images that {data.split} lacks: {some(unknown)}. Check config.eval_split.")
    return np.array([numbers[key] for key in keys])


def own_captions(data: Selection, image_M: np.ndarray, most: int | None) -> np.ndarray:
    """The first `most` of each image, in the order of `image_M`."""
    image_of = data.pairs.caption_images
    caption_N = np.flatnonzero(np.isin(image_of, image_M) & (caption_numbers(data.pairs) < (most or np.inf)))
    if not len(caption_N):
        raise UserError(f"The chosen images of {data.split} have no captions. Check config.eval_img_keys_file.")
    return caption_N[np.argsort(places_in(image_M, image_of[caption_N]), kind="stable")]


def listed_captions(data: Selection, path: Path, image_M: np.ndarray, most: int | None) -> np.ndarray:
    """[images, candidates]"""
    lists, names = read_candidates(path), [id_key(name) for name in data.pairs.image_names()]
    keys = zip((names[image] for image in data.pairs.caption_images), caption_numbers(data.pairs).tolist(), strict=True)
    numbers = {key: caption for caption, key in enumerate(keys)}
    if lacking := [names[image] for image in image_M if not lists.get(names[image])]:
        raise UserError(f"{path} has no candidates for {some(lacking)} of {data.split}. Check config.eval_split.")
    rows = [lists[names[image]][:most] for image in image_M]
    if unknown := [
        f"caption {number} of {name}" for row in rows for name, number in row if (name, number) not in numbers
    ]:
        raise UserError(f"{path} lists what {data.split} lacks: {some(unknown, 3)}. Check config.eval_split.")
    if (shortest := min(map(len, rows))) < max(map(len, rows)):
        raise UserError(f"The lists of {path} differ in length. Set --config.num_captions_per_img_val={shortest}.")
    return np.array([[numbers[key] for key in row] for row in rows])


def list_scores(runner: Runner, scorer: PairScorer, image_M: np.ndarray, caption_MK: np.ndarray) -> np.ndarray:
    return scorer(runner, caption_MK.ravel(), image_M.repeat(caption_MK.shape[1])).reshape(caption_MK.shape)


def list_ranks(scores_MK: np.ndarray, own_MK: np.ndarray) -> np.ndarray:
    """An image whose list has none of its own captions ranks after the last, even if that is within the top 10."""
    ranks_M = candidate_ranks(scores_MK[:, ::-1], own_MK[:, ::-1])
    return np.where(own_MK.any(1), ranks_M, own_MK.shape[1])


def cross_ranks(scores_NM: np.ndarray, place_N: np.ndarray) -> dict[str, np.ndarray]:
    """`place_N` is the column of each caption's image."""
    backwards = matrix_ranks(scores_NM[::-1, ::-1], scores_NM.shape[1] - 1 - place_N[::-1])
    return {way: ranks[::-1] for way, ranks in backwards.items()}


def cross_figures(
    scores_NM: np.ndarray, data: Selection, caption_N: np.ndarray, image_M: np.ndarray
) -> dict[str, float]:
    place_N = places_in(image_M, data.pairs.caption_images[caption_N])
    chance = chance_mean_recall(place_N, len(image_M))
    return recall_of_ranks(**cross_ranks(scores_NM, place_N)) | {"chance_mean_recall": chance}


def list_figures(
    scores_MK: np.ndarray, data: Selection, image_M: np.ndarray, caption_MK: np.ndarray
) -> dict[str, float]:
    own_MK, size = data.pairs.caption_images[caption_MK] == image_M[:, None], caption_MK.shape[1]
    figures = recall_of_ranks(image_to_text=list_ranks(scores_MK, own_MK))
    chances = [1 if k > size else chance_in_top(own_MK.sum(1), size, k).mean() for k in DEPTHS]
    figures["chance_mean_recall"] = 100 * float(np.mean(chances))
    return {f"candidates/{key}": value for key, value in figures.items()}
