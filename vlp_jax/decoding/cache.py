"""Prepares a model's "cache" collection, in which each attention layer keeps a `Cached`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vlp_jax.nn.attention import Cached
from vlp_jax.nn.block import is_in_block
from vlp_jax.nn.parameters import Params


def by_input(cache: Any, slot_NC: jax.Array, room: int) -> Any:
    """From packed rows to a row for each input, which all its lanes share: C of the packed slots, then `room` more."""

    def moved(x_BHLE: jax.Array) -> jax.Array:
        x_NCHE = x_BHLE.swapaxes(1, 2).reshape(-1, x_BHLE.shape[1], x_BHLE.shape[3])[slot_NC]
        return x_NCHE.swapaxes(1, 2)

    offset = jnp.int32(slot_NC.shape[1])
    return with_room(_each(cache, lambda one: Cached(moved(one.key_BHKE), moved(one.value_BHKE), offset)), room)


def with_room(cache: Any, room: int) -> Any:
    """For a cache that has a row for each input already."""
    widths = ((0, 0), (0, 0), (0, room), (0, 0))
    return _each(cache, lambda one: Cached(jnp.pad(one.key_BHKE, widths), jnp.pad(one.value_BHKE, widths), one.offset))


def slots(cache: Any) -> int:
    return jax.tree.leaves(cache)[0].shape[2]


def writing_at(cache: Any, offset: ArrayLike) -> Any:
    return _each(cache, lambda one: one._replace(offset=jnp.asarray(offset, jnp.int32)))


def _each(cache: Any, change: Callable[[Cached], Cached]) -> Any:
    def is_cached(node: Any) -> bool:
        return isinstance(node, Cached)

    return jax.tree.map(lambda node: change(node) if is_cached(node) else node, cache, is_leaf=is_cached)


def by_output(params: Params) -> Callable[[], Params]:
    """Call this before the loop, and its result inside. That gives the same values, stored output by output.

    On a CPU every product first rearranges its kernel, which is quicker from this layout. The further axis makes XLA
    transpose in one pass, and not in two.
    """
    kernels = (path for path in params if is_in_block(path) and path.endswith("/kernel"))
    turned = {path: jax.lax.optimization_barrier(params[path].T[None]) for path in kernels}
    return lambda: params | {path: kernel[0].T for path, kernel in turned.items()}
