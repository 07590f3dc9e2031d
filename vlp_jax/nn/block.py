"""The transformer block."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.attention import Attention
from vlp_jax.nn.dropout import Dropout
from vlp_jax.nn.layers import ACTIVATIONS, dense, layer_norm


class Block(nn.Module):
    """Self-attention, then a feed-forward layer, each followed by its residual sum and a norm."""

    heads: int
    ffn_width: int
    activation: str
    norm_eps: float
    dropout: float = 0.0
    init_std: float = 0.02
    dtype: DTypeLike = jnp.float32
    attention_dropout: float | None = None  # if it is not `dropout`

    @nn.compact
    def __call__(self, x_TD: jax.Array, visible_BLL: jax.Array, read_M: jax.Array | None = None) -> jax.Array:
        """With `read_M`, everything after the attention weights is computed for those positions only."""
        rate = self.dropout if self.attention_dropout is None else self.attention_dropout
        attention = Attention(self.heads, rate, self.init_std, self.dtype, name="attention")
        attended_TD = Dropout(self.dropout)(attention(x_TD, x_TD, x_TD, visible_BLL, read_M))
        x_TD = x_TD if read_M is None else x_TD[read_M]
        x_TD = layer_norm(self.norm_eps, self.dtype, "attention_norm")(x_TD + attended_TD)

        inner_TF = ACTIVATIONS[self.activation](dense(self.ffn_width, self.init_std, self.dtype, "ffn_in")(x_TD))
        fed_TD = Dropout(self.dropout)(dense(x_TD.shape[-1], self.init_std, self.dtype, "ffn_out")(inner_TF))
        return layer_norm(self.norm_eps, self.dtype, "ffn_norm")(x_TD + fed_TD)
