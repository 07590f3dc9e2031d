"""BART on packed rows. The encoder's and the decoder's rows are filled apart from each other."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.attention import CrossRows, Memory
from vlp_jax.nn.block import Block
from vlp_jax.nn.layers import Dropout, layer_norm

POSITION_OFFSET = 2  # The position tables' first rows are never read.
_PAD = 1
_NORM_EPS = 1e-5


@dataclasses.dataclass(frozen=True)
class StackConfig:
    """The sizes of the encoder or of the decoder."""

    layers: int
    heads: int
    ffn_width: int


@dataclasses.dataclass(frozen=True)
class BartConfig:
    """The sizes and options of a BART."""

    vocab_size: int
    width: int
    encoder: StackConfig
    decoder: StackConfig
    positions: int = 1024
    activation: str = "gelu"
    init_std: float = 0.02


@dataclasses.dataclass(frozen=True)
class Dropouts:
    """BART's three dropout rates."""

    states: float = 0.0
    attention: float = 0.0
    activation: float = 0.0


class Stack(nn.Module):
    """The encoder or, when it is called with a memory, the decoder."""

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
        config, sizes = self.config, self.sizes
        normal = nn.initializers.normal(config.init_std)
        table = self.param("positions", normal, (config.positions + POSITION_OFFSET, config.width))
        x_TD = layer_norm(_NORM_EPS, self.dtype, "norm")(words_TD + table[positions_T + POSITION_OFFSET])
        x_TD = Dropout(self.dropouts.states)(x_TD)
        for i in range(sizes.layers):
            block = Block(
                sizes.heads,
                sizes.ffn_width,
                config.activation,
                _NORM_EPS,
                dropout=self.dropouts.states,
                attention_dropout=self.dropouts.attention,
                activation_dropout=self.dropouts.activation,
                init_std=config.init_std,
                dtype=self.dtype,
                name=f"layer_{i}",
            )
            x_TD = block(x_TD, visible_BLL, read_M if i == sizes.layers - 1 else None, memory)
        return x_TD


class Bart(nn.Module):
    """The trunk: an encoder and a decoder that share one word table."""

    config: BartConfig
    dropouts: Dropouts = Dropouts()
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config = self.config
        self.words = self.param("words", nn.initializers.normal(config.init_std), (config.vocab_size, config.width))
        self.encoder = Stack(config, config.encoder, self.dropouts, self.dtype)
        self.decoder = Stack(config, config.decoder, self.dropouts, self.dtype)

    def look_up(self, *ids: jax.Array) -> list[jax.Array]:
        """Return the word vectors of several lists at once: each look-up costs a gradient as large as the table."""
        ids_T = jnp.concatenate(ids)
        words_TD = self.words[ids_T]
        # As PyTorch's padding index, looking this row up sends it no gradient.
        words_TD = jnp.where(ids_T[:, None] == _PAD, jax.lax.stop_gradient(words_TD), words_TD)
        return list(jax.lax.split(words_TD, [len(part) for part in ids]))

    def probe(self) -> jax.Array:
        slots = jnp.arange(2)
        visible = jnp.ones((1, 2, 2), bool)
        (words_TD,) = self.look_up(slots)
        memory = Memory(self.encoder(words_TD, slots, visible), visible, CrossRows(slots[None]))
        return self.decoder(words_TD, slots, visible, memory)


class PlainBart(nn.Module):
    """The network of a BART file: the trunk alone."""

    config: BartConfig

    def setup(self) -> None:
        self.trunk = Bart(self.config)

    def probe(self) -> jax.Array:
        return self.trunk.probe()
