"""Training on the captions of a data set, each labelled with the first colour that it names."""

import functools

import numpy as np

from tests.toy_system.model import FirstColour, FirstColourConfig
from tests.toy_system.objectives import colour_loss
from tests.toy_system.settings import FirstColourSettings
from tests.toy_system.tasks import CaptionTask
from tests.toy_system.weights import FIRST_COLOUR
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.demo import COLOURS
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.train.recipe import EvaluateSplit, Objective, Recipe, SplitFacts, require_split
from vlp_jax.train.starting import choose_word_pieces, matching_weights, new_model, open_start
from vlp_jax.weights.folder import Model, ModelCard


class FirstColourRecipe(Recipe):
    """Classifies captions. It reads no images, and leaves out the captions that name no colour."""

    settings_type = FirstColourSettings
    families = (FIRST_COLOUR,)
    score = "acc"
    perfect_score = 1  # The accuracy is a share, and not a percentage.

    @classmethod
    def starting_model(cls, settings: FirstColourSettings) -> Model:
        start = open_start(settings.init, cls.families)
        tokenizer = choose_word_pieces(start, settings.tokenizer, open_corpus(settings.data.path))
        config = start.config_as(FIRST_COLOUR) or FirstColourConfig(len(tokenizer), settings.width, tuple(COLOURS))
        return new_model(FIRST_COLOUR, config, matching_weights(start, FirstColour(config)), tokenizer)

    def __init__(self, settings: FirstColourSettings, card: ModelCard) -> None:
        self.model = FirstColour(FIRST_COLOUR.config_of(card))
        self.objectives = {"colour": Objective(functools.partial(colour_loss, self.model))}
        self._corpus = open_corpus(settings.data.path, settings.data.held_out)
        self._tokenizer = card.word_pieces
        self._examples_per_pack = settings.examples_per_pack
        self._task = functools.cache(self._read_task)

    def splits(self) -> list[str]:
        return self._corpus.splits

    def sources(self) -> list[Source]:
        return [Source("colour", "main", self._task("train"), weight=1)]

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        """Score the accuracy, beside that of always naming the split's commonest colour."""
        task = self._task(split)
        chance = {"chance_acc": float(np.bincount(task.labels).max() / len(task))}
        return lambda runner: runner.outcome("colour", self.objectives["colour"].loss, task) | chance

    def describe(self, split: str) -> SplitFacts:
        return SplitFacts(self._task(split).fingerprint, {"captions": len(self._task(split))})

    def _read_task(self, split: str) -> CaptionTask:
        """Label and tokenise a split's captions."""
        require_split(self._corpus.root, split, self.splits())
        colours = self.model.config.colours
        texts, labels = [], []
        # `Corpus.texts` will not do: for a split that is held out of train, it gives all of train.
        for _, text in self._corpus.pairs(split, self._tokenizer, max_regions=1).captions():
            if named := [word for word in self._tokenizer.words(text) if word in colours]:
                texts.append(text)
                labels.append(colours.index(named[0]))
        if not texts:
            raise UserError(f"No {split} caption of {self._corpus.root} names a colour. Use demo:shapes.")
        return CaptionTask(self._tokenizer.encoder()(texts), labels, self._examples_per_pack)
