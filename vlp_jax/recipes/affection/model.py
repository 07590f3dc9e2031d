"""The original's 13 model classes, as one module."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.bert.model import Bert, BertConfig
from vlp_jax.data.idioms.idiom import CLASSES, Project
from vlp_jax.data.layout import Pack
from vlp_jax.nn.dropout import Dropout
from vlp_jax.nn.layers import dense, torch_uniform
from vlp_jax.nn.products import product
from vlp_jax.recipes.affection.readers import CoAttention, GumbelTree, IdiomRows, max_pooled
from vlp_jax.recipes.affection.settings import Variant

LITERAL, MASKED = "literal", "masked"  # the views
LATENT = "latent"  # among the logits, those of the candidate idioms


@dataclasses.dataclass(frozen=True)
class Head:
    name: str
    weights: tuple[float, ...]  # of its classes, in the cross-entropy


@dataclasses.dataclass(frozen=True)
class AffectionConfig:
    trunk: BertConfig
    project: Project
    variant: Variant
    heads: tuple[Head, ...]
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


class Prediction(NamedTuple):
    logits: dict[str, jax.Array]  # float32, by head
    merges_NK: jax.Array | None  # of a tree: the pair that each level joins, for an idiom's first w - 1 levels


class NormedDense(nn.Module):
    """Weight normalisation with one length for the whole matrix."""

    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_ND: jax.Array) -> jax.Array:
        direction = self.param("direction", torch_uniform(x_ND.shape[1]), (x_ND.shape[1], self.width))
        length = jnp.linalg.norm(direction)
        kernel = direction * (self.param("length", lambda _: length) / length)
        output_NC = product("nd,dc->nc", x_ND, kernel, self.dtype)
        return output_NC + self.param("bias", nn.initializers.zeros, (self.width,))


class Classifier(nn.Module):
    classes: int
    dropout: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_ND: jax.Array) -> jax.Array:
        x_ND = nn.relu(NormedDense(x_ND.shape[1], self.dtype, name="hidden")(x_ND))
        return NormedDense(self.classes, self.dtype, name="output")(Dropout(self.dropout)(x_ND))


class Affection(nn.Module):
    config: AffectionConfig
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pack: Pack, gumbel_KNW: jax.Array | None = None) -> Prediction:
        config, variant, width_N = self.config, self.config.variant, pack["width"]
        width, std = config.trunk.width, config.trunk.init_std
        trunk = Bert(config.trunk, self.dropout, self.dtype, name="trunk")
        states = {
            view: trunk(pack[view]["ids"], pack[view]["positions"], pack[view]["segments"], pack[view].get("read"))
            for view in config.views
        }
        if self.is_initializing():
            trunk.pool(states[LITERAL])  # Checkpoints have the pooler, which nothing reads.

        span, merges_NK, logits = IdiomRows.end_to_end(width_N, len(pack["places"])), None, {}
        if variant.reader.startswith("coattention"):
            whole = pack["context"] if variant.reader == "coattention-full" else None
            other = IdiomRows.of(whole["start"], whole["count"], len(whole["places"])) if whole else span
            reader = CoAttention(std, self.dtype, name="coattention")
            own_ND, context_ND = reader(states[LITERAL], span, states[MASKED], other)
        elif variant.reader == "compose":
            tree = GumbelTree(std, self.dtype, name="tree")
            levels = [(level["example"], level["place"]) for _, level in sorted(pack["levels"].items())]
            own_ND, merges_NK = tree(states[LITERAL], width_N, levels, gumbel_KNW)
        else:
            own_ND = max_pooled(states[LITERAL], span)
        state_ND = jnp.tanh(dense(width, std, self.dtype, "literal_channel")(own_ND))

        if variant.masked:
            if not variant.reader.startswith("coattention"):
                context_ND = max_pooled(states[MASKED], span)
            if variant.latent:
                logits[LATENT], idiom_ND = self._latent_idiom(context_ND)
                context_ND = jnp.concatenate([context_ND, idiom_ND], axis=1)
            context_ND = jnp.tanh(dense(width, std, self.dtype, "masked_channel")(context_ND))
            if variant.gate:
                share_ND = nn.sigmoid(self.param("gate", nn.initializers.constant(1 / width), (width,)) * state_ND)
                state_ND = share_ND * state_ND + (1 - share_ND) * context_ND
            else:
                state_ND = jnp.concatenate([state_ND, context_ND], axis=1)
            state_ND = jnp.tanh(dense(width, std, self.dtype, "joint")(state_ND))
        for head in config.heads:
            classes = len(CLASSES[config.project][head.name])
            logits[head.name] = Classifier(classes, self.dropout, self.dtype, name=f"{head.name}_head")(state_ND)
        return Prediction(logits, merges_NK)

    @nn.nowrap
    def _latent_idiom(self, context_ND: jax.Array) -> tuple[jax.Array, jax.Array]:
        config, normal = self.config, nn.initializers.normal(self.config.trunk.init_std)
        table_CD = self.param("idioms", normal, (config.idiom_rows or len(config.candidates), config.trunk.width))
        table_CD = (table_CD[jnp.array(config.candidates)] if config.idiom_rows else table_CD).astype(self.dtype)
        logits_NC = product("nd,cd->nc", context_ND, table_CD, self.dtype)
        return logits_NC, jax.nn.softmax(logits_NC).astype(self.dtype) @ table_CD

    def probe(self) -> Prediction:
        two = jnp.arange(2)
        view = {"ids": two, "positions": two, "segments": jnp.ones((1, 2), jnp.int32)}
        levels = {str(level): {"example": 0 * two[level:], "place": two[: 2 - level]} for level in range(2)}
        context = {"start": two[:1], "count": two[1:] + 1, "places": two}
        return self(
            {LITERAL: view, MASKED: view, "width": two[1:] + 1, "places": two, "levels": levels, "context": context}
        )
