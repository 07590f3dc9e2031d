"""UNITER in use: it scores a text with an image, and so re-ranks a search; or it picks an answer."""

import functools

from vlp_jax.backbones.uniter.model import UniterWithHeads
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.inference.answering import Answerer
from vlp_jax.inference.regions import Reranker
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.uniter.answering import reading_of
from vlp_jax.regiontext.cross import CrossModel, pair_scores
from vlp_jax.regiontext.packs import BOTH, View
from vlp_jax.weights.folder import Model, ModelCard


class CrossEncoder(Reranker):
    """A UNITER model. It has to run once for every pair."""

    families = (UNITER,)

    def __init__(self, name: str, model: Model, tokenizer: TextTokenizer | None = None) -> None:
        self._cross = CrossModel.of(name, model, activation_dtype("auto"))
        self._cross.require_heads([self._cross.score_head])
        super().__init__(name, model, tokenizer)
        self._pair_logits = functools.partial(pair_scores, self._cross.module)
        self._view = View(joint=BOTH)
        self._positions = self.config.trunk.positions

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return super().suits(card) and not UNITER.config_of(card).answering

    def check_features(self, features: FeatureInfo, data: object = "the data") -> None:
        self._cross.require_features(features, data)


class UniterAnswerer(Answerer):
    """A UNITER that was fine-tuned to answer questions, or to classify."""

    families = (UNITER,)

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._module = UniterWithHeads(self.config, dtype=activation_dtype("auto"))
        self._reading = reading_of(self.config)
