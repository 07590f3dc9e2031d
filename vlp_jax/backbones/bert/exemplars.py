"""Exemplars: training examples that a model stores, and that vote for answers beside its network.

A few thousand examples teach a cross-encoder little about a new kind of picture. A kernel regression on frozen vectors
gets more from them. Its kernel is the product of two likenesses, so an exemplar counts most where both the text and
the picture are like its own. `regiontext/answering/exemplars.py` fits it.

A stream has T slots. N counts examples, K exemplars, A answers and W word pieces.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from vlp_jax.backbones.bert.model import BertConfig, Encoder
from vlp_jax.nn.answer_forms import AnswerForms
from vlp_jax.nn.answering import AnswerConfig
from vlp_jax.nn.attention import same_segment
from vlp_jax.nn.layers import layer_norm, unit_length
from vlp_jax.nn.shortcut import Stream, caption_slots, example_sums
from vlp_jax.weights.family import UnfitError

# A narrow peak on the likeness of pictures makes the very same picture stand out from similar ones.
_PEAK_HEIGHT = 0.3
_PEAK_SHARPNESS = 10.0
_ROUNDING = 0.02


class Votes(NamedTuple):
    """What a model makes of each example's answers."""

    probabilities_NA: jax.Array  # of the whole model
    logits_NA: jax.Array  # of its network alone
    exemplars_NA: jax.Array | None  # The probabilities of its exemplars alone, if it has any.


class SentenceEncoder(nn.Module):
    """A copy of the starting BERT that is never trained. It shares the trunk's word table, which is frozen too."""

    config: BertConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, stream: Stream, words_VD: jax.Array) -> jax.Array:
        """Return the sum of the states of each sequence's text, which sees neither tags nor regions."""
        config = self.config
        positions_LD = self.param(
            "positions", nn.initializers.normal(config.init_std), (config.positions, config.width)
        )
        x_TD = layer_norm(config.norm_eps, self.dtype, "norm")(
            words_VD[stream["ids"]] + positions_LD[stream["positions"]]
        )
        is_text_T = caption_slots(stream)
        visible_BLL = same_segment(stream["segments"] * is_text_T.reshape(stream["segments"].shape))
        states_TD = Encoder(config, 0.0, self.dtype, name="encoder")(x_TD, visible_BLL)
        return example_sums(states_TD, is_text_T, stream["first"])


