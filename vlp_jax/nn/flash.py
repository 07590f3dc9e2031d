"""Flash attention (Dao et al., 2022) in Pallas, with any mask and with the dropout of `keep_mask`.

No array of scores is stored. A kernel runs as many programs, each of which owns a block of M queries or keys. It
visits the blocks of N on the other side, from the first to the last with anything visible: in a packed row, those near
the diagonal. Keys and queries get their gradients from separate kernels, so no sum is atomic and results repeat
exactly. The kernels load and multiply through a `Tiles`, so one text serves every kind of GPU.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from vlp_jax.nn.attention import MASKED
from vlp_jax.nn.layers import is_kept
from vlp_jax.nn.products import varying_alike
from vlp_jax.nn.tiles import Ref, Tiles

_Carry = TypeVar("_Carry")
_Running = tuple[jax.Array, jax.Array, jax.Array]  # the top score so far, and the sums of weights and of values
_Program = Sequence[jax.Array]  # a program's place in the grid: its block, head and row


def flash_attention(
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    rate: float,
    key: jax.Array | None,
    tiles: Tiles,
) -> jax.Array:
    """Attend as `plain_attention` does, except that a query which sees nothing gives zeros."""
    rows, heads, queries, width = query_BHQE.shape
    keys = key_BHKE.shape[2]
    block = tiles.block(query_BHQE.dtype)
    tile_width = max(pl.next_power_of_2(width), tiles.least_width)
    kernels = _Kernels(tiles, block, heads, queries, keys, rate=0.0 if key is None else rate)
    words_2 = jnp.zeros(2, jnp.uint32) if key is None else jax.random.key_data(key)
    visible_BQK = pad_to_multiples(jnp.broadcast_to(visible_BQK, (rows, queries, keys)), block, block)
    inputs = [pad_to_multiples(x, block, tile_width) for x in (query_BHQE, key_BHKE, value_BHKE)]
    return _flash(kernels, *varying_alike(*inputs, visible_BQK, words_2))[:, :, :queries, :width]


def pad_to_multiples(x: jax.Array, *multiples: int) -> jax.Array:
    """Pad the last axes with zeros, until their sizes are multiples of these."""
    padding = [(0, -size % multiple) for size, multiple in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(padding)) + padding)


class _Inputs(NamedTuple):
    """What every kernel reads. I counts the blocks of the side that programs own, and J those of the other."""

    query: Ref
    key: Ref
    value: Ref
    visible: Ref  # [B, I·M, J·N]
    span: Ref  # [B, I, 2]: the first block to visit, and the one after the last
    words: Ref  # of the dropout key


@dataclasses.dataclass(frozen=True)
class _Kernels:
    """The three kernels, for one shape. In each, `owned` and `visited` cut a program's two blocks out of an array."""

    tiles: Tiles
    block: int
    heads: int
    queries: int  # before padding, as dropout counts them
    keys: int
    rate: float

    def forward(self, program: _Program, inputs: _Inputs, mixed: Ref, log_sum: Ref) -> None:
        """Write the outputs of a block of queries, and the logarithms of their softmaxes' denominators.

        Whenever a query meets a new top score, what it has summed so far is scaled down to match.
        """
        tiles = self.tiles
        owned = functools.partial(self._rows, program, program[0])
        query_ME = tiles.load(owned(inputs.query))

        def visit(other: jax.Array, state: _Running) -> _Running:
            old_top_M, sum_M, mixed_ME = state
            visited = functools.partial(self._rows, program, other)
            visible_MN = self._visible(program, other, inputs)
            scores_MN = jnp.where(visible_MN, tiles.product(query_ME, visited(inputs.key), transposed=True), MASKED)
            top_M = jnp.maximum(old_top_M, scores_MN.max(1))
            weights_MN = jnp.where(visible_MN, jnp.exp(scores_MN - _broadcast(top_M, 0, scores_MN)), 0)
            fade_M = jnp.exp(old_top_M - top_M)
            dropout = self._dropout(program, other, inputs)
            added_ME = tiles.product(dropout(weights_MN), visited(inputs.value))
            return top_M, fade_M * sum_M + weights_MN.sum(1), _broadcast(fade_M, 0, mixed_ME) * mixed_ME + added_ME

        start = (jnp.full(self.block, MASKED, jnp.float32), _zeros(self.block), _zeros(query_ME.shape))
        top_M, sum_M, mixed_ME = self._visit_blocks(program, inputs, visit, start)
        sum_M = jnp.maximum(sum_M, 1)  # The top score adds 1, so this changes only a query that sees nothing.
        tiles.store(owned(mixed), mixed_ME * _broadcast(1 / sum_M, 0, mixed_ME))
        tiles.store(owned(log_sum), top_M + jnp.log(sum_M))

    def to_queries(
        self, program: _Program, inputs: _Inputs, d_mixed: Ref, log_sum: Ref, mean: Ref, d_query: Ref
    ) -> None:
        """Write the gradients of a block of queries. The weights are computed again, from `log_sum`."""
        tiles = self.tiles
        owned = functools.partial(self._rows, program, program[0])
        query_ME, d_mixed_ME = tiles.load(owned(inputs.query)), tiles.load(owned(d_mixed))
        log_sum_M, mean_M = tiles.load(owned(log_sum)), tiles.load(owned(mean))

        def visit(other: jax.Array, d_query_ME: jax.Array) -> jax.Array:
            visited = functools.partial(self._rows, program, other)
            scores_MN = tiles.product(query_ME, visited(inputs.key), transposed=True)
            weights_MN = jnp.exp(scores_MN - _broadcast(log_sum_M, 0, scores_MN))
            weights_MN = jnp.where(self._visible(program, other, inputs), weights_MN, 0)
            dropout = self._dropout(program, other, inputs)
            d_weights_MN = dropout(tiles.product(d_mixed_ME, visited(inputs.value), transposed=True))
            d_scores_MN = weights_MN * (d_weights_MN - _broadcast(mean_M, 0, scores_MN))
            return d_query_ME + tiles.product(d_scores_MN, visited(inputs.key))

        tiles.store(owned(d_query), self._visit_blocks(program, inputs, visit, _zeros(query_ME.shape)))

    def to_keys(
        self, program: _Program, inputs: _Inputs, d_mixed: Ref, log_sum: Ref, mean: Ref, d_key: Ref, d_value: Ref
    ) -> None:
        """Write the gradients of a block of keys and values.

        Here a tile has a row for each key, so that nothing that is computed has to be transposed.
        """
        tiles = self.tiles
        owned = functools.partial(self._rows, program, program[0])
        key_ME, value_ME = tiles.load(owned(inputs.key)), tiles.load(owned(inputs.value))

        def visit(other: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            d_key_ME, d_value_ME = totals
            visited = functools.partial(self._rows, program, other)
            dropout = self._dropout(program, other, inputs, by_key=True)
            scores_MN = tiles.product(key_ME, visited(inputs.query), transposed=True)
            weights_MN = jnp.exp(scores_MN - _broadcast(tiles.load(visited(log_sum), axis=1), 1, scores_MN))
            weights_MN = jnp.where(self._visible(program, other, inputs), weights_MN, 0)
            d_weights_MN = dropout(tiles.product(value_ME, visited(d_mixed), transposed=True))
            d_scores_MN = weights_MN * (d_weights_MN - _broadcast(tiles.load(visited(mean), axis=1), 1, scores_MN))
            return (
                d_key_ME + tiles.product(d_scores_MN, visited(inputs.query)),
                d_value_ME + tiles.product(dropout(weights_MN), visited(d_mixed)),
            )

        start = (_zeros(key_ME.shape), _zeros(key_ME.shape))
        d_key_ME, d_value_ME = self._visit_blocks(program, inputs, visit, start)
        tiles.store(owned(d_key), d_key_ME)
        tiles.store(owned(d_value), d_value_ME)

    def inputs(self, query_key_value: Sequence[jax.Array], visible_BMN: jax.Array, words_2: jax.Array) -> _Inputs:
        """Gather what a kernel reads, and find the span of blocks that each block of the mask's rows can see."""
        rows, owned, others = visible_BMN.shape
        live_BIJ = visible_BMN.reshape(rows, owned // self.block, self.block, -1, self.block).any((2, 4))
        count = others // self.block
        first_BI = jnp.where(live_BIJ, jnp.arange(count), count).min(2)
        end_BI = jnp.where(live_BIJ, jnp.arange(count) + 1, 0).max(2)
        query, key, value = query_key_value
        return _Inputs(query, key, value, visible_BMN.astype(jnp.int8), jnp.stack([first_BI, end_BI], 2), words_2)

    def launch(
        self, kernel: Callable[..., None], inputs: _Inputs, further: Sequence[jax.Array], like: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        """Run a kernel with a program for each block, head and row. Its outputs have the types of `like`."""
        count = len(inputs)

        def with_flat_refs(tiles: Tiles, program: _Program, *refs: Ref) -> None:
            kernel(dataclasses.replace(self, tiles=tiles), program, _Inputs(*refs[:count]), *refs[count:])

        with_flat_refs.__name__ = f"attention_{kernel.__name__}"  # The name in profiles.
        rows, blocks, _ = inputs.span.shape
        varying = jax.typeof(inputs.query).manual_axis_type
        outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying) for x in like]
        return self.tiles.launch(with_flat_refs, (blocks, self.heads, rows), (*inputs, *further), outputs)

    def _rows(self, program: _Program, number: jax.Array, ref: Ref) -> Ref:
        """Return the block of that `number`, in the program's head and row."""
        _, head, row = program
        return self.tiles.part(ref, row, head, pl.ds(number * self.block, self.block))

    def _visible(self, program: _Program, other: jax.Array, inputs: _Inputs) -> jax.Array:
        """Load the tile of the mask between the program's block and the `other`."""
        owned, _, row = program
        down, across = (pl.ds(number * self.block, self.block) for number in (owned, other))
        return self.tiles.load(self.tiles.part(inputs.visible, row, down, across)) != 0

    def _visit_blocks(self, program: _Program, inputs: _Inputs, visit: Callable[..., _Carry], start: _Carry) -> _Carry:
        """Fold `visit` over the blocks in the program's span."""
        owned, _, row = program
        first, end = inputs.span[row, owned, 0], inputs.span[row, owned, 1]
        return jax.lax.fori_loop(first, end, visit, jax.tree.map(lambda x: varying_alike(x, first)[0], start))

    def _dropout(
        self, program: _Program, other: jax.Array, inputs: _Inputs, *, by_key: bool = False
    ) -> Callable[[jax.Array], jax.Array]:
        """Return a function that drops from one tile just what `plain_attention` drops there."""
        if not self.rate:
            return lambda x_MN: x_MN
        owned, head, row = program
        down, across = (
            number * self.block + jax.lax.broadcasted_iota(jnp.int32, (self.block, self.block), axis)
            for axis, number in enumerate((owned, other))
        )
        query_MN, key_MN = (across, down) if by_key else (down, across)
        index_MN = ((row * self.heads + head) * self.queries + query_MN) * self.keys + key_MN
        keep_MN = is_kept(inputs.words[0], inputs.words[1], index_MN.astype(jnp.uint32), self.rate)
        return lambda x_MN: jnp.where(keep_MN, x_MN * (1 / (1 - self.rate)), 0)


def _zeros(shape: int | tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)


def _broadcast(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    """Repeat a vector into a tile that varies along `axis` alone."""
    return jax.lax.broadcast_in_dim(vector, like.shape, (axis,))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _flash(kernels: _Kernels, *arrays: jax.Array) -> jax.Array:
    return _forward(kernels, *arrays)[0]


@functools.partial(jax.jit, static_argnums=0)  # So that a model's layers share one trace of each kernel.
def _forward(kernels: _Kernels, *arrays: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    query, key, value, visible_BQK, words_2 = arrays
    like = (query, _zeros(query.shape[:3]))
    inputs = kernels.inputs((query, key, value), visible_BQK, words_2)
    mixed_BHQE, log_sum_BHQ = kernels.launch(_Kernels.forward, inputs, (), like)
    return mixed_BHQE, (*arrays, mixed_BHQE, log_sum_BHQ)


@functools.partial(jax.jit, static_argnums=0)
def _backward(kernels: _Kernels, saved: tuple[jax.Array, ...], d_mixed_BHQE: jax.Array) -> tuple[jax.Array | None, ...]:
    query, key, value, visible_BQK, words_2, mixed_BHQE, log_sum_BHQ = saved
    # The mean of the weights' gradients under the weights, which the softmax's gradient subtracts.
    mean_BHQ = jnp.sum(d_mixed_BHQE.astype(jnp.float32) * mixed_BHQE, -1)
    further = (d_mixed_BHQE, log_sum_BHQ, mean_BHQ)
    visible_BKQ = visible_BQK.swapaxes(1, 2)
    by_query = kernels.inputs((query, key, value), visible_BQK, words_2)
    by_key = kernels.inputs((query, key, value), visible_BKQ, words_2)
    (d_query,) = kernels.launch(_Kernels.to_queries, by_query, further, like=[query])
    d_key, d_value = kernels.launch(_Kernels.to_keys, by_key, further, like=[key, value])
    return d_query, d_key, d_value, None, None


_flash.defvjp(_forward, _backward)
