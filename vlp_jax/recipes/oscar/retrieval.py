"""Retrieval with the pair classifier, as a recipe for the engine."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.imagetext.rankings import Rankings, in_order
from vlp_jax.imagetext.scoring import (
    CANDIDATES,
    PAIRS_PER_PACK,
    PairScorer,
    among_all,
    among_candidates,
    candidate_figures,
    warn_if_many,
)
from vlp_jax.imagetext.tables import Scores, recall_table
from vlp_jax.imagetext.tasks import PairTask, relevance_of
from vlp_jax.imagetext.views import Selection
from vlp_jax.metrics.recall import DEPTHS, selecting_recall
from vlp_jax.recipes.oscar import ranking
from vlp_jax.recipes.oscar.objectives import match_objective, match_scores
from vlp_jax.recipes.oscar.recipe import OscarRecipe
from vlp_jax.recipes.oscar.settings import MatchSettings
from vlp_jax.recipes.oscar.tasks import MatchTask
from vlp_jax.recipes.oscar.views import MatchView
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
        image_M = ranking.listed_images(data, keys)
        if lists:
            caption_MK = ranking.listed_captions(data, lists, image_M, settings.num_captions_per_img_val)
            return lambda runner: _among_listed(runner, scorer, image_M, caption_MK)
        caption_N = ranking.own_captions(data, image_M, settings.num_captions_per_img_val)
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
    scores_MK = ranking.list_scores(runner, scorer, image_M, caption_MK)
    Rankings.of(scorer.data).offer_for_images(runner, image_M, lambda m: in_order(caption_MK[m], scores_MK[m]))
    return candidate_figures("image_to_text", scores_MK, scorer.data, caption_MK, image_M[:, None])
