"""Captioning, as recipes for the engine: by cross-entropy, and then self-critically."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.metrics.captions import METRICS, Frequencies
from vlp_jax.metrics.tables import Scores, figure_table
from vlp_jax.recipes.oscar.critic import Critic
from vlp_jax.recipes.oscar.evaluation import captions_by_image, references_of, scored
from vlp_jax.recipes.oscar.generation import Generator
from vlp_jax.recipes.oscar.objectives import caption_objective
from vlp_jax.recipes.oscar.recipe import OscarRecipe
from vlp_jax.recipes.oscar.rewards import frequencies_of, read_frequencies, rewards
from vlp_jax.recipes.oscar.settings import CaptioningSettings, CaptionSettings, ScstSettings
from vlp_jax.recipes.oscar.tasks import CaptionTask, ImageTask, RewardedTask
from vlp_jax.recipes.oscar.views import CaptionView, ContextView, QueriedView
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.recipe import preset_for
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.train.recipe import ParameterRule, Runner
from vlp_jax.weights.folder import ModelCard


class _Captioning(OscarRecipe):
    trains, score, unused = "captioning", "CIDEr", ("trunk/pooler/",)
    perfect_score, writes_text = 10, True
    settings: CaptioningSettings

    def __init__(self, settings: CaptioningSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        self.lengths = self.model.config.lengths
        self.generator = Generator(self.model, self.tokenizer, self.lengths.generated)

    def parameter_rule(self, path: str) -> ParameterRule:
        frozen = self.settings.freeze_embedding and path == "trunk/embeddings/words"
        return dataclasses.replace(super().parameter_rule(path), frozen=frozen)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        tasks = {name: ImageTask(one, ContextView(lengths=self.lengths)) for name, one in data.items()}
        share_shape(list(tasks.values()), [1] * len(tasks), self.settings.decoding.images_per_pack)
        search = functools.partial(self.generator.search, self.settings.decoding)
        for name, one in data.items():
            if not one.pairs.caption_lengths.any():
                raise UserError(
                    f"The captions of {one.split} in {self.corpora[name].root} are all empty. Evaluate another split."
                )

        def score(runner: Runner, name: str) -> dict[str, float]:
            found = dict(captions_by_image(runner, "captions", search, tasks[name], self.generator))
            return scored(runner, data[name], [found[image] for image in range(len(found))])

        return score

    def reports(self, entries: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        return self.eval_logs(entries, {name: name for name in METRICS}, "CIDEr", 1)

    def table(self, scores: Scores) -> str:
        return figure_table(scores)

    def advice(self, model: str, data: str) -> str:
        return f"Next, caption with it:\n  {self.predict_command(model, data)}"


class OscarCaption(_Captioning):
    settings_type = CaptionSettings
    settings: CaptionSettings

    def __init__(self, settings: CaptionSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        options = (settings.label_smoothing, settings.drop_worst_ratio, settings.drop_worst_after)
        self.objectives = {"caption": caption_objective(self.model, *options)}

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        view = (QueriedView if self.settings.score_every_token else CaptionView)(lengths=self.lengths)
        return CaptionTask(data, view, self.settings.mask_prob, self.settings.max_masked_tokens)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        score, validate = super().scorer(data, selecting), self.validator(data, unlisted=self.objectives)
        return lambda runner, name: score(runner, name) | validate(runner, name)

    def advice(self, model: str, data: str) -> str:
        return (
            f"{super().advice(model, data)}\nOr raise its CIDEr further:\n  python -m vlp_jax.main "
            f"--config=oscar_scst:{preset_for(self.model.config.trunk.layers)} --config.init={model} "
            f"--config.data.path={data}"
        )


class OscarScst(_Captioning):
    settings_type = ScstSettings
    settings: ScstSettings

    def __init__(self, settings: ScstSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        shaping, greedy = settings.sampling.shaping, settings.sc_baseline_type == "greedy"
        self.critic = Critic(
            self.generator, self._reward, shaping, settings.sc_train_sample_n, greedy, settings.reward == "2020"
        )
        self.objectives = {"scst": self.critic.objective}
        self._references: list[list[list[str]]] = []  # by data set and image
        self._frequencies: Frequencies | None = None

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        super().check_inputs(splits, training=training)
        if not (training and self.settings.init and "train" in self.main.splits):
            return  # Only a trained captioner has whole captions to unlearn.
        slots_N = np.minimum(self.main.pairs("train", self.tokenizer, 1).caption_lengths + 2, self.lengths.caption)
        if self.settings.max_gen_length and 2 * (slots_N > self.lengths.generated).sum() > len(slots_N):
            raise UserError(
                f"Most captions of {self.main.root} do not fit in config.max_gen_length={self.lengths.generated}, so "
                "the model would learn to stop short. Set --config.max_gen_length=None."
            )

    def vocabulary_remedy(self, encoder: str) -> str:
        return f"Train oscar_caption with {self.settings.encoder_flags(encoder)} first, and start from that."

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        return RewardedTask(data, ContextView(lengths=self.lengths))

    def sources(self) -> Sequence[Source]:
        sources = super().sources()
        tasks = [cast(RewardedTask, source.task) for source in sources]
        self._references = [references_of(task.pairs) for task in tasks]
        for number, task in enumerate(tasks):
            task.dataset = number
        if self.settings.reward != "2020":
            self._frequencies = self._document_frequencies()
        return sources

    def _document_frequencies(self) -> Frequencies:
        named, usual = self.settings.cider_cached_tokens, self.data_folder / "coco-train-words.p"
        if named.lower() == "none" or not (named or usual.is_file()):
            log.info("Reward: counting the n-grams of the training captions.")
            return frequencies_of([texts for of_set in self._references for texts in of_set])
        path = self.data_file(named) if named else usual
        log.info(f"Reward: document frequencies from {path}.")
        return read_frequencies(path)

    def _reward(self, dataset: int, image_N: np.ndarray, captions: Sequence[Sequence[str]]) -> np.ndarray:
        references = [self._references[dataset][image] for image in image_N]
        return rewards(captions, references, self.settings.reward, self._frequencies)
