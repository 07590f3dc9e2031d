"""UNITER in use: it scores a text with an image, and so re-ranks the results of a search."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.inference.batching import InMemoryPairs
from vlp_jax.inference.regions import Picture, Reranker
from vlp_jax.regiontext.cross import CrossModel, pair_scores
from vlp_jax.regiontext.packs import BOTH, View
from vlp_jax.train.recipe import activation_dtype
from vlp_jax.weights.folder import Model


class CrossEncoder(Reranker):
    """A UNITER model. It has to run once for every pair."""

    families = (UNITER,)

    def __init__(self, name: str, model: Model, tokenizer: TextTokenizer | None = None) -> None:
        self._cross = CrossModel.of(name, model, activation_dtype("auto"))
        self._cross.require_heads([self._cross.score_head])
        if tokenizer:
            card = dataclasses.replace(model.card, tokenizer=self._cross.tokenizer_or(tokenizer))
            model = Model(card, model.weights)
        super().__init__(name, model)

    def check_features(self, features: FeatureInfo, data: object = "the data") -> None:
        self._cross.require_features(features, data)

    def score(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """Return the raw score of each text with the image at its place. A list of one goes with all of the other."""
        pairs = InMemoryPairs.broadcast(self._word_pieces(texts), self._fitted_regions(images))
        function = functools.partial(pair_scores, self._cross.module)
        return self._run("pair_scores", function, pairs, View(joint=BOTH), self.config.trunk.positions)
