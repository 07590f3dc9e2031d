"""Preparing a model for the decoding loop: its key/value cache, and the layout of its kernels.

A cache is the model's Flax collection "cache", in which each attention layer keeps a `KeyValueCache`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vlp_jax.nn.attention import KeyValueCache
from vlp_jax.nn.block import is_in_block
from vlp_jax.nn.parameters import Params


def unpack_rows(cache: Any, slot_NC: jax.Array, room: int) -> Any:
    """Turn packed rows into a row for each input, which all its lanes share: its C slots, then `room` empty ones."""
    offset = jnp.int32(slot_NC.shape[1])

    def gather(x_BHLE: jax.Array) -> jax.Array:
        x_NCHE = x_BHLE.swapaxes(1, 2).reshape(-1, x_BHLE.shape[1], x_BHLE.shape[3])[slot_NC]
        return x_NCHE.swapaxes(1, 2)

    unpacked = _map_layers(cache, lambda layer: KeyValueCache(gather(layer.key_BHKE), gather(layer.value_BHKE), offset))
    return with_room(unpacked, room)


def with_room(cache: Any, room: int) -> Any:
    """Add `room` empty slots to each row of a cache that has a row for each input."""
    widths = ((0, 0), (0, 0), (0, room), (0, 0))

    def grow(layer: KeyValueCache) -> KeyValueCache:
        return KeyValueCache(jnp.pad(layer.key_BHKE, widths), jnp.pad(layer.value_BHKE, widths), layer.offset)

    return _map_layers(cache, grow)


def slot_count(cache: Any) -> int:
    """Return the length of the cache's rows."""
    return jax.tree.leaves(cache)[0].shape[2]


def writing_at(cache: Any, offset: ArrayLike) -> Any:
    """Return the cache with the slot at which every layer writes next set to `offset`."""
    return _map_layers(cache, lambda layer: layer._replace(offset=jnp.asarray(offset, jnp.int32)))


def _map_layers(tree: Any, change: Callable[[KeyValueCache], KeyValueCache]) -> Any:
    def is_cache(node: object) -> bool:
        return isinstance(node, KeyValueCache)

    return jax.tree.map(lambda node: change(node) if is_cache(node) else node, tree, is_leaf=is_cache)


def store_kernels_transposed(params: Params) -> Callable[[], Params]:
    """Transpose the blocks' kernels in memory, and return a function that gives the parameters with unchanged values.

    Call this before the loop, and its result inside. On a CPU every product first rearranges its kernel, and from
    this layout products of few rows are a quarter faster. The further axis makes XLA transpose in one pass, not two.
    """
    paths = [path for path in params if is_in_block(path) and path.endswith("/kernel")]
    transposed = {path: jax.lax.optimization_barrier(params[path].T[None]) for path in paths}
    return lambda: params | {path: kernel[0].T for path, kernel in transposed.items()}
