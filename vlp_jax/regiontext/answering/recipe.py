"""The base of the recipes that pick an answer or a class."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError, some
from vlp_jax.nn.answering import AnswerConfig
from vlp_jax.regiontext.answering.answers import (
    UNLISTED,
    SplitAnswers,
    choose_answers,
    is_numbered,
    require_labels,
)
from vlp_jax.regiontext.answering.evaluation import AnswerEvaluator
from vlp_jax.regiontext.answering.objectives import answer_objective
from vlp_jax.regiontext.answering.settings import AnswerSettings
from vlp_jax.regiontext.answering.tasks import AnswerTask, Reading, answer_task
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.recipe import EvaluateDataset, InputLimits, PairRecipe
from vlp_jax.regiontext.tasks import share_shape
from vlp_jax.train.recipe import ParameterRule, SplitFacts
from vlp_jax.weights.folder import ModelCard

_HEAD = "answer_head/"


class AnswerRecipe(PairRecipe):
    """A recipe that trains a network to pick an answer. A system's subclass says how its network is made and fed.

    The network is a `WithAnswers`, and its config has the fields `trunk`, `answering`, `feature_width` and
    `max_regions`.
    """

    answer_task: ClassVar[Literal["vqa", "classify"]] = "vqa"
    prepare_arguments = "questions.csv --images photos/"
    score = "acc"
    settings: AnswerSettings

    @classmethod
    def new_answering(
        cls, settings: AnswerSettings, corpora: Mapping[str, Corpus], tokenizer: TextTokenizer, earlier: Any
    ) -> AnswerConfig:
        """Return what a new model records of its answers. `earlier` is the starting model's config, or None."""
        for corpus in corpora.values():
            require_labels(corpus)
        training = [corpus.pairs("train", tokenizer, 1) for corpus in corpora.values() if "train" in corpus.splits]
        known = earlier.answering.answers if earlier and earlier.answering else ()
        main = corpora[settings.data.name]
        answers = choose_answers(settings.answers, main, map(SplitAnswers, training), known)

        inputs = settings.inputs
        if not any(pairs.caption_lengths.any() for pairs in training):
            if inputs == "text":
                raise UserError(f"config.inputs=text, but the examples of {main.root} have no text. Set it to both.")
            log.info("The examples have no text, so the model reads pictures alone.")
            inputs = "pictures"
        return AnswerConfig(answers, cls.answer_task, settings.loss, inputs)

    def __init__(self, settings: AnswerSettings, card: ModelCard, model: Any, reading: Reading) -> None:
        config = model.config
        super().__init__(settings, card, InputLimits(reading.positions, config.feature_width, 0, config.max_regions))
        for corpus in self.corpora.values():
            require_labels(corpus)
        self.model = model
        self.answering: AnswerConfig = config.answering
        self.reading = reading
        self.blocks = config.trunk.layers
        self.objectives = {settings.sole_objective: answer_objective(model, self.answering.loss)}
        if settings.inputs not in ("both", self.answering.inputs):
            log.warning(f"config.inputs is not used: the model reads {self.answering.inputs}, as it was trained to.")

    def task(self, objective: str, data: Selection, training: bool) -> AnswerTask:
        corpus = self.corpora[data.prefix.removesuffix(".") or self.settings.data.name]
        task = answer_task(corpus, data, self.answering, self.reading, training=training)
        place = f"The split {data.split} of {corpus.root}"
        if training and not task.answers.known.any():
            raise UserError(f"{place} has no answers to learn from. Add them.")
        if len(task.logits) and (task.logits == UNLISTED).all():
            self._report_no_common_answer(place, task)
        return task

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        tasks = {name: self.task("answer", selection, training=False) for name, selection in data.items()}
        main = tasks[self.settings.data.name]
        if selecting and not main.answers.known.any():
            raise UserError(
                f"The split {main.data.split} of {self.main.root} has no answers, so it cannot pick the best "
                "checkpoint. Name another in config.eval_split, and this one in config.final_splits."
            )
        share_shape(list(tasks.values()), [1] * len(tasks), self.settings.examples_per_pack)
        evaluators = {name: AnswerEvaluator(self.model, self.answering, task) for name, task in tasks.items()}
        return lambda runner, name: evaluators[name](runner)

    def describe(self, split: str) -> SplitFacts:
        splits = [data.pairs for data in self.evaluation_data(split).values()]
        noun = "questions" if self.answer_task == "vqa" else "texts"
        counts = {noun: len(splits[0].caption_images), "images": len(splits[0].region_counts)}
        return SplitFacts("-".join(pairs.labels_fingerprint for pairs in splits), counts)

    def parameter_rule(self, path: str) -> ParameterRule:
        rule = super().parameter_rule(path)
        if path.startswith(_HEAD):
            return dataclasses.replace(rule, rate_scale=self.settings.head_lr_scale)
        # The stored examples' vectors were made with this word table.
        is_fixed = path.startswith("exemplars/") or (self.answering.exemplars and path == "trunk/embeddings/words")
        return dataclasses.replace(rule, frozen=True) if is_fixed else rule

    def advice(self, model: str, data: str) -> str:
        pictures = "photo.jpg" if self.reading.pictures == "one" else "left.jpg right.jpg"
        text = '--text "what is this?"' if self.answer_task == "vqa" else '--text "your text"'
        arguments = {"both": f"{pictures} {text}", "text": text, "pictures": pictures}[self.answering.inputs]
        note = "Exemplars are fitted before step 0, so the starting model has learnt the data too.\n"
        return f"{note if self.answering.exemplars else ''}Next, try it:\n  vlp-jax predict {model} {arguments}"

    def _report_no_common_answer(self, place: str, task: AnswerTask) -> None:
        """Refuse a split that has none of the model's answers, unless that may be bad luck in a small one."""
        listed = self.answering.answers
        fault = f"{place} has the answers {some(task.answers.names, 3)}, and the model only {some(listed, 3)}."
        if is_numbered(listed):
            raise UserError(f"{fault} If those numbers stand for names, give them to `vlp-jax convert --answers`.")
        if task.training:
            raise UserError(f"{fault} Check config.answers.")
        log.warning(f"{fault} So it scores 0.")
