"""Flash attention (Dao et al., 2022) with any mask and with the dropout of `keep_mask`, in Pallas's Triton backend.

The libraries' kernels cannot make dropout a function of seed and step. XLA gives cuDNN a seed that is fixed at
compilation and a count of the program's runs, so a resumed run would start its masks over. JAX's own kernels have no
dropout, and Tokamax's reads a stored mask of the scores' size.

No array of scores is stored. Each program of a kernel owns a block of M tokens in one row and head, and visits the
other side in blocks of N. No sum is atomic, so results repeat exactly.

The kernels read heads where the projections left them, with no transposition or padding. A block that overhangs its
row repeats the row's last token. The mask hides such copies from a visitor, and an owner writes the same result twice.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from vlp_jax.nn.attention import MASKED
from vlp_jax.nn.layers import is_kept
from vlp_jax.nn.products import varying_alike

_OWNED = 64  # M: the fewest rows that Hopper's tensor cores multiply at full speed
_VISITED = 32  # N: small, so that little of a short row is overhang and the tiles fit in registers

_Ref = Any  # Pallas's view of an array in the device's memory
_Running = tuple[jax.Array, jax.Array, jax.Array]  # the top score so far, and the sums of weights and of values


def flash_attention(
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    rate: float,
    key: jax.Array | None,
    *,
    emulated: bool = False,
) -> jax.Array:
    """Attend as `plain_attention` does, for a width that `flash_fits`. `emulated` is for tests without a GPU."""
    rows, heads, queries, width = query_BHQE.shape
    keys = key_BHKE.shape[2]
    kernels = _Kernels(heads, queries, keys, width, 0.0 if key is None else rate, emulated)
    words_2 = jnp.zeros(2, jnp.uint32) if key is None else jax.random.key_data(key)
    visible_BQK = jnp.broadcast_to(visible_BQK, (rows, queries, keys))
    # XLA cancels these transpositions against those in `Attention`.
    by_token = [x.swapaxes(1, 2) for x in (query_BHQE, key_BHKE, value_BHKE)]
    return _flash(kernels, *varying_alike(*by_token, visible_BQK, words_2)).swapaxes(1, 2)


def flash_fits(width: int) -> bool:
    """Say whether the kernels take heads of this width. Triton's tiles are powers of two."""
    return width in (16, 32, 64, 128)


class _Inputs(NamedTuple):
    """What both kernels read."""

    query: _Ref  # [B, Q, H, E]
    key: _Ref  # [B, K, H, E]
    value: _Ref
    visible: _Ref  # from `_whole_blocks`
    words: _Ref  # of the dropout key


class _Results(NamedTuple):
    """What the forward kernel writes."""

    mixed: _Ref  # [B, Q, H, E]
    log_sum: _Ref  # [B, H, Q in whole blocks]: the binary logarithm of each softmax's denominator


class _Block(NamedTuple):
    """Consecutive tokens in the row and head of the running program."""

    row: jax.Array
    head: jax.Array
    span: pl.Slice  # in an array that is padded to whole blocks
    tokens: jax.Array  # in one that is not

    @classmethod
    def owned(cls, length: int) -> "_Block":
        number, head, row = (pl.program_id(axis) for axis in range(3))
        return cls._at(row, head, number, _OWNED, length)

    def visited(self, number: jax.Array, length: int) -> "_Block":
        return self._at(self.row, self.head, number, _VISITED, length)

    @classmethod
    def _at(cls, row: jax.Array, head: jax.Array, number: jax.Array, size: int, length: int) -> "_Block":
        start = pl.multiple_of(number * size, size)
        return cls(row, head, pl.ds(start, size), jnp.minimum(start + jnp.arange(size), length - 1))

    def load(self, ref: _Ref) -> jax.Array:
        return ref[self.row, self.tokens, self.head, :]

    def store(self, ref: _Ref, x: jax.Array) -> None:
        ref[self.row, self.tokens, self.head, :] = x.astype(ref.dtype)


