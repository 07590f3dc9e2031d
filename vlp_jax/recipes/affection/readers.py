"""The ways to make one vector of an idiom's states. N is a pack's examples, and W the places of its longest idiom."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.layers import dense, torch_dense, torch_uniform
from vlp_jax.nn.losses import excluding
from vlp_jax.nn.products import product


class IdiomRows(NamedTuple):
    """Each example's consecutive rows of a flat array. An example that is padding has one, which keeps it finite."""

    rows_NW: jax.Array
    real_NW: jax.Array

    @classmethod
    def of(cls, start_N: jax.Array, count_N: jax.Array, places: int) -> "IdiomRows":
        real_NW = jnp.arange(places) < jnp.maximum(count_N, 1)[:, None]
        return cls(jnp.where(real_NW & (count_N > 0)[:, None], start_N[:, None] + jnp.arange(places), 0), real_NW)

    @classmethod
    def end_to_end(cls, count_N: jax.Array, places: int) -> "IdiomRows":
        return cls.of(count_N.cumsum() - count_N, count_N, places)


def max_pooled(states_SD: jax.Array, span: IdiomRows) -> jax.Array:
    return jnp.max(states_SD[span.rows_NW], axis=1, where=span.real_NW[:, :, None], initial=-jnp.inf)


class CoAttention(nn.Module):
    init_std: float
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, literal_SD: jax.Array, own: IdiomRows, masked_TD: jax.Array, other: IdiomRows
    ) -> tuple[jax.Array, ...]:
        """A summary of each side, in which a token weighs by its best match on the other side."""
        projected_NID = dense(masked_TD.shape[1], self.init_std, self.dtype, "affinity")(masked_TD)[other.rows_NW]
        literal_NWD, masked_NID = literal_SD[own.rows_NW], masked_TD[other.rows_NW]
        affinity_NIW = product("nid,nwd->niw", projected_NID, literal_NWD, self.dtype)
        affinity_NIW = excluding(affinity_NIW, other.real_NW[:, :, None] & own.real_NW[:, None, :])
        return tuple(
            jnp.einsum("nw,nwd->nd", jax.nn.softmax(affinity_NIW.max(axis)).astype(self.dtype), states_NWD)
            for axis, states_NWD in ((1, literal_NWD), (2, masked_NID))
        )


class Lstm(nn.Module):
    """PyTorch's cell, with its two biases, along each example's rows."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_SD: jax.Array, rows_NW: jax.Array) -> jax.Array:
        """[N, W, 2, D]: the hidden state and the cell at each place."""
        width = x_SD.shape[1]
        uniform = torch_uniform(width)
        given_SG = torch_dense(width, 4 * width, self.dtype, "input")(x_SD)
        kernel_DG = self.param("kernel", uniform, (width, 4 * width)).astype(self.dtype)
        given_WNG = given_SG[rows_NW.T] + self.param("bias", uniform, (4 * width,))

        def step(state_N2D: jax.Array, given_NG: jax.Array) -> tuple[jax.Array, jax.Array]:
            i, f, u, o = jnp.split(given_NG + state_N2D[:, 0].astype(self.dtype) @ kernel_DG, 4, axis=1)
            cell_ND = nn.sigmoid(f) * state_N2D[:, 1] + nn.sigmoid(i) * jnp.tanh(u)
            state_N2D = jnp.stack([nn.sigmoid(o) * jnp.tanh(cell_ND), cell_ND], axis=1)
            return state_N2D, state_N2D

        empty_N2D = jnp.zeros_like(given_WNG[0, :, : 2 * width]).reshape(-1, 2, width)
        return jax.lax.scan(step, empty_N2D, given_WNG)[1].swapaxes(0, 1)


class GumbelTree(nn.Module):
    """Choi et al.'s Gumbel Tree-LSTM. A level holds only the nodes that exist, end to end, and so has no padding.

    `levels` has the leaves and then the nodes after each merge: each node's example, and its place in that example.
    """

    init_std: float
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x_SD: jax.Array, width_N: jax.Array, levels: Sequence[Any], gumbel_KNW: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The root's state, and [N, W - 1] the pair that each level merges. Without noise, it is the best one."""
        places, width = len(levels), x_SD.shape[1]
        parent = dense(10 * width, self.init_std, self.dtype, "parent")
        query = dense(1, self.init_std, self.dtype, "query", use_bias=False)
        span, (example_P, place_P) = IdiomRows.end_to_end(width_N, places), levels[0]
        mirrored_NW = jnp.maximum(width_N[:, None] - 1 - jnp.arange(places), 0)
        forward = Lstm(self.dtype, name="forward")(x_SD, span.rows_NW)
        backward = Lstm(self.dtype, name="backward")(x_SD, jnp.take_along_axis(span.rows_NW, mirrored_NW, 1))
        nodes_P2E = jnp.concatenate(
            [forward[example_P, place_P], backward[example_P, mirrored_NW[example_P, place_P]]], 2
        )
        root_NE, merges = nodes_P2E[span.rows_NW[:, 0], 0], []

        for level, (example_P, place_P) in enumerate(levels[1:]):
            left_P2E, right_P2E = (nodes_P2E[span.rows_NW[example_P, place_P + side]] for side in (0, 1))
            gates_PG = parent(jnp.concatenate([left_P2E[:, 0], right_P2E[:, 0]], axis=1)).astype(jnp.float32)
            i, left, right, u, o = jnp.split(gates_PG, 5, axis=1)
            cell_PE = left_P2E[:, 1] * nn.sigmoid(left + 1) + right_P2E[:, 1] * nn.sigmoid(right + 1)
            cell_PE += jnp.tanh(u) * nn.sigmoid(i)
            parents_P2E = jnp.stack([nn.sigmoid(o) * jnp.tanh(cell_PE), cell_PE], axis=1)

            pairs_N = jnp.maximum(width_N - 1 - level, 0)
            span = IdiomRows.end_to_end(pairs_N, places - 1 - level)
            scores_NJ = query(parents_P2E[:, 0])[span.rows_NW, 0].astype(jnp.float32) * width**-0.5
            noise_NJ = None if gumbel_KNW is None else gumbel_KNW[level, :, : places - 1 - level]
            chosen_NJ, merge_N = _chosen(scores_NJ, span.real_NW, noise_NJ)
            # In this form the straight-through gradient reaches the choice through all three factors.
            chosen_P, passed_P = (of_NJ[example_P, place_P, None, None] for of_NJ in (chosen_NJ, chosen_NJ.cumsum(1)))
            nodes_P2E = chosen_P * parents_P2E + (1 - passed_P) * left_P2E + (passed_P - chosen_P) * right_P2E
            root_NE = jnp.where(pairs_N[:, None] == 1, nodes_P2E[span.rows_NW[:, 0], 0], root_NE)
            merges.append(merge_N)
        return root_NE, jnp.stack(merges, axis=1)


def _chosen(scores_NJ: jax.Array, real_NJ: jax.Array, noise_NJ: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """A choice as one-hot, and its number."""
    scores_NJ = excluding(scores_NJ if noise_NJ is None else scores_NJ + noise_NJ, real_NJ)
    hard_NJ, soft_NJ = jax.nn.one_hot(best_N := scores_NJ.argmax(1), scores_NJ.shape[1]), jax.nn.softmax(scores_NJ)
    return hard_NJ if noise_NJ is None else hard_NJ + (soft_NJ - jax.lax.stop_gradient(soft_NJ)), best_N
