"""Which pairs a retrieval evaluation scores."""

from pathlib import Path

import numpy as np

from vlp_jax.data.annotations.entries import id_key
from vlp_jax.data.oscar_files.lists import read_candidates, read_image_keys
from vlp_jax.errors import UserError, some
from vlp_jax.imagetext.scoring import PairScorer, places_in
from vlp_jax.imagetext.views import Selection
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
