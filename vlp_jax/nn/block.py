"""The transformer block of every model, and how the training step tells it to run."""

import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from vlp_jax.nn.attention import Attend, Attention, Memory, plain_attention
from vlp_jax.nn.layers import ACTIVATIONS, Dropout, apply_dense, layer_norm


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
        """Return the new states of all tokens, or only of the positions `read_M`.

        In the second case, nothing after the last attention's weights is computed for other positions.
        """
        params = jax.tree.leaves(self.variables.get("params", {}), _is_deferred)
        if not any(map(_is_deferred, params)):
            return self._run(x_TD, visible_BLL, read_M, memory, plain_attention)

        def run(block: Block, x_TD: jax.Array) -> jax.Array:
            return block._run(x_TD, visible_BLL, read_M, memory, params[0].attend)

        def gather(tree: Any) -> Any:
            return jax.tree.map(DeferredParam.gathered, tree, is_leaf=_is_deferred)

        gather_and_run = nn.map_variables(run, "params", gather)
        if params[0].remat:
            gather_and_run = nn.remat(gather_and_run)
        return gather_and_run(self, x_TD)

    @nn.nowrap
    def _run(
        self, x_TD: jax.Array, visible_BLL: jax.Array, read_M: jax.Array | None, memory: Memory | None, attend: Attend
    ) -> jax.Array:
        x_TD = self._attention("attention", attend, x_TD, visible_BLL, None if memory else read_M)
        if memory:
            x_TD = self._attention("cross_attention", attend, x_TD, memory.visible_BQK, read_M, memory)
        return self._feed_forward(x_TD)

    @nn.nowrap
    def _attention(
        self,
        name: str,
        attend: Attend,
        x_TD: jax.Array,
        visible_BQK: jax.Array,
        read_M: jax.Array | None,
        memory: Memory | None = None,
    ) -> jax.Array:
        rate = self.dropout if self.attention_dropout is None else self.attention_dropout
        attention = Attention(
            self.heads, rate, self.init_std, self.dtype, self.head_width, self.attention_bias, attend, name=name
        )
        norm = layer_norm(self.norm_eps, self.dtype, f"{name}_norm")
        query_TD = norm(x_TD) if self.pre_norm else x_TD
        states_SD = memory.states_SD if memory else query_TD
        across = memory.across if memory else None
        if read_M is not None:
            x_TD = x_TD[read_M]
            if self.one_read_a_row:
                query_TD = query_TD[read_M]
                read_M = None
        x_TD += Dropout(self.dropout)(attention(query_TD, states_SD, states_SD, visible_BQK, read_M, across))
        return x_TD if self.pre_norm else norm(x_TD)

    @nn.nowrap
    def _feed_forward(self, x_TD: jax.Array) -> jax.Array:
        norm = layer_norm(self.norm_eps, self.dtype, "ffn_norm")
        activation = ACTIVATIONS[self.activation]
        width = self.ffn_width
        input_TD = norm(x_TD) if self.pre_norm else x_TD
        inner_TF = apply_dense(input_TD, 2 * width if self.gated else width, self.init_std, self.dtype, "ffn_in")
        inner_TF = inner_TF[:, :width] * activation(inner_TF[:, width:]) if self.gated else activation(inner_TF)
        inner_TF = Dropout(self.activation_dropout, name="activation_dropout")(inner_TF)
        x_TD += Dropout(self.dropout)(apply_dense(inner_TF, x_TD.shape[-1], self.init_std, self.dtype, "ffn_out"))
        return x_TD if self.pre_norm else norm(x_TD)


class DeferredParam(struct.PyTreeNode):
    """A device's slice of a block's parameter, which the block gathers only when it runs.

    The step passes these in place of arrays. They also carry the step's choices of rematerialisation and of attention
    kernel, so that no model has to know of sharding or of either choice.
    """

    value: jax.Array
    sliced: tuple[str, int] | None = struct.field(pytree_node=False)  # over which mesh axis, and along which of its own
    remat: bool = struct.field(pytree_node=False)  # whether the backward pass computes the block again
    attend: Attend = struct.field(pytree_node=False)

    def gathered(self) -> jax.Array:
        """Return the whole parameter."""
        if self.sliced is None:
            return self.value
        mesh_axis, axis = self.sliced
        return jax.lax.all_gather(self.value, mesh_axis, axis=axis, tiled=True)


def _is_deferred(node: object) -> bool:
    return isinstance(node, DeferredParam)


def block_number(path: str) -> int | None:
    """Return the number, from 1, of the block that holds a parameter, or None if no block does.

    Every model names its blocks layer_0 and on, and nothing else so.
    """
    match = re.search(r"(?:^|/)layer_(\d+)/", path)
    return 1 + int(match[1]) if match else None


def is_in_block(path: str) -> bool:
    return block_number(path) is not None
