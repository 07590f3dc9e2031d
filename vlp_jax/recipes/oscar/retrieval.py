"""Oscar's retrieval recipe, and the original's files that choose which images and captions it ranks."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.oscar_files.tables import read_candidates, read_image_keys
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError, some
from vlp_jax.metrics.retrieval import DEPTHS
from vlp_jax.metrics.tables import Scores, recall_table
from vlp_jax.recipes.oscar.model import ClassifierConfig, OscarConfig
from vlp_jax.recipes.oscar.objectives import match_objective, match_scores
from vlp_jax.recipes.oscar.recipe import OscarRecipe
from vlp_jax.recipes.oscar.settings import MatchSettings
from vlp_jax.recipes.oscar.tasks import MatchTask, MatchView, caption_numbers
from vlp_jax.regiontext.evaluation import (
    CANDIDATES,
    PAIRS_PER_PACK,
    PairScorer,
    Rankings,
    among_all,
    among_candidates,
    best_first,
    candidate_figures,
    places_in,
    warn_if_many,
)
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.ranking import FirstStage, list_objective
from vlp_jax.regiontext.recipe import EvaluateDataset
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.recipe import EvaluateSplit, Runner
from vlp_jax.weights.folder import ModelCard


class OscarRetrieval(OscarRecipe):
    """Retrieval with a classifier that says whether a caption and an image match."""

    settings_type = MatchSettings
    trains = "retrieval"
    shortcut_head = "match_head/output/"
    settings: MatchSettings

    @classmethod
    def with_head(cls, config: OscarConfig, settings: MatchSettings, same_task: OscarConfig | None) -> OscarConfig:
        classifier = same_task.classifier if same_task and same_task.classifier else ClassifierConfig()
        asked: dict[str, Any] = {"labels": settings.model.num_labels, "hidden_scale": settings.model.cls_hidden_scale}
        changes = {field: value for field, value in asked.items() if value is not None}
        shortcut = same_task.shortcut if same_task else None
        return dataclasses.replace(config, classifier=dataclasses.replace(classifier, **changes), shortcut=shortcut)

    def __init__(self, settings: MatchSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        self.objectives = {"match": match_objective(self.model)}
        if settings.mined_negatives:
            logits = functools.partial(match_scores, self.model)
            self.objectives = {"match": list_objective(logits, settings.mined_negatives, settings.teacher)}
        self._view = MatchView(lengths=self.model.config.lengths)
        self._first_stage = FirstStage(self.model, self.model.config.shortcut, settings, self.main.features)
        self.dual_teacher = self._first_stage.teacher
        narrowed = settings.eval_img_keys_file or settings.eval_caption_index_file or settings.num_captions_per_img_val
        self._by_shortlist = self._first_stage.shortlist > 0 and not narrowed
        self._candidates = 0 if self._by_shortlist else settings.eval_candidates
        self._prefix = CANDIDATES if self._candidates or settings.eval_caption_index_file else ""

    @functools.cached_property
    def score(self) -> str:
        return self._prefix + self.recall_metric()

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        if self.settings.mined_negatives:
            return self._first_stage.task(data, self._view)
        return MatchTask(data, self._view, self.settings.num_captions_per_img_train)

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        return self._first_stage.mine(source, runner, rng)

    def pair_scorer(self, data: Selection) -> PairScorer:
        """Return what scores any pairs of a split's captions and images with this model."""
        return PairScorer(functools.partial(match_scores, self.model), self._view, data, PAIRS_PER_PACK)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        rankers = {name: self._ranker(name, selection, selecting) for name, selection in data.items()}
        return lambda runner, name: rankers[name](runner)

    def _ranker(self, name: str, data: Selection, selecting: bool) -> EvaluateSplit:
        """Return the function that ranks one data set. The original's files apply to the main one's `eval_split`."""
        settings = self.settings
        scorer = self.pair_scorer(data)
        if self._by_shortlist:
            return self._first_stage.evaluator(scorer)
        files_apply = name == settings.data.name and data.split == settings.eval_split
        image_M = np.arange(len(data.pairs.region_counts))
        if files_apply and settings.eval_img_keys_file:
            image_M = listed_images(data, self.data_file(settings.eval_img_keys_file))
        if files_apply and settings.eval_caption_index_file:
            path = self.data_file(settings.eval_caption_index_file)
            caption_MK = listed_captions(data, path, image_M, settings.num_captions_per_img_val)
            return lambda runner: _among_listed(runner, scorer, image_M, caption_MK)
        caption_N = first_captions(data, image_M, settings.num_captions_per_img_val)
        if selecting and settings.eval_candidates:
            return lambda runner: among_candidates(runner, scorer, caption_N, image_M, settings.eval_candidates)
        if selecting:
            warn_if_many(len(caption_N) * len(image_M))
        return lambda runner: among_all(runner, scorer, caption_N, image_M)

    def reports(self, entries: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        sampled = self._candidates and not self.settings.eval_caption_index_file
        direction = "text_to_image" if sampled else "image_to_text"
        recalls = {f"R{k}": f"{self._prefix}{direction}_r{k}" for k in DEPTHS}
        return self.eval_logs(entries, recalls, best="R1", scale=0.01)

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    def advice(self, model: str, data: str) -> str:
        return f'Next, score sentences with it:\n  {self.predict_command(model, data)} --text "a dog" --text "a cat"'


def listed_images(data: Selection, path: Path) -> np.ndarray:
    """Return the numbers of the images whose keys a file lists."""
    numbers = {id_key(name): number for number, name in enumerate(data.pairs.image_names())}
    keys = read_image_keys(path)
    if unknown := [key for key in keys if key not in numbers]:
        raise UserError(f"{path} lists images that {data.split} lacks: {some(unknown)}. Check config.eval_split.")
    return np.array([numbers[key] for key in keys])


def first_captions(data: Selection, image_M: np.ndarray, most: int | None) -> np.ndarray:
    """Return the numbers of the first `most` captions of each image, in the order of `image_M`."""
    image_of = data.pairs.caption_images
    caption_N = np.flatnonzero(np.isin(image_of, image_M) & (caption_numbers(data.pairs) < (most or np.inf)))
    if not len(caption_N):
        raise UserError(f"The chosen images of {data.split} have no captions. Check config.eval_img_keys_file.")
    return caption_N[np.argsort(places_in(image_M, image_of[caption_N]), kind="stable")]


def listed_captions(data: Selection, path: Path, image_M: np.ndarray, most: int | None) -> np.ndarray:
    """Return the numbers of the first `most` captions that a file lists for each image, as [images, candidates]."""
    candidates = read_candidates(path)
    names = [id_key(name) for name in data.pairs.image_names()]
    # The file names a caption by its image, and its place among that image's captions.
    keys = zip((names[image] for image in data.pairs.caption_images), caption_numbers(data.pairs).tolist(), strict=True)
    numbers = {key: caption for caption, key in enumerate(keys)}
    if lacking := [names[image] for image in image_M if not candidates.get(names[image])]:
        raise UserError(f"{path} has no candidates for {some(lacking)} of {data.split}. Check config.eval_split.")
    rows = [candidates[names[image]][:most] for image in image_M]
    unknown = [f"caption {place} of {name}" for row in rows for name, place in row if (name, place) not in numbers]
    if unknown:
        raise UserError(f"{path} lists what {data.split} lacks: {some(unknown, 3)}. Check config.eval_split.")
    lengths = {len(row) for row in rows}
    if len(lengths) > 1:
        raise UserError(f"The lists of {path} differ in length. Set --config.num_captions_per_img_val={min(lengths)}.")
    return np.array([[numbers[key] for key in row] for row in rows])


def list_scores(runner: Runner, scorer: PairScorer, image_M: np.ndarray, caption_MK: np.ndarray) -> np.ndarray:
    """Return the score of each image with each of its candidate captions."""
    return scorer(runner, caption_MK.ravel(), image_M.repeat(caption_MK.shape[1])).reshape(caption_MK.shape)


def _among_listed(runner: Runner, scorer: PairScorer, image_M: np.ndarray, caption_MK: np.ndarray) -> dict[str, float]:
    scores_MK = list_scores(runner, scorer, image_M, caption_MK)
    Rankings.of(scorer.data).offer_for_images(runner, image_M, lambda m: best_first(caption_MK[m], scores_MK[m]))
    return candidate_figures("image_to_text", scores_MK, scorer.data, caption_MK, image_M[:, None])
