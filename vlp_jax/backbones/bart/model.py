"""BART on packed rows. The encoder's and the decoder's rows are filled apart from each other."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.attention import Across, Memory
from vlp_jax.nn.block import Block
from vlp_jax.nn.dropout import Dropout
from vlp_jax.nn.layers import layer_norm

POSITION_OFFSET = 2  # The position tables' first rows are never read.
_PAD, _NORM_EPS = 1, 1e-5


@dataclasses.dataclass(frozen=True)
class StackConfig:
    layers: int
    heads: int
    ffn_width: int


@dataclasses.dataclass(frozen=True)
class BartConfig:
    vocab_size: int
    width: int
    encoder: StackConfig
    decoder: StackConfig
    positions: int = 1024
    activation: str = "gelu"
    init_std: float = 0.02


@dataclasses.dataclass(frozen=True)
class Dropouts:
    states: float = 0.0
    attention: float = 0.0
    activation: float = 0.0


class Stack(nn.Module):
    """The encoder, or with a memory the decoder."""

    config: BartConfig
    sizes: StackConfig
    dropouts: Dropouts
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self,
        words_TD: jax.Array,
        positions_T: jax.Array,
        visible_BLL: jax.Array,
        memory: Memory | None = None,
        read_M: jax.Array | None = None,
    ) -> jax.Array:
        c, sizes, rates = self.config, self.sizes, self.dropouts
        table = self.param("positions", nn.initializers.normal(c.init_std), (c.positions + POSITION_OFFSET, c.width))
        x_TD = layer_norm(_NORM_EPS, self.dtype, "norm")(words_TD + table[positions_T + POSITION_OFFSET])
        x_TD = Dropout(rates.states)(x_TD)
        options = (sizes.heads, sizes.ffn_width, c.activation, _NORM_EPS, rates.states, c.init_std, self.dtype)
        for i in range(sizes.layers):
            block = Block(
                *options, attention_dropout=rates.attention, activation_dropout=rates.activation, name=f"layer_{i}"
            )
            x_TD = block(x_TD, visible_BLL, read_M if i == sizes.layers - 1 else None, memory)
        return x_TD


class Bart(nn.Module):
    config: BartConfig
    dropouts: Dropouts = Dropouts()
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        c = self.config
        self.words = self.param("words", nn.initializers.normal(c.init_std), (c.vocab_size, c.width))
        self.encoder = Stack(c, c.encoder, self.dropouts, self.dtype)
        self.decoder = Stack(c, c.decoder, self.dropouts, self.dtype)

    def look_up(self, *ids: jax.Array) -> list[jax.Array]:
        """Several lists at once, since each look-up costs a gradient as large as the table."""
        ids_T = jnp.concatenate(ids)
        words_TD = self.words[ids_T]
        # As PyTorch's padding index, looking this row up sends it no gradient.
        words_TD = jnp.where(ids_T[:, None] == _PAD, jax.lax.stop_gradient(words_TD), words_TD)
        return list(jax.lax.split(words_TD, [len(part) for part in ids]))

    def probe(self) -> jax.Array:
        slots, visible = jnp.arange(2), jnp.ones((1, 2, 2), bool)
        (words_TD,) = self.look_up(slots)
        memory = Memory(self.encoder(words_TD, slots, visible), visible, Across(slots[None]))
        return self.decoder(words_TD, slots, visible, memory)


class PlainBart(nn.Module):
    """What a BART file holds."""

    config: BartConfig

    def setup(self) -> None:
        self.trunk = Bart(self.config)

    def probe(self) -> jax.Array:
        return self.trunk.probe()
