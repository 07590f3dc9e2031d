"""The image and text towers of CLIP and SigLIP.

A tower is a list of layers, so that its frozen ones can run apart from the rest. The two models differ so:

|               | CLIP                           | SigLIP and SigLIP 2                          |
|---------------|--------------------------------|----------------------------------------------|
| Image stem    | A class token, and a norm      | A bias                                       |
| Image feature | The class token, projected     | A learnt query's attention over all patches  |
| Text          | Causal, read at its end mark   | Padded without a mask, read at the last slot |
| Logit         | A scaled cosine                | A scaled cosine plus a bias                  |
"""

import math

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.clip.config import ClipConfig, TowerConfig
from vlp_jax.nn.attention import Attention
from vlp_jax.nn.block import Block
from vlp_jax.nn.layers import ACTIVATIONS, apply_dense, layer_norm
from vlp_jax.nn.products import product

_normal = nn.initializers.normal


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
    def of_texts(cls, ids_BL: jax.Array, *, siglip: bool = False) -> "TowerState":
        if siglip:
            return cls(ids_BL, jnp.full(len(ids_BL), ids_BL.shape[1] - 1))
        return cls(ids_BL, ids_BL.argmax(1))  # The end token has the largest id.


class _Patches(nn.Module):
    """The image tower's stem: the projected patches with their positions, in CLIP after a class token."""

    config: ClipConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, pixels_BHWC: jax.Array) -> jax.Array:
        down, across = self.config.grid
        patch = self.config.patch
        width = self.config.image.width
        kernel = self.param("kernel", _normal((9 * patch**2) ** -0.5), (patch, patch, 3, width))
        patches = pixels_BHWC.reshape(-1, down, patch, across, patch * 3).swapaxes(2, 3).reshape(-1, 3 * patch**2)
        x_TD = patches.astype(self.dtype) @ kernel.reshape(-1, width).astype(self.dtype)
        x_BLD = x_TD.reshape(-1, down * across, width)
        if self.config.siglip:
            bias = self.param("bias", nn.initializers.zeros, (width,))
            positions = self.param("positions", _normal(width**-0.5), (down * across, width))
            return (x_BLD + bias + positions).reshape(-1, width).astype(self.dtype)
        first = self.param("first", _normal(width**-0.5), (width,))
        positions = self.param("positions", _normal(width**-0.5), (1 + down * across, width))
        x_BLD = jnp.concatenate([jnp.broadcast_to(first, (len(x_BLD), 1, width)), x_BLD], axis=1) + positions
        return layer_norm(self.config.image.norm_eps, self.dtype, "norm")(x_BLD.reshape(-1, width))


class _Words(nn.Module):
    """The text tower's stem: the words with their positions.

    It takes ids, or else their rows of the word table, so that a large table can stay in its file.
    """

    config: ClipConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, words: jax.Array) -> jax.Array:
        config = self.config
        if words.ndim == 2:
            words = self.param("words", _normal(0.02), (config.vocab_size, config.text.width))[words]
        positions = self.param("positions", _normal(0.01), (config.positions, config.text.width))
        return (words + positions[: words.shape[1]]).reshape(-1, config.text.width).astype(self.dtype)


class _Head(nn.Module):
    """A tower's last norm, and its projection into the space that both share."""

    width: int
    norm_eps: float
    dtype: DTypeLike
    use_bias: bool

    @nn.compact
    def __call__(self, x_BD: jax.Array) -> jax.Array:
        projection = self.param("projection", _normal(x_BD.shape[1] ** -0.5), (x_BD.shape[1], self.width))
        x_BE = product("bd,de->be", layer_norm(self.norm_eps, jnp.float32, "norm")(x_BD), projection, self.dtype)
        return x_BE + self.param("bias", nn.initializers.zeros, (self.width,)) if self.use_bias else x_BE