@dataclasses.dataclass(frozen=True)
class _Kernels:
    """The forward and the backward kernel, for one shape."""

    heads: int
    queries: int
    keys: int
    width: int
    rate: float
    emulated: bool

    def forward(self, inputs: _Inputs, results: _Results) -> None:
        """Write the results of a block of queries.

        Whenever a query meets a new top score, what it has summed so far is scaled down to match.
        """
        owned = _Block.owned(self.queries)
        query_ME = owned.load(inputs.query)

        def visit(number: jax.Array, state: _Running) -> _Running:
            old_top_M, sum_M, mixed_ME = state
            visited = owned.visited(number, self.keys)
            scores_MN = self._scores(query_ME, visited.load(inputs.key), inputs.visible, owned, visited)
            top_M = jnp.maximum(old_top_M, scores_MN.max(1))
            weights_MN = jnp.exp2(scores_MN - top_M[:, None])
            fade_M = jnp.exp2(old_top_M - top_M)
            drop = self._dropout(inputs.words, owned, owned.tokens[:, None], visited.tokens[None])
            mixed_ME = fade_M[:, None] * mixed_ME + _product(drop(weights_MN), visited.load(inputs.value))
            return top_M, fade_M * sum_M + weights_MN.sum(1), mixed_ME

        # The first top is far above a masked score, which therefore has no weight even if nothing is visible.
        start = (jnp.full(_OWNED, MASKED / 2, jnp.float32), jnp.zeros(_OWNED, jnp.float32), self._zeros())
        top_M, sum_M, mixed_ME = jax.lax.fori_loop(0, pl.cdiv(self.keys, _VISITED), visit, start)
        sum_M = jnp.maximum(sum_M, 1)  # The top score adds 1, so this changes only a query that sees nothing.
        owned.store(results.mixed, mixed_ME * (1 / sum_M)[:, None])
        results.log_sum[owned.row, owned.head, owned.span] = top_M + jnp.log2(sum_M)

    def backward(
        self, inputs: _Inputs, results: _Results, d_mixed: _Ref, seen_by: _Ref, gradients: Sequence[_Ref]
    ) -> None:
        """Write the gradients of a block of queries, and of a block of keys and values.

        One kernel does both, so that the second half finds its inputs in the cache. `seen_by` is the transposed mask.
        """
        d_query, d_key, d_value = gradients
        queries, keys = _Block.owned(self.queries), _Block.owned(self.keys)

        @pl.when(queries.span.start < self.queries)
        def _() -> None:
            queries.store(d_query, self._query_gradient(queries, inputs, results, d_mixed))

        @pl.when(keys.span.start < self.keys)
        def _() -> None:
            d_key_ME, d_value_ME = self._key_gradients(keys, inputs, results, d_mixed, seen_by)
            keys.store(d_key, d_key_ME)
            keys.store(d_value, d_value_ME)

    def _query_gradient(self, owned: _Block, inputs: _Inputs, results: _Results, d_mixed: _Ref) -> jax.Array:
        query_ME, d_mixed_ME = owned.load(inputs.query), owned.load(d_mixed)
        log_sum_M, shift_M = _statistics(owned, results, d_mixed_ME)

        def visit(number: jax.Array, d_query_ME: jax.Array) -> jax.Array:
            visited = owned.visited(number, self.keys)
            key_NE = visited.load(inputs.key)
            weights_MN = jnp.exp2(self._scores(query_ME, key_NE, inputs.visible, owned, visited) - log_sum_M[:, None])
            drop = self._dropout(inputs.words, owned, owned.tokens[:, None], visited.tokens[None])
            d_weights_MN = drop(_inner_products(d_mixed_ME, visited.load(inputs.value)))
            return d_query_ME + _product(weights_MN * (d_weights_MN - shift_M[:, None]), key_NE)

        return jax.lax.fori_loop(0, pl.cdiv(self.keys, _VISITED), visit, self._zeros()) * self.width**-0.5

    def _key_gradients(
        self, owned: _Block, inputs: _Inputs, results: _Results, d_mixed: _Ref, seen_by: _Ref
    ) -> tuple[jax.Array, jax.Array]:
        """Return the gradients of keys and values. A tile has a row for each key, so that none is transposed."""
        key_ME, value_ME = owned.load(inputs.key), owned.load(inputs.value)

        def visit(number: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            d_key_ME, d_value_ME = totals
            visited = owned.visited(number, self.queries)
            query_NE, d_mixed_NE = visited.load(inputs.query), visited.load(d_mixed)
            log_sum_N, shift_N = _statistics(visited, results, d_mixed_NE)
            weights_MN = jnp.exp2(self._scores(key_ME, query_NE, seen_by, owned, visited) - log_sum_N[None])
            drop = self._dropout(inputs.words, owned, visited.tokens[None], owned.tokens[:, None])
            d_scores_MN = weights_MN * (drop(_inner_products(value_ME, d_mixed_NE)) - shift_N[None])
            return d_key_ME + _product(d_scores_MN, query_NE), d_value_ME + _product(drop(weights_MN), d_mixed_NE)

        start = (self._zeros(), self._zeros())
        d_key_ME, d_value_ME = jax.lax.fori_loop(0, pl.cdiv(self.queries, _VISITED), visit, start)
        return d_key_ME * self.width**-0.5, d_value_ME

    def _scores(self, x_ME: jax.Array, y_NE: jax.Array, mask: _Ref, owned: _Block, visited: _Block) -> jax.Array:
        """Return a tile of masked scores. They are scaled for powers of 2, which a GPU takes in one instruction."""
        scores_MN = _inner_products(x_ME, y_NE) * (self.width**-0.5 * math.log2(math.e))
        return jnp.where(mask[owned.row, owned.span, visited.span] != 0, scores_MN, MASKED)

    def _dropout(
        self, words: _Ref, block: _Block, queries: jax.Array, keys: jax.Array
    ) -> Callable[[jax.Array], jax.Array]:
        """Return a function that drops from the tile of these queries and keys what `plain_attention` drops there."""
        if not self.rate:
            return lambda x_MN: x_MN
        index_MN = ((block.row * self.heads + block.head) * self.queries + queries) * self.keys + keys
        keep_MN = is_kept(words[0], words[1], index_MN.astype(jnp.uint32), self.rate)
        return lambda x_MN: jnp.where(keep_MN, x_MN * (1 / (1 - self.rate)), 0)

    def _zeros(self) -> jax.Array:
        return jnp.zeros((_OWNED, self.width), jnp.float32)

    def launch(self, kernel: Callable[..., None], length: int, like: Any, *arguments: Any) -> Any:
        """Run a kernel for each block of `length` tokens in each head and row. Its results have the types of `like`."""
        query_BQHE = arguments[0].query
        varying = jax.typeof(query_BQHE).manual_axis_type
        types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying), like)
        grid = (pl.cdiv(length, _OWNED), self.heads, len(query_BQHE))
        options: dict[str, Any] = {"interpret": True}
        if not self.emulated:
            from jax.experimental.pallas import triton  # type: ignore[attr-defined]  # JAX 0.12.2 no longer has it.

            options = {"compiler_params": triton.CompilerParams(num_warps=4, num_stages=3)}
        call = pl.pallas_call(kernel, [types], grid=grid, name=f"attention_{kernel.__name__}", **options)
        return call(*arguments)[0]


