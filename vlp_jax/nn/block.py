"""The transformer block of every model, and how the training step tells it to run."""

import functools
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from vlp_jax.nn.attention import Attend, Attention, Memory, plain_attention
from vlp_jax.nn.layers import ACTIVATIONS, Dropout, apply_dense, layer_norm

_CACHES = ("cache", "memory")  # The collections that attention writes in decoding.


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

    def __call__(
        self, x_TD: jax.Array, visible_BLL: jax.Array, read_M: jax.Array | None = None, memory: Memory | None = None
    ) -> jax.Array:
        """Return the new states of all tokens, or only of the positions `read_M`.

        In the second case, nothing after the last attention's weights is computed for other positions.
        """
        if self.is_initializing():
            return self.run(x_TD, visible_BLL, read_M, memory, plain_attention)
        key = self.make_rng("dropout") if self.has_rng("dropout") else None
        caches = tuple(filter(self.is_mutable_collection, _CACHES))
        nameless = self.clone(parent=None, name=None)
        x_TD, written = _apply_block(nameless, caches, self.variables, key, (x_TD, visible_BLL, read_M, memory))
        for collection, by_layer in written.items():
            for name, cache in by_layer.items():
                self.put_variable(collection, name, cache)
        return x_TD

    @nn.compact
    def run(
        self, x_TD: jax.Array, visible_BLL: jax.Array, read_M: jax.Array | None, memory: Memory | None, attend: Attend
    ) -> jax.Array:
        """Do the work of `__call__`, with plain arrays as parameters."""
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_block(
    block: Block, caches: tuple[str, ...], variables: dict[str, Any], key: jax.Array | None, inputs: tuple
) -> tuple[jax.Array, dict[str, Any]]:
    """Return a block's output, and the caches that it wrote.

    All blocks with the same options share this function, so a stack of them is traced and differentiated only once.
    """
    deferred = next(filter(_is_deferred, jax.tree.leaves(variables, _is_deferred)), None)

    def apply(variables: dict[str, Any], inputs: tuple) -> Any:
        attend = plain_attention
        if deferred:
            attend = deferred.attend
            gathered = jax.tree.map(DeferredParam.gathered, variables["params"], is_leaf=_is_deferred)
            variables = variables | {"params": gathered}
        rngs = {} if key is None else {"dropout": key}
        return block.apply(variables, *inputs, attend, rngs=rngs, mutable=caches, method=Block.run)

    if not (deferred and deferred.remat):
        return apply(variables, inputs)
    if jax.default_backend() == "gpu":
        # Otherwise XLA puts off the weights' gradients, and keeps every block's recomputed activations until then.
        variables, x_TD = jax.lax.optimization_barrier((variables, inputs[0]))
        inputs = (x_TD, *inputs[1:])
    return jax.checkpoint(apply)(variables, inputs)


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
