"""Lays out weights for a search, whose steps multiply few rows by them."""

from collections.abc import Callable

import jax

from vlp_jax.models.parameters import Params
from vlp_jax.nn.block import is_in_block


def by_output(params: Params) -> Callable[[], Params]:
    """Call this before the loop, and its result inside. That gives the same values, stored output by output.

    On a CPU every product first rearranges its kernel, which is quicker from this layout. The further axis makes XLA
    transpose in one pass, and not in two.
    """
    kernels = (path for path in params if is_in_block(path) and path.endswith("/kernel"))
    turned = {path: jax.lax.optimization_barrier(params[path].T[None]) for path in kernels}
    return lambda: params | {path: kernel[0].T for path, kernel in turned.items()}
