"""The transformer block."""

import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from vlp_jax.nn.attention import Attend, Attention, Memory
from vlp_jax.nn.dropout import Dropout
from vlp_jax.nn.layers import ACTIVATIONS, layer_norm, projected
from vlp_jax.nn.plain import plain_attention


class Deferred(struct.PyTreeNode):
    """In place of a block's parameter: a device's part of it, and how the block is to run."""

    value: jax.Array
    sliced: tuple[str, int] | None = struct.field(pytree_node=False)  # over which mesh axis, and along which of its own
    remat: bool = struct.field(pytree_node=False)  # whether the backward pass computes the block again
    attend: Attend = struct.field(pytree_node=False)

    def whole(self) -> jax.Array:
        if self.sliced is None:
            return self.value
        return jax.lax.all_gather(self.value, self.sliced[0], axis=self.sliced[1], tiled=True)


def block_number(path: str) -> int | None:
    """From 1, of the block that a parameter is in. Every model names its blocks layer_0 and on, and nothing else so."""
    found = re.search(r"(?:^|/)layer_(\d+)/", path)
    return 1 + int(found[1]) if found else None


def is_in_block(path: str) -> bool:
    return block_number(path) is not None


def _is_deferred(node: Any) -> bool:
    return isinstance(node, Deferred)


class Block(nn.Module):
    """Self-attention, attention to a memory if there is one, and a feed-forward layer: each with a sum and a norm."""

    heads: int
    ffn_width: int
    activation: str
    norm_eps: float
    dropout: float = 0.0
    init_std: float | None = 0.02  # None for PyTorch's initialisation
    dtype: DTypeLike = jnp.float32
    attention_dropout: float | None = None  # if it is not `dropout`
    activation_dropout: float = 0.0
    pre_norm: bool = False  # Each part reads a normalised copy, and the sums stay as they are.
    gated: bool = False  # The feed-forward layer multiplies its activations by a second projection.
    head_width: int | None = None
    attention_bias: bool = True
    one_read_a_row: bool = False  # `read_M` has a position for each row in turn, and the mask is that position's.

    @nn.compact
    def __call__(
        self, x_TD: jax.Array, visible_BLL: jax.Array, read_M: jax.Array | None = None, memory: Memory | None = None
    ) -> jax.Array:
        """With `read_M`, everything after the last attention's weights is computed for those positions only."""

        own = jax.tree.leaves(self.variables.get("params", {}), _is_deferred)
        if not any(map(_is_deferred, own)):
            return self._run(x_TD, visible_BLL, read_M, memory, plain_attention)

        def run(block: Block, x_TD: jax.Array) -> jax.Array:
            return block._run(x_TD, visible_BLL, read_M, memory, own[0].attend)

        opened = nn.map_variables(run, "params", lambda tree: jax.tree.map(Deferred.whole, tree, is_leaf=_is_deferred))
        return (nn.remat(opened) if own[0].remat else opened)(self, x_TD)

    @nn.nowrap
    def _run(
        self, x_TD: jax.Array, visible_BLL: jax.Array, read_M: jax.Array | None, memory: Memory | None, attend: Attend
    ) -> jax.Array:
        x_TD = self._attended("attention", attend, x_TD, visible_BLL, None if memory else read_M)
        if memory:
            x_TD = self._attended("cross_attention", attend, x_TD, memory.visible_BQK, read_M, memory)

        norm, width = layer_norm(self.norm_eps, self.dtype, "ffn_norm"), self.ffn_width
        given_TD = norm(x_TD) if self.pre_norm else x_TD
        inner_TF = projected(given_TD, width * (1 + self.gated), self.init_std, self.dtype, "ffn_in")
        activation = ACTIVATIONS[self.activation]
        inner_TF = inner_TF[:, :width] * activation(inner_TF[:, width:]) if self.gated else activation(inner_TF)
        inner_TF = Dropout(self.activation_dropout, name="activation_dropout")(inner_TF)
        x_TD += Dropout(self.dropout)(projected(inner_TF, x_TD.shape[-1], self.init_std, self.dtype, "ffn_out"))
        return x_TD if self.pre_norm else norm(x_TD)

    @nn.nowrap
    def _attended(
        self,
        name: str,
        attend: Attend,
        x_TD: jax.Array,
        visible_BQK: jax.Array,
        read_M: jax.Array | None,
        memory: Memory | None = None,
    ) -> jax.Array:
        rate = self.dropout if self.attention_dropout is None else self.attention_dropout
        options = (self.init_std, self.dtype, self.head_width, self.attention_bias, attend)
        attention = Attention(self.heads, rate, *options, name=name)
        norm = layer_norm(self.norm_eps, self.dtype, f"{name}_norm")
        query_TD = norm(x_TD) if self.pre_norm else x_TD
        seen_SD, across = (memory.states_SD, memory.across) if memory else (query_TD, None)
        x_TD = x_TD if read_M is None else x_TD[read_M]
        if self.one_read_a_row and read_M is not None:
            query_TD, read_M = query_TD[read_M], None
        x_TD += Dropout(self.dropout)(attention(query_TD, seen_SD, seen_SD, visible_BQK, read_M, across))
        return x_TD if self.pre_norm else norm(x_TD)