class _PoolingHead(nn.Module):
    """SigLIP's image head: a last norm, a learnt query's attention over the patches, and a feed-forward layer."""

    sizes: TowerConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_TD: jax.Array, rows: int) -> jax.Array:
        sizes = self.sizes
        query_1D = self.param("query", _normal(sizes.width**-0.5), (1, 1, sizes.width))[0]
        x_TD = layer_norm(sizes.norm_eps, self.dtype, "norm")(x_TD)
        attention = Attention(sizes.heads, init_std=None, dtype=self.dtype, name="attention")
        x_BD = attention(query_1D.repeat(rows, 0), x_TD, x_TD, jnp.ones((rows, 1, 1), bool))
        normed_BD = layer_norm(sizes.norm_eps, self.dtype, "ffn_norm")(x_BD)
        inner_BF = ACTIVATIONS[sizes.activation](apply_dense(normed_BD, sizes.ffn_width, None, self.dtype, "ffn_in"))
        return x_BD.astype(jnp.float32) + apply_dense(inner_BF, sizes.width, None, self.dtype, "ffn_out")


class Tower(nn.Module):
    """The image tower or the text tower."""

    config: ClipConfig
    reads_text: bool
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, start: TowerState, stop: int | None = None) -> TowerState:
        """Go on up to the layer `stop`, or to the end. Only the layers that it runs need their parameters."""
        sizes = self.config.text if self.reads_text else self.config.image
        states = start.states
        layers = range(start.done, sizes.depth if stop is None else stop)
        for layer in layers:
            if layer == 0:
                stem = _Words if self.reads_text else _Patches
                states = stem(self.config, self.dtype, name="stem")(states)
            elif layer <= sizes.layers:
                states = self._block(states, start.read_B, sizes, number=layer - 1)
            elif self._pools:
                states = _PoolingHead(sizes, self.dtype, name="head")(states, len(start.read_B))
            else:
                head = _Head(self.config.embed_width, sizes.norm_eps, self.dtype, self.config.siglip, name="head")
                states = head(states)
        return TowerState(states, start.read_B, start.done + len(layers))

    @property
    def _pools(self) -> bool:
        """Whether the head reads all positions, and not just one of each input."""
        return self.config.siglip and not self.reads_text

    @nn.nowrap
    def _block(self, x_TD: jax.Array, read_B: jax.Array, sizes: TowerConfig, number: int) -> jax.Array:
        """Run one block. If the head reads one position of each input, the last block computes only that."""
        rows = len(read_B)
        length = len(x_TD) // rows
        is_last = number == sizes.layers - 1 and not self._pools
        is_causal = self.reads_text and not self.config.siglip
        slots_L = jnp.arange(length)
        query_slots_BQ1 = read_B[:, None, None] if is_last else jnp.broadcast_to(slots_L[:, None], (rows, length, 1))
        visible_BQL = slots_L <= query_slots_BQ1 if is_causal else jnp.ones((rows, 1, 1), bool)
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
    """The network of a CLIP or SigLIP file: two towers, and what turns their cosine into a logit."""

    config: ClipConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.image = Tower(self.config, reads_text=False, dtype=self.dtype)
        self.text = Tower(self.config, reads_text=True, dtype=self.dtype)

    @nn.compact
    def scale(self) -> jax.Array:
        """Return the factor that turns a cosine into a logit."""
        first, shape = (10, (1,)) if self.config.siglip else (1 / 0.07, ())
        return jnp.exp(self.param("logit_scale", nn.initializers.constant(math.log(first)), shape)).reshape(())

    @nn.compact
    def bias(self) -> jax.Array:
        """Return what SigLIP adds to a logit. CLIP adds nothing."""
        if not self.config.siglip:
            return jnp.zeros(())
        return self.param("logit_bias", nn.initializers.constant(-10), (1,)).reshape(())

    @nn.nowrap
    def picture_input(self, pixels_BHWC: jax.Array) -> TowerState:
        """Return the image tower's input, from RGB values up to 255."""
        mean_C, std_C = jnp.array([self.config.pixel_mean, self.config.pixel_std])
        return TowerState.of_images((pixels_BHWC.astype(jnp.float32) / 255 - mean_C) / std_C)

    @nn.nowrap
    def text_input(self, ids_BL: jax.Array) -> TowerState:
        """Return the text tower's input."""
        return TowerState.of_texts(ids_BL, siglip=self.config.siglip)

    def probe(self) -> tuple[jax.Array, ...]:
        image = self.image(TowerState.of_images(jnp.ones((1, *self.config.image_size, 3))))
        return image.states, self.text(self.text_input(jnp.arange(2)[None])).states, self.scale() + self.bias()
