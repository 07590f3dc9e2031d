"""BERT on packed rows, and the prediction heads that the systems put on it."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.attention import same_segment
from vlp_jax.nn.block import Block
from vlp_jax.nn.layers import ACTIVATIONS, Dropout, dense, layer_norm, torch_dense
from vlp_jax.nn.products import product

ModelType = Literal["bert", "roberta", "xlm-roberta", "camembert", "distilbert"]
ROBERTAS = ("roberta", "xlm-roberta", "camembert")


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """The sizes and options of a BERT, or of one of its relatives."""

    vocab_size: int
    width: int
    layers: int
    heads: int
    ffn_width: int
    positions: int = 512  # that a text can take
    token_types: int = 2
    activation: str = "gelu"
    norm_eps: float = 1e-12
    init_std: float = 0.02
    # An index knows its model by the config's repr, so a field that is added here stays out of that.
    model_type: ModelType = dataclasses.field(default="bert", repr=False)
    padding_id: int = dataclasses.field(default=0, repr=False)

    @property
    def first_position(self) -> int:
        """The row of the position table that a text's first token takes."""
        return self.padding_id + 1 if self.model_type in ROBERTAS else 0


class Embeddings(nn.Module):
    """The normalised sum of each token's word, position and type vectors."""

    config: BertConfig
    dtype: DTypeLike

    def setup(self) -> None:
        config = self.config
        normal = nn.initializers.normal(config.init_std)
        self.words = self.param("words", normal, (config.vocab_size, config.width))
        self.positions = self.param("positions", normal, (config.first_position + config.positions, config.width))
        if config.token_types:
            self.types = self.param("types", normal, (config.token_types, config.width))
        self.norm = layer_norm(config.norm_eps, self.dtype)

    def __call__(self, ids_T: jax.Array, positions_T: jax.Array, types_T: jax.Array | int = 0) -> jax.Array:
        words_TD = self.words[ids_T]
        # As in PyTorch, looking up the padding token sends it no gradient.
        words_TD = jnp.where(ids_T[:, None] == self.config.padding_id, jax.lax.stop_gradient(words_TD), words_TD)
        x_TD = words_TD + self.positions[self.config.first_position :][positions_T]
        return self.norm(x_TD + self.types[types_T] if self.config.token_types else x_TD)


class Encoder(nn.Module):
    """The embeddings' dropout and the blocks."""

    config: BertConfig
    dropout: float
    dtype: DTypeLike
    attention_dropout: float | None = None

    @nn.compact
    def __call__(self, x_TD: jax.Array, visible_BLL: jax.Array, read_M: jax.Array | None = None) -> jax.Array:
        """Return the last hidden states: at the slots `read_M`, or else at all."""
        config = self.config
        x_TD = Dropout(self.dropout)(x_TD)
        for i in range(config.layers):
            block = Block(
                config.heads,
                config.ffn_width,
                config.activation,
                config.norm_eps,
                dropout=self.dropout,
                attention_dropout=self.attention_dropout,
                init_std=config.init_std,
                dtype=self.dtype,
                name=f"layer_{i}",
            )
            x_TD = block(x_TD, visible_BLL, read_M if i == config.layers - 1 else None)
        return x_TD


class Bert(nn.Module):
    """The trunk: embeddings, encoder and pooler. Tokens see only those of their own segment."""

    config: BertConfig
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32
    attention_dropout: float | None = None

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config, self.dtype)
        self.encoder = Encoder(self.config, self.dropout, self.dtype, self.attention_dropout)
        self.pooler = dense(self.config.width, self.config.init_std, self.dtype)

    def __call__(
        self, ids_T: jax.Array, positions_T: jax.Array, segments_BL: jax.Array, read_M: jax.Array | None = None
    ) -> jax.Array:
        return self.encoder(self.embeddings(ids_T, positions_T), same_segment(segments_BL), read_M)

    def pool(self, first_ND: jax.Array) -> jax.Array:
        """Return each example's pooled vector, from the state of its first token."""
        return jnp.tanh(self.pooler(first_ND))

    def probe(self) -> jax.Array:
        """Run every parameter on a made-up input: for `init`, and to check converted weights."""
        return self.pool(self(jnp.arange(2), jnp.arange(2), jnp.ones((1, 2), jnp.int32)))


def head_dense(config: BertConfig, width: int, dtype: DTypeLike, torch_init: bool, name: str) -> nn.Dense:
    """Return a head's dense layer, initialised as PyTorch's default (LightningDOT) or as BERT's (UNITER)."""
    return torch_dense(config.width, width, dtype, name) if torch_init else dense(width, config.init_std, dtype, name)


class Transform(nn.Module):
    """The dense layer, activation and norm with which every prediction head begins."""

    config: BertConfig
    dtype: DTypeLike
    activation: str = "gelu"
    torch_init: bool = False

    @nn.compact
    def __call__(self, x_MD: jax.Array) -> jax.Array:
        x_MD = head_dense(self.config, self.config.width, self.dtype, self.torch_init, "dense")(x_MD)
        return layer_norm(self.config.norm_eps, self.dtype, "norm")(ACTIVATIONS[self.activation](x_MD))


class TiedHead(nn.Module):
    """A head whose output matrix is one of the trunk's input matrices: the word table, or the feature projection."""

    config: BertConfig
    dtype: DTypeLike = jnp.float32
    activation: str = "gelu"
    torch_init: bool = False
    biased: bool = True

    @nn.compact
    def __call__(self, x_MD: jax.Array, table_VD: jax.Array) -> jax.Array:
        x_MD = Transform(self.config, self.dtype, self.activation, self.torch_init, name="transform")(x_MD)
        output_MV = product("md,vd->mv", x_MD, table_VD, self.dtype)
        return output_MV + self.param("bias", nn.initializers.zeros, (len(table_VD),)) if self.biased else output_MV


class BertWithHead(nn.Module):
    """The network of a BERT file: the trunk and the head that predicts words."""

    config: BertConfig

    def setup(self) -> None:
        self.trunk = Bert(self.config)
        self.mlm_head = TiedHead(self.config, activation=self.config.activation)

    def probe(self) -> jax.Array:
        return self.mlm_head(self.trunk.probe(), self.trunk.embeddings.words)
