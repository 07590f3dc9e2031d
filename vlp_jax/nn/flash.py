"""Flash attention (Dao et al., 2022) in Pallas, with any mask and with the dropout of `keep_mask`.

No array of scores is stored. A program owns a block of M queries or keys, and visits the blocks of N on the other side
from the first to the last with anything visible: in a packed row, those near the diagonal. Keys and queries get their
gradients from separate kernels, so no sum is atomic and results repeat exactly.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from vlp_jax.nn.dropout import is_kept
from vlp_jax.nn.plain import MASKED
from vlp_jax.nn.tiles import Ref, Tiles
from vlp_jax.nn.varying import varying_alike

_State = TypeVar("_State")
_Running = tuple[jax.Array, jax.Array, jax.Array]  # the top score so far, and the sums of weights and of values


def flash_attention(
    query_BHQE: jax.Array,
    key_BHKE: jax.Array,
    value_BHKE: jax.Array,
    visible_BQK: jax.Array,
    rate: float,
    key: jax.Array | None,
    tiles: Tiles,
) -> jax.Array:
    """Without a key there is no dropout. A query that sees nothing gives zeros."""
    (rows, heads, queries, width), keys = query_BHQE.shape, key_BHKE.shape[2]
    block, wide = tiles.block(query_BHQE.dtype), max(pl.next_power_of_2(width), tiles.least_width)
    kernels = _Kernels(tiles, block, heads, queries, keys, 0.0 if key is None else rate)
    words_2 = jnp.zeros(2, jnp.uint32) if key is None else jax.random.key_data(key)
    visible_BQK = padded(jnp.broadcast_to(visible_BQK, (rows, queries, keys)), block, block)
    inputs = (padded(x, block, wide) for x in (query_BHQE, key_BHKE, value_BHKE))
    return _attended(kernels, *varying_alike(*inputs, visible_BQK, words_2))[:, :, :queries, :width]


def padded(x: jax.Array, *multiples: int) -> jax.Array:
    """With zeros, until the last axes are multiples of these."""
    spare = [(0, -size % multiple) for size, multiple in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(spare)) + spare)


class _Given(NamedTuple):
    """What every kernel reads. I counts the blocks of the side that programs own, and J those of the other."""

    query: Ref
    key: Ref
    value: Ref
    visible: Ref  # [B, I·M, J·N]
    span: Ref  # [B, I, 2]: the first block to visit, and the one after the last
    words: Ref  # of the dropout key


@dataclasses.dataclass(frozen=True)
class _Kernels:
    tiles: Tiles
    block: int
    heads: int
    queries: int  # before padding, as dropout counts them
    keys: int
    rate: float

    def forward(self, place: Sequence[jax.Array], given: _Given, mixed: Ref, log_sum: Ref) -> None:
        tiles, own = self.tiles, functools.partial(self._rows, place, place[0])
        query_ME = tiles.load(own(given.query))

        def visit(other: jax.Array, state: _Running) -> _Running:
            before_M, sum_M, mixed_ME = state
            theirs, visible_MN = functools.partial(self._rows, place, other), self._visible(place, other, given)
            scores_MN = jnp.where(visible_MN, tiles.product(query_ME, theirs(given.key), True), MASKED)
            top_M = jnp.maximum(before_M, scores_MN.max(1))
            weights_MN = jnp.where(visible_MN, jnp.exp(scores_MN - _spread(top_M, 0, scores_MN)), 0)
            fade_M = jnp.exp(before_M - top_M)
            added_ME = tiles.product(self._dropout(place, other, given)(weights_MN), theirs(given.value))
            return top_M, fade_M * sum_M + weights_MN.sum(1), _spread(fade_M, 0, mixed_ME) * mixed_ME + added_ME

        start = (jnp.full(self.block, MASKED, jnp.float32), _zeros(self.block), _zeros(query_ME.shape))
        top_M, sum_M, mixed_ME = self._visited(place, given, visit, start)
        sum_M = jnp.maximum(sum_M, 1)  # The top score adds 1, so this changes only a query that sees nothing.
        tiles.store(own(mixed), mixed_ME * _spread(1 / sum_M, 0, mixed_ME))
        tiles.store(own(log_sum), top_M + jnp.log(sum_M))

    def to_queries(
        self, place: Sequence[jax.Array], given: _Given, d_mixed: Ref, log_sum: Ref, mean: Ref, d_query: Ref
    ) -> None:
        tiles, own = self.tiles, functools.partial(self._rows, place, place[0])
        query_ME, d_mixed_ME, log_sum_M, mean_M = (
            tiles.load(own(ref)) for ref in (given.query, d_mixed, log_sum, mean)
        )

        def visit(other: jax.Array, total_ME: jax.Array) -> jax.Array:
            theirs = functools.partial(self._rows, place, other)
            scores_MN = tiles.product(query_ME, theirs(given.key), True)
            weights_MN = jnp.exp(scores_MN - _spread(log_sum_M, 0, scores_MN))
            weights_MN = jnp.where(self._visible(place, other, given), weights_MN, 0)
            d_weights_MN = self._dropout(place, other, given)(tiles.product(d_mixed_ME, theirs(given.value), True))
            d_scores_MN = weights_MN * (d_weights_MN - _spread(mean_M, 0, scores_MN))
            return total_ME + tiles.product(d_scores_MN, theirs(given.key))

        tiles.store(own(d_query), self._visited(place, given, visit, _zeros(query_ME.shape)))

    def to_keys(
        self, place: Sequence[jax.Array], given: _Given, d_mixed: Ref, log_sum: Ref, mean: Ref, d_key: Ref, d_value: Ref
    ) -> None:
        """Its tiles have a row for each key, so that nothing it computes has to be transposed."""
        tiles, own = self.tiles, functools.partial(self._rows, place, place[0])
        key_ME, value_ME = tiles.load(own(given.key)), tiles.load(own(given.value))

        def visit(other: jax.Array, totals: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            theirs, dropout = functools.partial(self._rows, place, other), self._dropout(place, other, given, True)
            scores_MN = tiles.product(key_ME, theirs(given.query), True)
            weights_MN = jnp.exp(scores_MN - _spread(tiles.load(theirs(log_sum), 1), 1, scores_MN))
            weights_MN = jnp.where(self._visible(place, other, given), weights_MN, 0)
            d_weights_MN = dropout(tiles.product(value_ME, theirs(d_mixed), True))
            d_scores_MN = weights_MN * (d_weights_MN - _spread(tiles.load(theirs(mean), 1), 1, scores_MN))
            return (
                totals[0] + tiles.product(d_scores_MN, theirs(given.query)),
                totals[1] + tiles.product(dropout(weights_MN), theirs(d_mixed)),
            )

        d_key_ME, d_value_ME = self._visited(place, given, visit, (_zeros(key_ME.shape), _zeros(key_ME.shape)))
        tiles.store(own(d_key), d_key_ME)
        tiles.store(own(d_value), d_value_ME)

    def run(
        self, kernel: Callable[..., None], given: _Given, further: Sequence[jax.Array], like: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        """With a program for each block of the mask's rows, head and row. The outputs have the types of `like`."""
        count = len(given)

        def flat(tiles: Tiles, place: Sequence[jax.Array], *refs: Ref) -> None:
            kernel(dataclasses.replace(self, tiles=tiles), place, _Given(*refs[:count]), *refs[count:])

        flat.__name__ = f"attention_{kernel.__name__}"  # The name in profiles.
        rows, blocks, _ = given.span.shape
        varying = jax.typeof(given.query).manual_axis_type
        outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying) for x in like]
        return self.tiles.launch(flat, (blocks, self.heads, rows), (*given, *further), outputs)

    def given(self, inputs: Sequence[jax.Array], visible_BMN: jax.Array, words_2: jax.Array) -> _Given:
        rows, owned, others = visible_BMN.shape
        live_BIJ = visible_BMN.reshape(rows, owned // self.block, self.block, -1, self.block).any((2, 4))
        count = others // self.block
        first_BI = jnp.where(live_BIJ, jnp.arange(count), count).min(2)
        end_BI = jnp.where(live_BIJ, jnp.arange(count) + 1, 0).max(2)
        query, key, value = inputs
        return _Given(query, key, value, visible_BMN.astype(jnp.int8), jnp.stack([first_BI, end_BI], 2), words_2)

    def _rows(self, place: Sequence[jax.Array], number: jax.Array, ref: Ref) -> Ref:
        _, head, row = place
        return self.tiles.part(ref, row, head, pl.ds(number * self.block, self.block))

    def _visible(self, place: Sequence[jax.Array], other: jax.Array, given: _Given) -> jax.Array:
        own, _, row = place
        down, across = (pl.ds(number * self.block, self.block) for number in (own, other))
        return self.tiles.load(self.tiles.part(given.visible, row, down, across)) != 0

    def _visited(
        self, place: Sequence[jax.Array], given: _Given, visit: Callable[..., _State], start: _State
    ) -> _State:
        own, _, row = place
        first, end = given.span[row, own, 0], given.span[row, own, 1]
        return jax.lax.fori_loop(first, end, visit, jax.tree.map(lambda x: varying_alike(x, first)[0], start))

    def _dropout(
        self, place: Sequence[jax.Array], other: jax.Array, given: _Given, by_key: bool = False
    ) -> Callable[[jax.Array], jax.Array]:
        if not self.rate:
            return lambda x_MN: x_MN
        own, head, row = place
        down, across = (
            number * self.block + jax.lax.broadcasted_iota(jnp.int32, (self.block, self.block), axis)
            for axis, number in enumerate((own, other))
        )
        query_MN, key_MN = (across, down) if by_key else (down, across)
        index_MN = ((row * self.heads + head) * self.queries + query_MN) * self.keys + key_MN
        kept_MN = is_kept(given.words[0], given.words[1], index_MN.astype(jnp.uint32), self.rate)
        return lambda x_MN: jnp.where(kept_MN, x_MN * (1 / (1 - self.rate)), 0)


def _zeros(shape: int | tuple[int, ...]) -> jax.Array:
    return jnp.zeros(shape, jnp.float32)


def _spread(vector: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    """A tile that varies along `axis` alone."""
    return jax.lax.broadcast_in_dim(vector, like.shape, (axis,))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attended(kernels: _Kernels, *arrays: jax.Array) -> jax.Array:
    return _forward(kernels, *arrays)[0]


@functools.partial(jax.jit, static_argnums=0)  # So that a model's layers share one trace of each kernel.
def _forward(kernels: _Kernels, *arrays: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    *inputs, visible_BQK, words_2 = arrays
    like = (inputs[0], _zeros(inputs[0].shape[:3]))
    mixed_BHQE, log_sum_BHQ = kernels.run(_Kernels.forward, kernels.given(inputs, visible_BQK, words_2), (), like)
    return mixed_BHQE, (*arrays, mixed_BHQE, log_sum_BHQ)


@functools.partial(jax.jit, static_argnums=0)
def _backward(kernels: _Kernels, kept: tuple[jax.Array, ...], d_mixed_BHQE: jax.Array) -> tuple[jax.Array | None, ...]:
    *inputs, visible_BQK, words_2, mixed_BHQE, log_sum_BHQ = kept
    # The mean of the weights' gradients under the weights, which the softmax's gradient subtracts.
    mean_BHQ = jnp.sum(d_mixed_BHQE.astype(jnp.float32) * mixed_BHQE, -1)
    further = (d_mixed_BHQE, log_sum_BHQ, mean_BHQ)
    by_query, by_key = (kernels.given(inputs, mask, words_2) for mask in (visible_BQK, visible_BQK.swapaxes(1, 2)))
    d_query = kernels.run(_Kernels.to_queries, by_query, further, inputs[:1])
    return *d_query, *kernels.run(_Kernels.to_keys, by_key, further, inputs[1:]), None, None


_attended.defvjp(_forward, _backward)
