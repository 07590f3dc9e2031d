"""The idiom classifier: the original's 13 model classes, as one module.

BERT reads up to two views of an idiom: the literal one, and its passage with the idiom masked. A reader (max-pooling,
co-attention or a tree) makes one vector of each view, and the heads classify what those give together.
Shapes: N examples of a pack, W places of its longest idiom, S and T the states that are read of each view.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.bert.model import Bert, BertConfig
from vlp_jax.data.idioms.idiom import CLASSES, Project
from vlp_jax.data.packing import Pack
from vlp_jax.nn.layers import Dropout, dense, torch_dense, torch_uniform
from vlp_jax.nn.losses import mask_scores
from vlp_jax.nn.products import product
from vlp_jax.recipes.affection.settings import Variant

LITERAL, MASKED = "literal", "masked"  # the views
LATENT = "latent"  # among the logits, those of the candidate idioms


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    """One thing that the model classifies, such as sentiment."""

    name: str
    weights: tuple[float, ...]  # of its classes, in the cross-entropy


@dataclasses.dataclass(frozen=True)
class AffectionConfig:
    """The variant, heads and inputs of a model, as its card stores them."""

    trunk: BertConfig
    project: Project
    variant: Variant
    heads: tuple[HeadConfig, ...]
    use_context: bool = False
    max_txt_len: int = 128
    focal: bool = False
    candidates: tuple[int, ...] = ()  # the ids of the idioms that the latent idiom is a mixture of
    candidate_texts: tuple[str, ...] = ()  # The original's files do not have them.
    idiom_rows: int = 0  # The original's table has a row for every id. With 0, there is one for each candidate.

    @property
    def views(self) -> tuple[str, ...]:
        return (LITERAL, MASKED) if self.variant.masked else (LITERAL,)

    @property
    def reads_context(self) -> bool:
        return self.use_context or self.variant.masked


class AffectionOutput(NamedTuple):
    """What the model computes for a pack."""

    logits: dict[str, jax.Array]  # float32, by head
    merges_NK: jax.Array | None  # of a tree: the pair that each level joins, for an idiom's first w - 1 levels


class Affection(nn.Module):
    """BERT, the variant's reader, and a head for each kind of label."""

    config: AffectionConfig
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pack: Pack, gumbel_KNW: jax.Array | None = None) -> AffectionOutput:
        config = self.config
        trunk = Bert(config.trunk, self.dropout, self.dtype, name="trunk")
        states = {
            view: trunk(pack[view]["ids"], pack[view]["positions"], pack[view]["segments"], pack[view].get("read"))
            for view in config.views
        }
        if self.is_initializing():
            trunk.pool(states[LITERAL])  # Checkpoints have the pooler, which nothing reads.

        literal_ND, context_ND, merges_NK = self._read(states, pack, gumbel_KNW)
        state_ND = self._channel("literal_channel", literal_ND)
        logits = {}
        if context_ND is not None:
            if config.variant.latent:
                logits[LATENT], idiom_ND = self._latent_idiom(context_ND)
                context_ND = jnp.concatenate([context_ND, idiom_ND], axis=1)
            state_ND = self._join(state_ND, self._channel("masked_channel", context_ND))
        for head in config.heads:
            classes = len(CLASSES[config.project][head.name])
            logits[head.name] = AffectionHead(classes, self.dropout, self.dtype, name=f"{head.name}_head")(state_ND)
        return AffectionOutput(logits, merges_NK)

    def probe(self) -> AffectionOutput:
        """Run on one idiom of two pieces, so that `init` makes every parameter."""
        two = jnp.arange(2)
        view = {"ids": two, "positions": two, "segments": jnp.ones((1, 2), jnp.int32)}
        levels = {str(level): {"example": 0 * two[level:], "place": two[: 2 - level]} for level in range(2)}
        context = {"start": two[:1], "count": two[1:] + 1, "places": two}
        return self(
            {LITERAL: view, MASKED: view, "width": two[1:] + 1, "places": two, "levels": levels, "context": context}
        )

    @nn.nowrap
    def _read(
        self, states: dict[str, jax.Array], pack: Pack, gumbel_KNW: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
        """Return the literal view's vector, the masked view's if there is one, and the merges if a tree reads."""
        reader, std = self.config.variant.reader, self.config.trunk.init_std
        span = IdiomRows.end_to_end(pack["width"], len(pack["places"]))
        if reader.startswith("coattention"):
            masked = span
            if reader == "coattention-full":
                context = pack["context"]
                masked = IdiomRows.of(context["start"], context["count"], len(context["places"]))
            attend = CoAttention(std, self.dtype, name="coattention")
            literal_ND, context_ND = attend(states[LITERAL], span, states[MASKED], masked)
            return literal_ND, context_ND, None
        if reader == "compose":
            tree = GumbelTree(std, self.dtype, name="tree")
            levels = [nodes for _, nodes in sorted(pack["levels"].items())]
            literal_ND, merges_NK = tree(states[LITERAL], pack["width"], levels, gumbel_KNW)
        else:
            literal_ND, merges_NK = _max_pool(states[LITERAL], span), None
        return literal_ND, _max_pool(states[MASKED], span) if MASKED in states else None, merges_NK

    @nn.nowrap
    def _channel(self, name: str, x_ND: jax.Array) -> jax.Array:
        return jnp.tanh(dense(self.config.trunk.width, self.config.trunk.init_std, self.dtype, name)(x_ND))

    @nn.nowrap
    def _join(self, literal_ND: jax.Array, context_ND: jax.Array) -> jax.Array:
        """Return one vector of the two views', which a gate mixes or which are laid side by side."""
        if not self.config.variant.gate:
            return self._channel("joint", jnp.concatenate([literal_ND, context_ND], axis=1))
        width = self.config.trunk.width
        share_ND = nn.sigmoid(self.param("gate", nn.initializers.constant(1 / width), (width,)) * literal_ND)
        return self._channel("joint", share_ND * literal_ND + (1 - share_ND) * context_ND)

    @nn.nowrap
    def _latent_idiom(self, context_ND: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the logits of the candidate idioms, and the mixture of their vectors that those give."""
        config = self.config
        shape = (config.idiom_rows or len(config.candidates), config.trunk.width)
        table_CD = self.param("idioms", nn.initializers.normal(config.trunk.init_std), shape)
        table_CD = (table_CD[jnp.array(config.candidates)] if config.idiom_rows else table_CD).astype(self.dtype)
        logits_NC = product("nd,cd->nc", context_ND, table_CD, self.dtype)
        return logits_NC, jax.nn.softmax(logits_NC).astype(self.dtype) @ table_CD


class AffectionHead(nn.Module):
    """A classifier of two layers."""

    classes: int
    dropout: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_ND: jax.Array) -> jax.Array:
        x_ND = nn.relu(NormedDense(x_ND.shape[1], self.dtype, name="hidden")(x_ND))
        return NormedDense(self.classes, self.dtype, name="output")(Dropout(self.dropout)(x_ND))


class NormedDense(nn.Module):
    """A dense layer with weight normalisation, which has one length for the whole matrix."""

    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_ND: jax.Array) -> jax.Array:
        direction = self.param("direction", torch_uniform(x_ND.shape[1]), (x_ND.shape[1], self.width))
        length = jnp.linalg.norm(direction)
        kernel = direction * (self.param("length", lambda _: length) / length)
        output_NC = product("nd,dc->nc", x_ND, kernel, self.dtype)
        return output_NC + self.param("bias", nn.initializers.zeros, (self.width,))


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
        """Return the rows of examples that lie one after another, with no gaps."""
        return cls.of(count_N.cumsum() - count_N, count_N, places)


def _max_pool(states_SD: jax.Array, span: IdiomRows) -> jax.Array:
    return jnp.max(states_SD[span.rows_NW], axis=1, where=span.real_NW[:, :, None], initial=-jnp.inf)


class CoAttention(nn.Module):
    """A summary of each view, in which a token weighs by its best match in the other view."""

    init_std: float
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, literal_SD: jax.Array, literal: IdiomRows, masked_TD: jax.Array, masked: IdiomRows
    ) -> tuple[jax.Array, ...]:
        projected_NID = dense(masked_TD.shape[1], self.init_std, self.dtype, "affinity")(masked_TD)[masked.rows_NW]
        literal_NWD, masked_NID = literal_SD[literal.rows_NW], masked_TD[masked.rows_NW]
        affinity_NIW = product("nid,nwd->niw", projected_NID, literal_NWD, self.dtype)
        affinity_NIW = mask_scores(affinity_NIW, masked.real_NW[:, :, None] & literal.real_NW[:, None, :])
        return tuple(
            jnp.einsum("nw,nwd->nd", jax.nn.softmax(affinity_NIW.max(axis)).astype(self.dtype), states_NWD)
            for axis, states_NWD in ((1, literal_NWD), (2, masked_NID))
        )


class Lstm(nn.Module):
    """PyTorch's cell, with its two biases, along each example's rows."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_SD: jax.Array, rows_NW: jax.Array) -> jax.Array:
        """Return the hidden state and the cell at each place, as [N, W, 2, D]."""
        width = x_SD.shape[1]
        uniform = torch_uniform(width)
        input_SG = torch_dense(width, 4 * width, self.dtype, "input")(x_SD)
        kernel_DG = self.param("kernel", uniform, (width, 4 * width)).astype(self.dtype)
        input_WNG = input_SG[rows_NW.T] + self.param("bias", uniform, (4 * width,))

        def step(state_N2D: jax.Array, input_NG: jax.Array) -> tuple[jax.Array, jax.Array]:
            i, f, u, o = jnp.split(input_NG + state_N2D[:, 0].astype(self.dtype) @ kernel_DG, 4, axis=1)
            cell_ND = nn.sigmoid(f) * state_N2D[:, 1] + nn.sigmoid(i) * jnp.tanh(u)
            state_N2D = jnp.stack([nn.sigmoid(o) * jnp.tanh(cell_ND), cell_ND], axis=1)
            return state_N2D, state_N2D

        empty_N2D = jnp.zeros_like(input_WNG[0, :, : 2 * width]).reshape(-1, 2, width)
        return jax.lax.scan(step, empty_N2D, input_WNG)[1].swapaxes(0, 1)


class GumbelTree(nn.Module):
    """Choi et al.'s Gumbel Tree-LSTM. A level holds only the P nodes that exist, end to end, and so has no padding."""

    init_std: float
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x_SD: jax.Array, width_N: jax.Array, levels: Sequence[Pack], gumbel_KNW: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """Return the root's state, and the pair that each level merges, [N, W - 1]. Without noise, that is the best.

        `levels` has the leaves and then the nodes after each merge: each node's "example", and its "place" in that.
        """
        places, width = len(levels), x_SD.shape[1]
        parent = dense(10 * width, self.init_std, self.dtype, "parent")
        query = dense(1, self.init_std, self.dtype, "query", use_bias=False)
        span = IdiomRows.end_to_end(width_N, places)
        nodes_P2E = self._leaves(x_SD, width_N, span, levels[0])
        root_NE = nodes_P2E[span.rows_NW[:, 0], 0]
        merges = []
        for level, nodes in enumerate(levels[1:]):
            example_P, place_P = nodes["example"], nodes["place"]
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
            chosen_NJ, merge_N = _choose_merge(scores_NJ, span.real_NW, noise_NJ)
            # In this form the straight-through gradient reaches the choice through all three factors.
            chosen_P, passed_P = (of_NJ[example_P, place_P, None, None] for of_NJ in (chosen_NJ, chosen_NJ.cumsum(1)))
            nodes_P2E = chosen_P * parents_P2E + (1 - passed_P) * left_P2E + (passed_P - chosen_P) * right_P2E
            root_NE = jnp.where(pairs_N[:, None] == 1, nodes_P2E[span.rows_NW[:, 0], 0], root_NE)
            merges.append(merge_N)
        return root_NE, jnp.stack(merges, axis=1)

    @nn.nowrap
    def _leaves(self, x_SD: jax.Array, width_N: jax.Array, span: IdiomRows, leaves: Pack) -> jax.Array:
        """Return each leaf's hidden state and cell, from an LSTM in each direction."""
        example_P, place_P = leaves["example"], leaves["place"]
        mirrored_NW = jnp.maximum(width_N[:, None] - 1 - jnp.arange(span.rows_NW.shape[1]), 0)
        forward = Lstm(self.dtype, name="forward")(x_SD, span.rows_NW)
        backward = Lstm(self.dtype, name="backward")(x_SD, jnp.take_along_axis(span.rows_NW, mirrored_NW, 1))
        return jnp.concatenate([forward[example_P, place_P], backward[example_P, mirrored_NW[example_P, place_P]]], 2)


def _choose_merge(scores_NJ: jax.Array, real_NJ: jax.Array, noise_NJ: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Return the best pair, as one-hot and as a number. With noise, the one-hot has the gradient of the softmax."""
    scores_NJ = mask_scores(scores_NJ if noise_NJ is None else scores_NJ + noise_NJ, real_NJ)
    best_N = scores_NJ.argmax(1)
    hard_NJ = jax.nn.one_hot(best_N, scores_NJ.shape[1])
    if noise_NJ is None:
        return hard_NJ, best_N
    soft_NJ = jax.nn.softmax(scores_NJ)
    return hard_NJ + (soft_NJ - jax.lax.stop_gradient(soft_NJ)), best_N
