"""UNITER: BERT that also reads image regions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.bert.exemplars import Exemplars, WithAnswers
from vlp_jax.backbones.bert.model import Bert, BertConfig, TiedHead, Transform, head_dense
from vlp_jax.backbones.uniter.answer_heads import PAIRED_HEADS, AnswerHead, new_answer_head
from vlp_jax.nn.answering import AnswerConfig
from vlp_jax.nn.attention import same_segment
from vlp_jax.nn.layers import dense, layer_norm
from vlp_jax.nn.products import score_dense
from vlp_jax.nn.shortcut import Shortcut, ShortcutConfig, WithPairShortcut


@dataclasses.dataclass(frozen=True)
class UniterConfig:
    """The sizes of a UNITER, and which heads it has."""

    trunk: BertConfig
    feature_width: int
    classes: int
    ranks: bool = False  # It has a head that was fine-tuned for retrieval.
    nce: bool = False  # It has the head of mrm_nce.
    max_regions: int = 100  # The most regions of an image that it read in training.
    idle_heads: tuple[str, ...] = ()  # Its run did not train these, so they are random or suit an earlier trunk.
    shortcut: ShortcutConfig | None = None  # It adds to the logit of a match, and to a ranker's score.
    answering: AnswerConfig | None = None  # It picks answers, and has none of the other heads.
    answer_head: AnswerHead = "mlp"
    picture_types: bool = False  # A second picture's regions have a token type of their own. See `with_third_type`.

    def __post_init__(self) -> None:
        if self.picture_types and self.trunk.token_types < 3:
            raise ValueError("picture_types needs a trunk with three token types.")


class RegionEmbeddings(nn.Module):
    """The normalised sum of each region's projected features, projected box and type vector."""

    config: BertConfig
    feature_width: int
    dtype: DTypeLike

    def setup(self) -> None:
        config = self.config
        self.features = dense(config.width, config.init_std, self.dtype)
        self.geometry = dense(config.width, config.init_std, self.dtype)
        self.features_norm = layer_norm(config.norm_eps, self.dtype)
        self.geometry_norm = layer_norm(config.norm_eps, self.dtype)
        self.norm = layer_norm(config.norm_eps, self.dtype)
        # Only row 1 is read. Row 0 is kept so that checkpoints go back to PyTorch unchanged.
        self.mask = self.param("mask", nn.initializers.normal(config.init_std), (2, self.feature_width))

    def __call__(
        self, features_TF: jax.Array, geometry_T7: jax.Array, hidden_T: jax.Array | None, type_TD: jax.Array
    ) -> jax.Array:
        features_TF = features_TF.astype(self.dtype)
        if hidden_T is None:
            seen_TD = self.features(features_TF)
        else:  # Substituting after the projection spares the gradient of every feature.
            stand_in_1D = self.features(self.mask[1:])
            seen_TD = jnp.where(hidden_T[:, None], stand_in_1D, self.features(features_TF))
        return self.norm(self.features_norm(seen_TD) + self.geometry_norm(self.geometry(geometry_T7)) + type_TD)

    @property
    def projection_FD(self) -> jax.Array:
        return self.features.variables["params"]["kernel"]


class Uniter(Bert):
    """The trunk: a BERT whose slots hold words or regions."""

    feature_width: int = 2048
    picture_types: bool = False

    def setup(self) -> None:
        super().setup()
        self.regions = RegionEmbeddings(self.config, self.feature_width, self.dtype)

    def embed_regions(self, stream: Mapping[str, jax.Array]) -> jax.Array:
        """Embed a stream's regions.

        It has `features` and `geometry` for each slot. It may flag `hidden` regions, and those of a `second` picture.
        """
        type_TD = self.embeddings.types[1]
        if self.picture_types and "second" in stream:
            type_TD = jnp.where(stream["second"][:, None], self.embeddings.types[2], type_TD)
        return self.regions(stream["features"], stream["geometry"], stream.get("hidden"), type_TD)

    def encode(self, stream: Mapping[str, jax.Array], read_M: jax.Array | None = None) -> jax.Array:
        """Return the last states of a stream of words, regions or both: at the slots `read_M`, or else at all."""
        if "ids" not in stream:
            return self.encoder(self.embed_regions(stream), same_segment(stream["segments"]), read_M)
        x_TD = self.embeddings(stream["ids"], stream["positions"])
        if "features" in stream:
            x_TD = jnp.where(stream["is_region"][:, None], self.embed_regions(stream), x_TD)
        return self.encoder(x_TD, same_segment(stream["segments"]), read_M)

    def probe(self) -> jax.Array:
        stream = {"features": jnp.eye(2, self.feature_width), "geometry": jnp.eye(2, 7), "hidden": jnp.arange(2) == 0}
        x_TD = jnp.concatenate([self.embeddings(jnp.arange(2), jnp.arange(2)), self.embed_regions(stream)])
        return self.pool(self.encoder(x_TD, jnp.ones((1, 4, 4), bool)))


class RegionClassifier(nn.Module):
    """The head that predicts a masked region's object class."""

    config: BertConfig
    classes: int
    dtype: DTypeLike = jnp.float32
    torch_init: bool = False

    @nn.compact
    def __call__(self, x_MD: jax.Array) -> jax.Array:
        x_MD = Transform(self.config, self.dtype, torch_init=self.torch_init, name="transform")(x_MD)
        output = head_dense(self.config, max(1, self.classes), self.dtype, self.torch_init, "output")
        return output(x_MD).astype(jnp.float32)


