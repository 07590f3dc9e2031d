"""Oscar's recipe for visual question answering: a classifier reads the question, the image's tags and its regions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from vlp_jax.data.corpus import Corpus
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.recipes.oscar.model import Oscar, OscarConfig
from vlp_jax.recipes.oscar.recipe import EVAL_LOGS, OscarRecipe
from vlp_jax.recipes.oscar.settings import OscarVqaSettings
from vlp_jax.recipes.oscar.tasks import QuestionView
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.regiontext.answering.exemplars import with_exemplars
from vlp_jax.regiontext.answering.recipe import AnswerRecipe
from vlp_jax.regiontext.answering.starting import with_earlier_answers, with_pooling_block
from vlp_jax.regiontext.answering.tasks import Reading
from vlp_jax.train.starting import Start
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights


class OscarVqa(OscarRecipe, AnswerRecipe):
    """Visual question answering, as a choice from a list of answers. It covers VQA and GQA."""

    settings_type = OscarVqaSettings
    trains = "vqa"
    settings: OscarVqaSettings

    @classmethod
    def with_head(cls, config: OscarConfig, settings: OscarVqaSettings, same_task: OscarConfig | None) -> OscarConfig:
        hidden_scale = settings.model.cls_hidden_scale
        if hidden_scale is None:
            hidden_scale = same_task.answer_hidden_scale if same_task else 0
        reads_tags = config.lengths.tags and settings.inputs != "text"  # Tags tell of the picture.
        lengths = dataclasses.replace(config.lengths, tags=reads_tags)
        return dataclasses.replace(config, answer_hidden_scale=hidden_scale, lengths=lengths)

    @classmethod
    def fit_head(
        cls,
        config: OscarConfig,
        start: Start,
        settings: OscarVqaSettings,
        corpora: Mapping[str, Corpus],
        tokenizer: TextTokenizer,
    ) -> tuple[OscarConfig, Start]:
        """Choose the answers. A starting head of the same shape keeps what it knows of them."""
        earlier = start.config_as(OSCAR)
        answering = cls.new_answering(settings, corpora, tokenizer, earlier)
        if earlier and earlier.answering and earlier.answer_hidden_scale == config.answer_hidden_scale:
            weights = with_earlier_answers(start.weights, earlier.answering.answers, answering.answers)
        else:
            weights = {path: weight for path, weight in start.weights.items() if not path.startswith("answer_head/")}
        return dataclasses.replace(config, answering=answering), dataclasses.replace(start, weights=weights)

    @classmethod
    def with_fitted_parts(
        cls,
        config: OscarConfig,
        weights: Weights,
        start: Start,
        settings: OscarVqaSettings,
        corpus: Corpus,
        tokenizer: TextTokenizer,
    ) -> tuple[OscarConfig, Weights]:
        model = Oscar(config)
        weights = with_pooling_block(model, weights, start, settings)
        return with_exemplars(model, weights, start, reading_of(config), settings, corpus, tokenizer)

    def __init__(self, settings: OscarVqaSettings, card: ModelCard) -> None:
        model = self.network(settings, card)
        AnswerRecipe.__init__(self, settings, card, model, reading_of(model.config))

    def reports(self, entries: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        logs = self.eval_logs(entries, {"score": "acc"}, best="score", scale=0.01)[EVAL_LOGS]
        for entry in logs:
            entry["eval_score"] = entry.pop("score")
        return {EVAL_LOGS: logs}


def reading_of(config: OscarConfig) -> Reading:
    """Return how an Oscar that picks answers reads a question."""
    assert config.answering
    view = QuestionView(lengths=config.lengths)
    if config.answering.inputs == "text":
        view = QuestionView(joint=("text",), lengths=dataclasses.replace(config.lengths, tags=False))
    return Reading(view, config.lengths.text)