def _inner_products(x_ME: jax.Array, y_NE: jax.Array) -> jax.Array:
    return jax.lax.dot_general(x_ME, y_NE, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _product(x_MN: jax.Array, y_NE: jax.Array) -> jax.Array:
    return jnp.dot(x_MN.astype(y_NE.dtype), y_NE, preferred_element_type=jnp.float32)


def _statistics(queries: _Block, results: _Results, d_mixed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the queries' `log_sum`, and the sum over keys that the softmax's gradient subtracts."""
    shift = (d_mixed.astype(jnp.float32) * queries.load(results.mixed).astype(jnp.float32)).sum(1)
    return results.log_sum[queries.row, queries.head, queries.span], shift


def _whole_blocks(visible_BMN: jax.Array) -> jax.Array:
    """Pad a mask to whole blocks. An owner's overhang sees what its last token sees, and none sees a visited one."""
    _, owners, others = visible_BMN.shape
    visible_BMN = jnp.pad(visible_BMN, ((0, 0), (0, -owners % _OWNED), (0, 0)), mode="edge")
    return jnp.pad(visible_BMN, ((0, 0), (0, 0), (0, -others % _VISITED))).astype(jnp.int8)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _flash(kernels: _Kernels, *arrays: jax.Array) -> jax.Array:
    return _forward(kernels, *arrays)[0]


@functools.partial(jax.jit, static_argnums=0)  # So that a model's layers share one trace of each kernel.
def _forward(kernels: _Kernels, *arrays: jax.Array) -> tuple[jax.Array, tuple]:
    query, key, value, visible_BQK, words_2 = arrays
    inputs = _Inputs(query, key, value, _whole_blocks(visible_BQK), words_2)
    log_sum = jax.ShapeDtypeStruct((len(query), kernels.heads, inputs.visible.shape[1]), jnp.float32)
    results = kernels.launch(kernels.forward, kernels.queries, _Results(query, log_sum), inputs)
    return results.mixed, (arrays, results)


@functools.partial(jax.jit, static_argnums=0)
def _backward(kernels: _Kernels, saved: tuple, d_mixed_BQHE: jax.Array) -> tuple[jax.Array | None, ...]:
    (query, key, value, visible_BQK, words_2), results = saved
    inputs = _Inputs(query, key, value, _whole_blocks(visible_BQK), words_2)
    arguments = (inputs, results, d_mixed_BQHE, _whole_blocks(visible_BQK.swapaxes(1, 2)))
    length = max(kernels.queries, kernels.keys)
    return *kernels.launch(kernels.backward, length, (query, key, value), *arguments), None, None


_flash.defvjp(_forward, _backward)
