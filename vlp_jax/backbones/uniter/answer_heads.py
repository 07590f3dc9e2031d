"""The heads with which UNITER picks an answer: one for VQA and SNLI-VE, and three for NLVR2's two pictures.

N counts examples, A answers, and L the places of a padded sequence. Every head's last layer is named `output`.
"""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.nn.attention import MASKED, Attention
from vlp_jax.nn.layers import Dropout, dense, gelu, layer_norm
from vlp_jax.nn.products import score_dense
from vlp_jax.weights.tables import Weights

AnswerHead = Literal["mlp", "paired", "paired_attention", "triplet"]
PAIRED_HEADS = ("paired", "paired_attention")  # These read the text twice, once with each picture.
_TYPES = "trunk/embeddings/types"


class MlpHead(nn.Module):
    """The head of VQA and SNLI-VE: a hidden layer twice as wide as the pooled vector, and the logits."""

    config: BertConfig
    answers: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, pooled_ND: jax.Array) -> jax.Array:
        config = self.config
        hidden_NH = gelu(dense(2 * config.width, config.init_std, self.dtype, "hidden")(pooled_ND))
        hidden_NH = layer_norm(config.norm_eps, self.dtype, "norm")(hidden_NH)
        return score_dense(self.answers, config.init_std, self.dtype, "output")(hidden_NH)


class LinearHead(nn.Module):
    """The head of "triplet" and "paired": one layer on the pooled vectors of an example's sequences, side by side."""

    config: BertConfig
    answers: int
    dtype: DTypeLike
    sequences: int  # of each example

    @nn.compact
    def __call__(self, pooled_SD: jax.Array) -> jax.Array:
        joined_NH = pooled_SD.reshape(-1, self.sequences * self.config.width)
        return score_dense(self.answers, self.config.init_std, self.dtype, "output")(joined_NH)


class PairedAttentionHead(nn.Module):
    """The head in which each of an example's two sequences attends to the other, and is then pooled by attention."""

    config: BertConfig
    answers: int
    dtype: DTypeLike
    dropout: float

    @nn.compact
    def __call__(self, states_N2LD: jax.Array, real_N2L: jax.Array) -> jax.Array:
        config = self.config
        merge = dense(config.width, config.init_std, self.dtype, "merge")
        pool = score_dense(1, config.init_std, self.dtype, "pool")

        def summary(name: str, own: int, other: int) -> jax.Array:
            own_TD = states_N2LD[:, own].reshape(-1, config.width)
            other_TD = states_N2LD[:, other].reshape(-1, config.width)
            attention = Attention(config.heads, self.dropout, config.init_std, self.dtype, name=name)
            seen_TD = attention(own_TD, other_TD, other_TD, real_N2L[:, other, None])
            merged_TD = Dropout(self.dropout)(jax.nn.relu(merge(jnp.concatenate([seen_TD, own_TD], 1))))

            real_NL = real_N2L[:, own]
            scores_NL = jnp.where(real_NL, jax.nn.relu(pool(merged_TD)).reshape(real_NL.shape), MASKED)
            weights_NL = Dropout(self.dropout)(jax.nn.softmax(scores_NL)).astype(merged_TD.dtype)
            return jnp.einsum("nl,nld->nd", weights_NL, merged_TD.reshape(*real_NL.shape, -1))

        joined_NH = jnp.concatenate([summary("left", own=0, other=1), summary("right", own=1, other=0)], 1)
        return score_dense(self.answers, config.init_std, self.dtype, "output")(joined_NH)


def new_answer_head(kind: AnswerHead, config: BertConfig, answers: int, dropout: float, dtype: DTypeLike) -> nn.Module:
    """Return the head of this kind."""
    if kind == "mlp":
        return MlpHead(config, answers, dtype)
    if kind == "paired_attention":
        return PairedAttentionHead(config, answers, dtype, dropout)
    return LinearHead(config, answers, dtype, sequences=2 if kind == "paired" else 1)


def with_third_type(trunk: BertConfig, weights: Weights) -> tuple[BertConfig, Weights]:
    """Return a trunk and its weights with a token type for the second picture, which starts as a copy of the first's.

    A trunk that has that type already is left as it is. The weights may be empty.
    """
    if trunk.token_types >= 3:
        return trunk, weights
    if _TYPES in weights:
        weights = weights | {_TYPES: np.take(weights[_TYPES], [0, 1, 1], axis=0, mode="clip")}
    return dataclasses.replace(trunk, token_types=3), weights