class Exemplars(nn.Module):
    """The regression from an example's text and pictures to its answers' scores."""

    answering: AnswerConfig
    trunk: BertConfig
    feature_width: int
    dtype: DTypeLike
    sequences: int = 1  # of each example

    def setup(self) -> None:
        config, answers = self.answering.exemplars, len(self.answering.answers)
        assert config
        widths = {"text": self.trunk.width, "pictures": config.pictures * self.feature_width}
        read = [side for side in widths if self.answering.inputs in (side, "both")]
        zeros = nn.initializers.zeros
        self.sentences = SentenceEncoder(dataclasses.replace(self.trunk, layers=config.layers), self.dtype)
        self.centres = {side: self.param(f"{side}_centre", zeros, (widths[side],)) for side in read}
        self.vectors = {side: self.param(f"{side}_vectors", zeros, (config.count, widths[side])) for side in read}
        self.coefficients_KA = self.param("coefficients", zeros, (config.count, answers))
        self.prior_A = self.param("prior", zeros, (answers,))
        self.pieces = config.pieces
        if self.pieces:
            self.offsets_WD = self.param("offsets", zeros, (len(self.pieces), self.trunk.width))
            self.forms = AnswerForms()

    def summaries(self, stream: Stream, words_VD: jax.Array) -> dict[str, jax.Array]:
        """Return a unit vector for the "text" and one for the "pictures" of each example, as far as they are read."""
        summaries = {}
        if "text" in self.centres:
            summaries["text"] = unit_length(self.sentences(stream, words_VD)[:: self.sequences])
        if "pictures" in self.centres:
            summaries["pictures"] = unit_length(jnp.concatenate(self._picture_vectors(stream), axis=1))
        return summaries

    def __call__(self, stream: Stream, words_VD: jax.Array) -> jax.Array:
        """Return the probability of each answer."""
        summaries = self.summaries(stream, words_VD)
        vectors = {side: direction(summary_ND - self.centres[side]) for side, summary_ND in summaries.items()}
        if self.pieces:
            is_piece_TW = stream["ids"][:, None] == jnp.array(self.pieces)
            has_piece_NW = example_sums(is_piece_TW, caption_slots(stream), stream["first"]).clip(max=1)
            vectors["text"] = with_offsets(vectors["text"], has_piece_NW, self.offsets_WD)
        scores_NA = self.prior_A + jnp.matmul(
            likeness(vectors, self.vectors), self.coefficients_KA, precision="highest"
        )
        if self.pieces:
            scores_NA = self.forms(scores_NA, has_piece_NW, self.prior_A)
        if self.answering.loss == "bce":
            return scores_NA.clip(0, 1)
        return jax.vmap(optax.projections.projection_simplex)(scores_NA)

    def probe(self, words_VD: jax.Array) -> jax.Array:
        slot_T = jnp.arange(4 * self.sequences)
        stream = {"ids": slot_T % 4, "positions": slot_T % 4, "segments": 1 + slot_T[None] // 4, "first": slot_T[::4]}
        stream |= {"is_region": slot_T % 4 > 1, "second": slot_T == slot_T[-1]}
        return self(stream | {"features": jnp.ones((len(slot_T), self.feature_width))}, words_VD)

    def _picture_vectors(self, stream: Stream) -> list[jax.Array]:
        """Return a unit vector for each example's first picture, and one for any second."""
        config = self.answering.exemplars
        assert config
        pictures = [stream["is_region"]]
        if config.pictures == 2:
            pictures = [stream["is_region"] & ~stream["second"], stream["second"]]
        vectors = []
        for counted_T in pictures:
            if not config.pools_regions:
                counted_T = counted_T & ~jnp.roll(counted_T, 1)
            sums_SF = example_sums(stream["features"], counted_T, stream["first"])
            vectors.append(unit_length(sums_SF.reshape(-1, self.sequences, self.feature_width).sum(1)))
        return vectors


def direction(x_ND: jax.Array, shortest: float = _ROUNDING) -> jax.Array:
    """Return each row at length 1, unless it is so short that its direction is only that of rounding errors.

    That is what is left of a text after centring, if all examples have the same one.
    """
    return x_ND * jax.lax.rsqrt(jnp.maximum(jnp.sum(x_ND**2, axis=1, keepdims=True), shortest**2))


def with_offsets(text_ND: jax.Array, has_piece_NW: jax.Array, offsets_WD: jax.Array) -> jax.Array:
    """Move questions' vectors by what has been learnt of their words, such as that "abnormal" is far from "normal"."""
    return direction(text_ND + unit_length(has_piece_NW) @ offsets_WD, shortest=0.5)


def likeness(vectors: Mapping[str, jax.Array], stored: Mapping[str, jax.Array]) -> jax.Array:
    """Return the kernel of N examples with K exemplars, from the unit vectors of their "text" and "pictures"."""
    likeness_NK = jnp.ones(())
    for side, vector_ND in vectors.items():
        distance_NK = 1 - jnp.matmul(vector_ND, stored[side].T, precision="highest")
        peak_NK = _PEAK_HEIGHT * jnp.exp(-_PEAK_SHARPNESS * distance_NK) if side == "pictures" else 0
        likeness_NK *= jnp.exp(-distance_NK) + peak_NK
    return likeness_NK


class WithAnswers(nn.Module):
    """The base of a network with a `trunk` and `answer_logits`. Its `exemplars` run if `config.answering` has any."""

    def votes(self, pack: Mapping[str, Any]) -> Votes:
        """Return the probability of each answer. Training reads `answer_logits` alone."""
        answering = self.config.answering
        logits_NA = self.answer_logits(pack)
        network_NA = jax.nn.sigmoid(logits_NA) if answering.loss == "bce" else jax.nn.softmax(logits_NA)
        if not answering.exemplars:
            return Votes(network_NA, logits_NA, None)
        exemplars_NA = self.exemplars(pack["joint"], self.trunk.embeddings.words)
        share = answering.exemplars.share
        return Votes(share * exemplars_NA + (1 - share) * network_NA, logits_NA, exemplars_NA)

    def exemplar_summaries(self, pack: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Return what the exemplars read of each example."""
        return self.exemplars.summaries(pack["joint"], self.trunk.embeddings.words)

    def probe_exemplars(self) -> list[jax.Array]:
        """Run the exemplars on a made-up input, if there are any."""
        return [self.exemplars.probe(self.trunk.embeddings.words)] if self.config.answering.exemplars else []


def require_no_exemplars(answering: AnswerConfig | None) -> None:
    """Refuse to export a model whose answers come partly from exemplars. Its network alone may be far worse."""
    if answering and answering.exemplars:
        raise UnfitError("this model has exemplars (config.exemplars.share)")
