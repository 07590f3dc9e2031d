"""Oscar's captioning recipes: by cross-entropy, and then self-critically.

Training masks round(`mask_prob` * the caption's slots) tokens, from 1 to `max_masked_tokens`. A few characters that the
vocabulary lacks, such as the curly apostrophe, replace BERT's unused pieces. A trimmed vocabulary spells other words
from ASCII and the data's characters.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.metrics.captions import METRICS, Frequencies
from vlp_jax.recipes.oscar.generation import CaptionGenerator, captions_by_image, references_of, score_captions
from vlp_jax.recipes.oscar.inputs import for_writing, with_length, with_spelling
from vlp_jax.recipes.oscar.model import OscarConfig
from vlp_jax.recipes.oscar.objectives import SelfCritical, caption_objective
from vlp_jax.recipes.oscar.recipe import WORDS, OscarRecipe
from vlp_jax.recipes.oscar.rewards import cider_rewards, frequencies_of, read_frequencies
from vlp_jax.recipes.oscar.settings import CaptioningSettings, CaptionSettings, OscarSettings, ScstSettings
from vlp_jax.recipes.oscar.tasks import (
    CaptionTask,
    CaptionView,
    ContextView,
    ImageTask,
    Lengths,
    QueriedView,
    RewardedTask,
)
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.recipe import EvaluateDataset, training_command
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.train.recipe import ParameterRule, Runner
from vlp_jax.train.starting import Start
from vlp_jax.weights.folder import ModelCard


class _Captioning(OscarRecipe):
    """What both recipes share: a head for words, and evaluation by decoding captions."""

    trains = "captioning"
    unused = (*OscarRecipe.unused, "trunk/pooler/")
    writes_text = True
    score = "CIDEr"
    perfect_score = 10
    settings: CaptioningSettings

    @classmethod
    def with_head(cls, config: OscarConfig, settings: CaptioningSettings, same_task: OscarConfig | None) -> OscarConfig:
        tied = settings.model.tie_weights
        if tied is None:
            tied = same_task is not None and same_task.head == "tied"
        return dataclasses.replace(config, head="tied" if tied else "untied")

    @classmethod
    def fit_lengths(cls, config: OscarConfig, settings: CaptioningSettings, training: Pairs) -> OscarConfig:
        """Make room to generate every caption if a quarter exceed the usual length, which suits English sentences."""
        slots_N = _caption_slots(training, config.lengths)
        if settings.max_gen_length or 4 * (slots_N > config.lengths.generated).sum() <= len(slots_N):
            return config
        log.info(f"The captions are long, so the model writes up to {slots_N.max() - 2} word pieces (max_gen_length).")
        return with_length(config, int(slots_N.max()))

    def __init__(self, settings: CaptioningSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        self.lengths = self.model.config.lengths
        self.generator = CaptionGenerator(self.model, self.tokenizer, self.lengths.generated)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        tasks = {name: ImageTask(selection, ContextView(lengths=self.lengths)) for name, selection in data.items()}
        share_shape(list(tasks.values()), [1] * len(tasks), self.settings.decoding.images_per_pack)
        search = functools.partial(self.generator.search, self.settings.decoding)
        for name, selection in data.items():
            if not selection.pairs.caption_lengths.any():
                raise UserError(
                    f"The captions of {selection.split} in {self.corpora[name].root} are all empty. "
                    "Evaluate another split."
                )

        def score(runner: Runner, name: str) -> dict[str, float]:
            captions = dict(captions_by_image(runner, "captions", search, tasks[name], self.generator))
            return score_captions(runner, data[name], [captions[image] for image in range(len(captions))])

        return score

    def parameter_rule(self, path: str) -> ParameterRule:
        frozen = self.settings.freeze_embedding and path == WORDS
        return dataclasses.replace(super().parameter_rule(path), frozen=frozen)

    def reports(self, entries: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        return self.eval_logs(entries, {name: name for name in METRICS}, best="CIDEr", scale=1)

    def advice(self, model: str, data: str) -> str:
        return f"Next, caption with it:\n  {self.predict_command(model, data)}"


class OscarCaption(_Captioning):
    """Captioning by cross-entropy, on a caption's masked tokens or on all of them."""

    settings_type = CaptionSettings
    settings: CaptionSettings

    @classmethod
    def adapt_tokenizer(
        cls, tokenizer: TextTokenizer, settings: CaptionSettings, corpora: Sequence[Corpus]
    ) -> TextTokenizer:
        return for_writing(tokenizer, corpora, learnt_spacing=settings.spacing == "learnt")

    def __init__(self, settings: CaptionSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        options = (settings.label_smoothing, settings.drop_worst_ratio, settings.drop_worst_after)
        self.objectives = {"caption": caption_objective(self.model, *options)}

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        view_type = QueriedView if self.settings.score_every_token else CaptionView
        view = view_type(lengths=self.lengths)
        return CaptionTask(data, view, self.settings.mask_prob, self.settings.max_masked_tokens)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        score = super().scorer(data, selecting)
        validate = self.validator(data, without_predictions=self.objectives)
        return lambda runner, name: score(runner, name) | validate(runner, name)

    def advice(self, model: str, data: str) -> str:
        command = training_command("oscar_scst", self.blocks, model, data)
        return f"{super().advice(model, data)}\nOr raise its CIDEr further:\n  {command}"


class OscarScst(_Captioning):
    """Self-critical sequence training: a captioner learns from the CIDEr of the captions that it samples."""

    settings_type = ScstSettings
    settings: ScstSettings

    @classmethod
    def check_start(cls, start: Start) -> None:
        earlier = start.config_as(OSCAR)
        if start.card and not (earlier and earlier.task == "captioning"):
            raise UserError(f"{start.name} is not a caption model. Train oscar_caption, and give that as config.init.")

    @classmethod
    def keeps_rescorer(cls, settings: OscarSettings) -> bool:
        """Keep it, so that step 0 is the starting model, unless its word pieces or its features are no longer these."""
        return not settings.model.trim_vocabulary and "feature_projection" not in settings.model.reinit

    @classmethod
    def adapt_tokenizer(
        cls, tokenizer: TextTokenizer, settings: ScstSettings, corpora: Sequence[Corpus]
    ) -> TextTokenizer:
        if not settings.init:
            return for_writing(tokenizer, corpora, learnt_spacing=True)
        if tokenizer.spacing is not None and tokenizer.spelling is None:
            return with_spelling(tokenizer, corpora)
        return tokenizer  # A trained captioner's is adapted already.

    def __init__(self, settings: ScstSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        greedy = settings.sc_baseline_type == "greedy"
        summed = settings.reward == "2020"
        shaping = settings.sampling.shaping
        self.critic = SelfCritical(self.generator, self._reward, shaping, settings.sc_train_sample_n, greedy, summed)
        self.objectives = {"scst": self.critic.objective}
        # `sources` sets these two, since only training needs them.
        self._references: list[list[list[str]]] = []  # by data set and image
        self._frequencies: Frequencies | None = None

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        super().check_inputs(splits, training=training)
        if not (training and self.settings.init and "train" in self.main.splits):
            return  # Only a trained captioner has whole captions to unlearn.
        slots_N = _caption_slots(self.main.pairs("train", self.tokenizer, 1), self.lengths)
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
        """Return CIDEr's frequencies: from the named file, or the original's beside the data, or counted here."""
        named = self.settings.cider_cached_tokens
        default = self.data_folder / "coco-train-words.p"
        if named.lower() == "none" or not (named or default.is_file()):
            log.info("Reward: counting the n-grams of the training captions.")
            return frequencies_of([texts for dataset in self._references for texts in dataset])
        path = self.data_file(named) if named else default
        log.info(f"Reward: document frequencies from {path}.")
        return read_frequencies(path)

    def _reward(self, dataset: int, image_N: np.ndarray, captions: Sequence[Sequence[str]]) -> np.ndarray:
        references = [self._references[dataset][image] for image in image_N]
        return cider_rewards(captions, references, self.settings.reward, self._frequencies)


def _caption_slots(pairs: Pairs, lengths: Lengths) -> np.ndarray:
    """Return the slots that each caption takes, with its [CLS] and [SEP], once it is cut to fit."""
    return np.minimum(pairs.caption_lengths + 2, lengths.caption)
