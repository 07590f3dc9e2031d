"""UNITER as a part of something else, such as a teacher or a re-ranker, and the pairing of examples on the device."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.uniter.model import UniterWithHeads
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.packing import Pack
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import Params
from vlp_jax.regiontext.evaluation import PairScorer
from vlp_jax.regiontext.packs import BOTH, Selection, View
from vlp_jax.train.checkpoint.loading import load_model, split_checkpoint
from vlp_jax.train.recipe import Training, bound
from vlp_jax.weights.folder import Model, ModelCard, has_card, read_card
from vlp_jax.weights.sizes import warn_of_assumed_heads
from vlp_jax.weights.sources import open_checkpoint
from vlp_jax.weights.tables import Weights


@dataclasses.dataclass(frozen=True)
class CrossModel:
    """A trained UNITER with its weights, and the checks that it suits the work that it is given."""

    name: str
    card: ModelCard
    module: UniterWithHeads
    weights: Weights

    @classmethod
    def of(cls, name: str, model: Model, dtype: DTypeLike) -> "CrossModel":
        return cls(name, model.card, UniterWithHeads(UNITER.config_of(model.card), dtype=dtype), model.weights)

    @classmethod
    def load(cls, name: str, dtype: DTypeLike) -> "CrossModel":
        model = load_model(name, [UNITER])
        warn_of_assumed_heads(name, model.card)
        return cls.of(name, model, dtype)

    @property
    def score_head(self) -> str:
        return "rank_head" if self.module.config.ranks else "itm_head"

    def require_heads(self, heads: Sequence[str]) -> None:
        """Refuse a model that lacks one of these heads, or did not train it."""
        for head in heads:
            if not any(path.startswith(head) for path in self.weights):
                raise UserError(f"{self.name} has no {head}, which is needed here. Use a UNITER model that has it.")
        if idle := [head for head in heads if head in self.module.config.idle_heads]:
            raise UserError(
                f"The run of {self.name} did not train its {idle[0]}, which is needed here. "
                "Use a UNITER model that was trained with that task."
            )

    def require_features(self, features: FeatureInfo | None, data: object) -> None:
        """Refuse features that the model was not trained on. `data` says whose they are."""
        if features and features.width != self.module.config.feature_width:
            raise UserError(
                f"{self.name} reads {self.module.config.feature_width}-wide features, but these are {features.width} "
                "wide. Use a UNITER model that was trained on this kind of data."
            )
        if features and self.card.features:
            self.card.features.require_like(features, self.name, data)

    def require_data(self, corpus: Corpus) -> None:
        """Refuse a data set whose features the model was not trained on."""
        self.require_features(corpus.features, corpus.root)

    def require_vocabulary(self, tokenizer: TextTokenizer) -> None:
        differs = self.card.word_pieces and self.card.word_pieces.vocab != tokenizer.vocab
        if differs or len(tokenizer) > self.module.config.trunk.vocab_size:
            raise UserError(f"{self.name} has another vocabulary than this model. Start both from the same BERT.")


def is_uniter(name: str) -> bool:
    """Return whether a name that `config.init` would take stands for a UNITER."""
    path, checkpoint = split_checkpoint(name)
    if has_card(path):
        return read_card(path).kind == UNITER.name
    return not checkpoint and UNITER.recognises(open_checkpoint(name))


def pair_scorer(module: UniterWithHeads, data: Selection, examples_per_pack: int) -> PairScorer:
    """Return what scores any pairs of a split with a UNITER."""
    return PairScorer(functools.partial(pair_scores, module), View(joint=BOTH), data, examples_per_pack)


def pair_scores(module: UniterWithHeads, params: Params, pack: Pack, training: Training | None = None) -> jax.Array:
    return bound(module, params, training).rank_scores(pack["joint"])


def token_slots(pack: Pack) -> jax.Array:
    """Return the slots of each example's tokens as a padded row, which is real where `pack["has_tokens"]` is."""
    first_N = pack["text" if "text" in pack else "joint"]["first"]
    return jnp.where(pack["has_tokens"], first_N[:, None] + jnp.arange(pack["has_tokens"].shape[1]), 0)


def region_slots(pack: Pack) -> jax.Array:
    """Return the slots of each example's regions as a padded row, which is real where `pack["has_regions"]` is."""
    first_N = pack["regions"]["first"] + 1 if "regions" in pack else pack["joint"]["first"] + pack["has_tokens"].sum(1)
    real_NR = pack["has_regions"]
    return jnp.where(real_NR, first_N[:, None] + jnp.arange(real_NR.shape[1]), 0)


def paired_rows(pack: Pack, caption_B: jax.Array, image_B: jax.Array) -> Pack:
    """Return a `joint` stream whose row b has the caption of example `caption_B[b]` and the image of `image_B[b]`."""
    text, regions = (pack.get(name) or pack["joint"] for name in ("text", "regions"))
    has_token_BT, has_region_BR = pack["has_tokens"][caption_B], pack["has_regions"][image_B]
    real_BL = jnp.concatenate([has_token_BT, has_region_BR], 1)
    slot_S = jnp.concatenate([token_slots(pack)[caption_B], region_slots(pack)[image_B]], 1).ravel()
    is_region_S = jnp.concatenate([jnp.zeros_like(has_token_BT), has_region_BR], 1).ravel()
    token_S, region_S = jnp.where(is_region_S, 0, slot_S), jnp.where(is_region_S, slot_S, 0)
    return {
        **{name: text[name][token_S] for name in ("ids", "positions")},
        **{name: regions[name][region_S] for name in ("features", "geometry")},
        "is_region": is_region_S,
        "segments": real_BL.astype(jnp.int32),
        "first": jnp.arange(len(real_BL)) * real_BL.shape[1],
    }
