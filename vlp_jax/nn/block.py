"""The transformer block."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.attention import Across, Attention, Memory
from vlp_jax.nn.dropout import Dropout
from vlp_jax.nn.layers import ACTIVATIONS, dense, layer_norm


class Block(nn.Module):
    """Self-attention, attention to a memory if there is one, and a feed-forward layer: each with a sum and a norm."""

    heads: int
    ffn_width: int
    activation: str
    norm_eps: float
    dropout: float = 0.0
    init_std: float = 0.02
    dtype: DTypeLike = jnp.float32
    attention_dropout: float | None = None  # if it is not `dropout`
    activation_dropout: float = 0.0

    @nn.compact
    def __call__(
        self, x_TD: jax.Array, visible_BLL: jax.Array, read_M: jax.Array | None = None, memory: Memory | None = None
    ) -> jax.Array:
        """With `read_M`, everything after the last attention's weights is computed for those positions only."""
        x_TD = self._attended("attention", x_TD, x_TD, visible_BLL, None if memory else read_M)
        if memory:
            x_TD = self._attended("cross_attention", x_TD, memory.states_SD, memory.visible_BQK, read_M, memory.across)

        inner_TF = ACTIVATIONS[self.activation](dense(self.ffn_width, self.init_std, self.dtype, "ffn_in")(x_TD))
        inner_TF = Dropout(self.activation_dropout, name="activation_dropout")(inner_TF)
        fed_TD = Dropout(self.dropout)(dense(x_TD.shape[-1], self.init_std, self.dtype, "ffn_out")(inner_TF))
        return layer_norm(self.norm_eps, self.dtype, "ffn_norm")(x_TD + fed_TD)

    @nn.nowrap
    def _attended(
        self,
        name: str,
        x_TD: jax.Array,
        seen_SD: jax.Array | None,
        visible_BQK: jax.Array,
        read_M: jax.Array | None,
        across: Across | None = None,
    ) -> jax.Array:
        rate = self.dropout if self.attention_dropout is None else self.attention_dropout
        attention = Attention(self.heads, rate, self.init_std, self.dtype, name=name)
        attended_TD = Dropout(self.dropout)(attention(x_TD, seen_SD, seen_SD, visible_BQK, read_M, across))
        x_TD = x_TD if read_M is None else x_TD[read_M]
        return layer_norm(self.norm_eps, self.dtype, f"{name}_norm")(x_TD + attended_TD)
