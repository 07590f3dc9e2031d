"""CLIP's image and text towers. A tower is a list of layers, so that its frozen ones can run apart from the rest."""

import dataclasses
import math

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.block import Block
from vlp_jax.nn.layers import layer_norm
from vlp_jax.nn.products import product

_normal = nn.initializers.normal


@dataclasses.dataclass(frozen=True)
class TowerConfig:
    """The sizes and options of one tower."""

    width: int
    layers: int
    heads: int
    ffn_width: int
    activation: str = "quick_gelu"
    norm_eps: float = 1e-5


@dataclasses.dataclass(frozen=True)
class ClipConfig:
    """The sizes of a CLIP, and how it normalises pixels."""

    image: TowerConfig
    text: TowerConfig
    embed_width: int
    patch: int
    grid: tuple[int, int]  # The patches down and across.
    vocab_size: int
    positions: int = 77
    pixel_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)  # For RGB values up to 1.
    pixel_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)

    @property
    def image_size(self) -> tuple[int, int]:
        return self.grid[0] * self.patch, self.grid[1] * self.patch


@flax.struct.dataclass
class TowerState:
    """A batch inside a tower, after `done` of its layers: the stem, the blocks, and the head."""

    states: jax.Array  # The input, then a flat token axis, and from the last block on a row for each input.
    read_B: jax.Array  # The position in each input whose state becomes its feature.
    done: int = flax.struct.field(pytree_node=False, default=0)

    @classmethod
    def of_images(cls, pixels_BHWC: jax.Array) -> "TowerState":
        return cls(pixels_BHWC, jnp.zeros(len(pixels_BHWC), jnp.int32))

    @classmethod
    def of_texts(cls, ids_BL: jax.Array) -> "TowerState":
        return cls(ids_BL, ids_BL.argmax(1))  # The end token has the largest id.


class _Patches(nn.Module):
    """The image tower's stem: a class token and the projected patches, with their positions."""

    config: ClipConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, pixels_BHWC: jax.Array) -> jax.Array:
        down, across = self.config.grid
        patch = self.config.patch
        width = self.config.image.width
        kernel = self.param("kernel", _normal((9 * patch**2) ** -0.5), (patch, patch, 3, width))
        first = self.param("first", _normal(width**-0.5), (width,))
        positions = self.param("positions", _normal(width**-0.5), (1 + down * across, width))
        patches = pixels_BHWC.reshape(-1, down, patch, across, patch * 3).swapaxes(2, 3).reshape(-1, 3 * patch**2)
        x_TD = patches.astype(self.dtype) @ kernel.reshape(-1, width).astype(self.dtype)
        x_BLD = x_TD.reshape(-1, down * across, width)
        x_BLD = jnp.concatenate([jnp.broadcast_to(first, (len(x_BLD), 1, width)), x_BLD], axis=1) + positions
        return layer_norm(self.config.image.norm_eps, self.dtype, "norm")(x_BLD.reshape(-1, width))


class _Words(nn.Module):
    """The text tower's stem: the words with their positions."""

    config: ClipConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, ids_BL: jax.Array) -> jax.Array:
        config = self.config
        words = self.param("words", _normal(0.02), (config.vocab_size, config.text.width))
        positions = self.param("positions", _normal(0.01), (config.positions, config.text.width))
        return (words[ids_BL] + positions[: ids_BL.shape[1]]).reshape(-1, config.text.width).astype(self.dtype)


class _Head(nn.Module):
    """A tower's last norm, and its projection into the space that both share."""

    width: int
    norm_eps: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_BD: jax.Array) -> jax.Array:
        projection = self.param("projection", _normal(x_BD.shape[1] ** -0.5), (x_BD.shape[1], self.width))
        return product("bd,de->be", layer_norm(self.norm_eps, jnp.float32, "norm")(x_BD), projection, self.dtype)


class Tower(nn.Module):
    """The image tower, or the text tower, whose attention is causal."""

    config: ClipConfig
    reads_text: bool
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, start: TowerState, stop: int | None = None) -> TowerState:
        """Go on up to the layer `stop`, or to the end. Only the layers that it runs need their parameters."""
        sizes = self.config.text if self.reads_text else self.config.image
        states = start.states
        layers = range(start.done, sizes.layers + 2 if stop is None else stop)
        for layer in layers:
            if layer == 0:
                stem = _Words if self.reads_text else _Patches
                states = stem(self.config, self.dtype, name="stem")(states)
            elif layer <= sizes.layers:
                states = self._block(states, start.read_B, sizes, number=layer - 1)
            else:
                states = _Head(self.config.embed_width, sizes.norm_eps, self.dtype, name="head")(states)
        return TowerState(states, start.read_B, start.done + len(layers))

    @nn.nowrap
    def _block(self, x_TD: jax.Array, read_B: jax.Array, sizes: TowerConfig, number: int) -> jax.Array:
        """Run one block. The last computes only the position of each input that is read."""
        rows = len(read_B)
        length = len(x_TD) // rows
        is_last = number == sizes.layers - 1
        slots_L = jnp.arange(length)
        query_slots_BQ1 = read_B[:, None, None] if is_last else jnp.broadcast_to(slots_L[:, None], (rows, length, 1))
        visible_BQL = slots_L <= query_slots_BQ1 if self.reads_text else jnp.ones((rows, 1, 1), bool)
        block = Block(
            sizes.heads,
            sizes.ffn_width,
            sizes.activation,
            sizes.norm_eps,
            init_std=None,
            dtype=self.dtype,
            pre_norm=True,
            one_read_a_row=is_last,
            name=f"layer_{number}",
        )
        return block(x_TD, visible_BQL, jnp.arange(rows) * length + read_B if is_last else None)


class Clip(nn.Module):
    """The network of a CLIP file: two towers and a logit scale."""

    config: ClipConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.image = Tower(self.config, reads_text=False, dtype=self.dtype)
        self.text = Tower(self.config, reads_text=True, dtype=self.dtype)

    @nn.compact
    def scale(self) -> jax.Array:
        """Return the factor that turns a cosine into a logit."""
        return jnp.exp(self.param("logit_scale", nn.initializers.constant(math.log(1 / 0.07)), ()))

    def probe(self) -> tuple[jax.Array, ...]:
        image = self.image(TowerState.of_images(jnp.ones((1, *self.config.image_size, 3))))
        return image.states, self.text(TowerState.of_texts(jnp.arange(2)[None])).states, self.scale()