class NceHead(nn.Module):
    """The head that picks a masked region's features from among others: it makes the queries and the keys."""

    config: BertConfig
    dtype: DTypeLike

    def setup(self) -> None:
        self.transform = Transform(self.config, self.dtype)
        self.key_norm = layer_norm(self.config.norm_eps, self.dtype)


class UniterWithHeads(WithPairShortcut, WithAnswers):
    """The cross-encoder. It reads the `joint` stream of a pack."""

    config: UniterConfig
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config, trunk = self.config, self.config.trunk
        self.trunk = Uniter(
            trunk, self.dropout, self.dtype, feature_width=config.feature_width, picture_types=config.picture_types
        )
        self.mlm_head = TiedHead(trunk, self.dtype, trunk.activation)
        self.mrfr_head = TiedHead(trunk, self.dtype)
        self.mrc_head = RegionClassifier(trunk, self.config.classes, self.dtype)
        self.nce_head = NceHead(trunk, self.dtype)
        self.itm_head = score_dense(2, trunk.init_std, self.dtype)
        self.rank_head = score_dense(1, trunk.init_std, self.dtype)
        if self.config.shortcut:
            self.shortcut = Shortcut(self.config.shortcut)
        if config.answering:
            answers = len(config.answering.answers)
            self.answer_head = new_answer_head(config.answer_head, trunk, answers, self.dropout, self.dtype)
            sequences = 2 if config.answer_head in PAIRED_HEADS else 1
            self.exemplars = Exemplars(config.answering, trunk, config.feature_width, self.dtype, sequences)

    def word_logits(self, pack: Mapping[str, Any]) -> jax.Array:
        return self.mlm_head(self._scored_states(pack), self.trunk.embeddings.words)

    def region_features(self, pack: Mapping[str, Any]) -> jax.Array:
        return self.mrfr_head(self._scored_states(pack), self.trunk.regions.projection_FD)

    def region_logits(self, pack: Mapping[str, Any]) -> jax.Array:
        return self.mrc_head(self._scored_states(pack))

    def nce_queries(self, pack: Mapping[str, Any]) -> jax.Array:
        return self.nce_head.transform(self._scored_states(pack))

    def nce_keys(self, features_KF: jax.Array) -> jax.Array:
        return self.nce_head.key_norm(self.trunk.regions.features(features_KF))

    def match_logits(self, first_ND: jax.Array) -> jax.Array:
        """Return two logits for each pair, from the state of its first token. Class 1 is a match."""
        return self.itm_head(self.trunk.pool(first_ND))

    def rank_scores(self, stream: Mapping[str, jax.Array]) -> jax.Array:
        """Return each pair's raw score. Before fine-tuning, that is the logit of a match."""
        pooled_ND = self.trunk.pool(self.trunk.encode(stream, stream["first"]))
        scores_N = self.rank_head(pooled_ND)[:, 0] if self.config.ranks else self.itm_head(pooled_ND)[:, 1]
        if self.config.shortcut:
            scores_N += self.shortcut_logits(stream)
        return scores_N

    def answer_logits(self, pack: Mapping[str, Any]) -> jax.Array:
        """Return each example's logit of each answer. For a paired head, an example's two sequences are adjacent."""
        stream = pack["joint"]
        if self.config.answer_head != "paired_attention":
            return self.answer_head(self.trunk.pool(self.trunk.encode(stream, stream["first"])))
        parts = [pack[name] for name in ("has_tokens", "has_regions") if name in pack]
        filled_N2L = jnp.concatenate(parts, 1).reshape(len(stream["first"]) // 2, 2, -1)
        place_L = jnp.arange(filled_N2L.shape[2])
        real_N2L = place_L < filled_N2L.sum(2, keepdims=True)  # In the stream, the regions follow the text at once.
        slot_N2L = jnp.where(real_N2L, stream["first"].reshape(-1, 2, 1) + place_L, 0)
        return self.answer_head(self.trunk.encode(stream)[slot_N2L], real_N2L)

    def probe(self) -> list[jax.Array]:
        x_TD = self.trunk.probe()
        if self.config.answering and self.config.answer_head == "paired_attention":
            return [self.answer_head(x_TD.reshape(1, 2, 2, -1), jnp.ones((1, 2, 2), bool)), *self.probe_exemplars()]
        if self.config.answering:
            return [self.answer_head(x_TD), *self.probe_exemplars()]
        outputs = [
            self.mlm_head(x_TD, self.trunk.embeddings.words),
            self.mrfr_head(x_TD, self.trunk.regions.projection_FD),
            self.mrc_head(x_TD),
            self.itm_head(x_TD),
        ]
        if self.config.ranks:
            outputs.append(self.rank_head(x_TD))
        if self.config.shortcut:
            outputs.append(self.shortcut.probe(self.config.trunk.width, self.config.feature_width))
        if self.config.nce:
            outputs += [self.nce_head.transform(x_TD), self.nce_head.key_norm(x_TD)]
        return outputs

    def _scored_states(self, pack: Mapping[str, Any]) -> jax.Array:
        return self.trunk.encode(pack["joint"], pack["joint"]["scored"])
