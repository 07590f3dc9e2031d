"""CLIP's image and text towers. A tower is a list of layers, so that its frozen ones can run apart from the rest."""

import dataclasses
import math

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.block import Block, block_number
from vlp_jax.nn.layers import layer_norm
from vlp_jax.nn.products import product

_normal = nn.initializers.normal


@dataclasses.dataclass(frozen=True)
class TowerConfig:
    width: int
    layers: int
    heads: int
    ffn_width: int
    activation: str = "quick_gelu"
    norm_eps: float = 1e-5


@dataclasses.dataclass(frozen=True)
class ClipConfig:
    image: TowerConfig
    text: TowerConfig
    embed_width: int
    patch: int
    grid: tuple[int, int]  # patches down and across
    vocab_size: int
    positions: int = 77
    pixel_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)  # of RGB values up to 1
    pixel_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)

    @property
    def image_size(self) -> tuple[int, int]:
        return self.grid[0] * self.patch, self.grid[1] * self.patch


@flax.struct.dataclass
class Partway:
    """What a tower has made of its input after `done` layers: the stem, the blocks, and the head."""

    states: jax.Array  # the input, then a flat token axis, and from the last block on a row for each input
    read_B: jax.Array  # the position in each input whose state becomes its feature
    done: int = flax.struct.field(pytree_node=False, default=0)

    @classmethod
    def of_images(cls, pixels_BHWC: jax.Array) -> "Partway":
        return cls(pixels_BHWC, jnp.zeros(len(pixels_BHWC), jnp.int32))

    @classmethod
    def of_texts(cls, ids_BL: jax.Array) -> "Partway":
        return cls(ids_BL, ids_BL.argmax(1))  # The end token has the largest id.


def layer_of(path: str, tower: TowerConfig) -> int:
    return block_number(path) or (0 if "/stem/" in path else tower.layers + 1)


class _Patches(nn.Module):
    config: ClipConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, pixels_BHWC: jax.Array) -> jax.Array:
        (down, across), patch, width = self.config.grid, self.config.patch, self.config.image.width
        kernel = self.param("kernel", _normal((9 * patch**2) ** -0.5), (patch, patch, 3, width))
        first = self.param("first", _normal(width**-0.5), (width,))
        positions = self.param("positions", _normal(width**-0.5), (1 + down * across, width))
        patches = pixels_BHWC.reshape(-1, down, patch, across, patch * 3).swapaxes(2, 3).reshape(-1, 3 * patch**2)
        x_BLD = (patches.astype(self.dtype) @ kernel.reshape(-1, width).astype(self.dtype)).reshape(
            -1, down * across, width
        )
        x_BLD = jnp.concatenate([jnp.broadcast_to(first, (len(x_BLD), 1, width)), x_BLD], axis=1) + positions
        return layer_norm(self.config.image.norm_eps, self.dtype, "norm")(x_BLD.reshape(-1, width))


class _Words(nn.Module):
    config: ClipConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, ids_BL: jax.Array) -> jax.Array:
        c = self.config
        words = self.param("words", _normal(0.02), (c.vocab_size, c.text.width))
        positions = self.param("positions", _normal(0.01), (c.positions, c.text.width))
        return (words[ids_BL] + positions[: ids_BL.shape[1]]).reshape(-1, c.text.width).astype(self.dtype)


class _Head(nn.Module):
    width: int
    norm_eps: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_BD: jax.Array) -> jax.Array:
        projection = self.param("projection", _normal(x_BD.shape[1] ** -0.5), (x_BD.shape[1], self.width))
        return product("bd,de->be", layer_norm(self.norm_eps, jnp.float32, "norm")(x_BD), projection, self.dtype)


class Tower(nn.Module):
    config: ClipConfig
    reads_text: bool
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, given: Partway, stop: int | None = None) -> Partway:
        """Goes on up to the layer `stop`, or to the end. Only the layers that it runs need their parameters."""
        c = self.config.text if self.reads_text else self.config.image
        x, read_B, rows = given.states, given.read_B, len(given.read_B)
        layers = range(given.done, c.layers + 2 if stop is None else stop)
        for layer in layers:
            if layer == 0:
                x = (_Words if self.reads_text else _Patches)(self.config, self.dtype, name="stem")(x)
            elif layer <= c.layers:
                last, slot_L = layer == c.layers, jnp.arange(len(x) // rows)
                asker_BQ1 = read_B[:, None, None] if last else jnp.broadcast_to(slot_L[:, None], (rows, len(slot_L), 1))
                visible_BQL = slot_L <= asker_BQ1 if self.reads_text else jnp.ones((rows, 1, 1), bool)
                sizes = (c.heads, c.ffn_width, c.activation, c.norm_eps)
                block = Block(
                    *sizes,
                    init_std=None,
                    dtype=self.dtype,
                    pre_norm=True,
                    one_read_a_row=last,
                    name=f"layer_{layer - 1}",
                )
                x = block(x, visible_BQL, jnp.arange(rows) * len(slot_L) + read_B if last else None)
            else:
                x = _Head(self.config.embed_width, c.norm_eps, self.dtype, name="head")(x)
        return Partway(x, read_B, given.done + len(layers))


class Clip(nn.Module):
    """What a CLIP file holds."""

    config: ClipConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.image = Tower(self.config, False, self.dtype)
        self.text = Tower(self.config, True, self.dtype)

    @nn.compact
    def scale(self) -> jax.Array:
        """What turns a cosine into a logit."""
        return jnp.exp(self.param("logit_scale", nn.initializers.constant(math.log(1 / 0.07)), ()))

    def probe(self) -> tuple[jax.Array, ...]:
        image = self.image(Partway.of_images(jnp.ones((1, *self.config.image_size, 3))))
        return image.states, self.text(Partway.of_texts(jnp.arange(2)[None])).states, self.scale()
