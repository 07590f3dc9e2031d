"""A trained cross-encoder beside another model: as its teacher, or to score chosen pairs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from vlp_jax.data.corpus import Corpus
from vlp_jax.data.layout import Pack
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.errors import UserError
from vlp_jax.imagetext.scoring import PairScorer
from vlp_jax.imagetext.views import BOTH, Selection, View
from vlp_jax.models.parameters import Params, variables
from vlp_jax.models.uniter import UniterWithHeads
from vlp_jax.train.loading import load_model_of_kind
from vlp_jax.weights.convert import warn_of_assumed_heads
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.uniter import UNITER


@dataclasses.dataclass(frozen=True)
class CrossModel:
    name: str
    card: ModelCard
    module: UniterWithHeads
    weights: Weights

    @classmethod
    def of(cls, name: str, model: Model, dtype: Any) -> "CrossModel":
        return cls(name, model.card, UniterWithHeads(UNITER.config_of(model.card), dtype=dtype), model.weights)

    @classmethod
    def load(cls, name: str, dtype: Any) -> "CrossModel":
        model = load_model_of_kind(name, UNITER)
        warn_of_assumed_heads(name, model.card)
        return cls.of(name, model, dtype)

    @property
    def score_head(self) -> str:
        return "rank_head" if self.module.config.ranks else "itm_head"

    def require(self, heads: Sequence[str], features: FeatureInfo | None, data: object = "the data") -> None:
        """That these heads are trained, and that the model can read these features."""
        if lacking := [head for head in heads if not any(path.startswith(head) for path in self.weights)]:
            raise UserError(f"{self.name} has no {lacking[0]}, which is needed here. Use a UNITER model that has it.")
        if idle := [head for head in heads if head in self.module.config.idle_heads]:
            raise UserError(
                f"The run of {self.name} did not train its {idle[0]}, which is needed here. "
                "Use a UNITER model that was trained with that task."
            )
        if features and features.width != self.module.config.feature_width:
            raise UserError(
                f"{self.name} reads {self.module.config.feature_width}-wide features, but these are {features.width} "
                "wide. Use a UNITER model that was trained on this kind of data."
            )
        if features and self.card.features:
            self.card.features.require_like(features, self.name, data)

    def require_data(self, corpus: Corpus) -> None:
        """Refuse a data set whose features the model was not trained on."""
        self.require([], corpus.features, corpus.root)

    def tokenizer_or(self, other: WordPiece) -> WordPiece:
        """A bare PyTorch file has no tokeniser, and takes that of the model which it works with."""
        if self.card.tokenizer is None:
            self.require_vocabulary(other)
        return self.card.word_pieces or other

    def require_vocabulary(self, tokenizer: WordPiece) -> None:
        own = self.card.tokenizer
        if (own and own.vocab != tokenizer.vocab) or len(tokenizer) > self.module.config.trunk.vocab_size:
            raise UserError(f"{self.name} has another vocabulary than this model. Start both from the same BERT.")


def pair_scorer(module: UniterWithHeads, data: Selection, examples_per_pack: int) -> PairScorer:
    return PairScorer(functools.partial(pair_scores, module), View(joint=BOTH), data, examples_per_pack)


def pair_scores(module: UniterWithHeads, params: Params, pack: Pack) -> jax.Array:
    return module.bind(variables(params)).rank_scores(pack["joint"])
