"""Retrieval with the pair classifier, as a recipe for the engine."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.oscar_files.tables import read_candidates, read_image_keys
from vlp_jax.errors import UserError, some
from vlp_jax.metrics.recall import DEPTHS, selecting_recall
from vlp_jax.metrics.tables import Scores, recall_table
from vlp_jax.recipes.oscar.objectives import match_objective, match_scores
from vlp_jax.recipes.oscar.recipe import OscarRecipe
from vlp_jax.recipes.oscar.settings import MatchSettings
from vlp_jax.recipes.oscar.tasks import MatchTask, caption_numbers
from vlp_jax.recipes.oscar.views import MatchView
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.rankings import Rankings, in_order
from vlp_jax.regiontext.scoring import (
    CANDIDATES,
    PAIRS_PER_PACK,
    PairScorer,
    among_all,
    among_candidates,
    candidate_figures,
    places_in,
    warn_if_many,
)
from vlp_jax.regiontext.tasks import PairTask, relevance_of
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.folder import ModelCard


class OscarRetrieval(OscarRecipe):
    settings_type = MatchSettings
    trains = "retrieval"
    settings: MatchSettings

    def __init__(self, settings: MatchSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        self.objectives = {"match": match_objective(self.model)}
        self._view = MatchView(lengths=self.model.config.lengths)
        self._prefix = CANDIDATES if settings.eval_candidates or settings.eval_caption_index_file else ""
        self.score = f"{self._prefix}mean_recall"

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        return MatchTask(data, self._view, self.settings.num_captions_per_img_train)

    def pair_scorer(self, data: Selection) -> PairScorer:
        return PairScorer(functools.partial(match_scores, self.model), self._view, data, PAIRS_PER_PACK)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        main = data[self.settings.data.name]
        if selecting or main.split == self.settings.eval_split:
            self.score = self._prefix + selecting_recall(relevance_of(main))
        scorers = {name: self._scorer(name, one, selecting) for name, one in data.items()}
        return lambda runner, name: scorers[name](runner)

    def _scorer(self, name: str, data: Selection, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        settings, scorer = self.settings, self.pair_scorer(data)
        listed = name == settings.data.name and data.split == settings.eval_split
        keys, lists = (
            self._file(one) if listed else None
            for one in (settings.eval_img_keys_file, settings.eval_caption_index_file)
        )
        image_M = listed_images(data, keys)
        if lists:
            caption_MK = listed_captions(data, lists, image_M, settings.num_captions_per_img_val)
            return lambda runner: _among_listed(runner, scorer, image_M, caption_MK)
        caption_N = own_captions(data, image_M, settings.num_captions_per_img_val)
        if selecting and settings.eval_candidates:
            return lambda runner: among_candidates(runner, scorer, caption_N, image_M, settings.eval_candidates)
        if selecting:
            warn_if_many(len(caption_N) * len(image_M))
        return lambda runner: among_all(runner, scorer, caption_N, image_M)

    def _file(self, name: str) -> Path | None:
        return self.data_file(name) if name else None

    def reports(self, entries: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        sampled = self.settings.eval_candidates and not self.settings.eval_caption_index_file
        way = "text_to_image" if sampled else "image_to_text"
        return self.eval_logs(entries, {f"R{k}": f"{self._prefix}{way}_r{k}" for k in DEPTHS}, "R1", 0.01)

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    def advice(self, model: str, data: str) -> str:
        return f'Next, score sentences with it:\n  {self.predict_command(model, data)} --text "a dog" --text "a cat"'


def _among_listed(runner: Runner, scorer: PairScorer, image_M: np.ndarray, caption_MK: np.ndarray) -> dict[str, float]:
    scores_MK = list_scores(runner, scorer, image_M, caption_MK)
    Rankings.of(scorer.data).offer_for_images(runner, image_M, lambda m: in_order(caption_MK[m], scores_MK[m]))
    return candidate_figures("image_to_text", scores_MK, scorer.data, caption_MK, image_M[:, None])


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
