"""The DETR object detector (Carion et al., 2020), for inference."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vlp_jax.backbones.detr.resnet import ResNet, Stage, inside
from vlp_jax.nn.attention import Attention

_PIXEL_MEAN, _PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class DetrStackConfig:
    layers: int
    heads: int
    mlp_width: int


@dataclasses.dataclass(frozen=True)
class DetrConfig:
    stem_width: int
    stages: tuple[Stage, ...]
    width: int
    encoder: DetrStackConfig
    decoder: DetrStackConfig
    queries: int
    labels: tuple[str, ...]  # the object classes; the logits have one more, the last, for "no object"


class Detections(NamedTuple):
    logits_BQC: jax.Array
    boxes_BQ4: jax.Array  # centre x, centre y, width, height, as fractions of the image
    map_BHWC: jax.Array  # the ResNet's last
    extent_B2: jax.Array  # the rows and columns of that map which the image fills


class EncodedImage(NamedTuple):
    """The encoded image, as the decoder attends to it."""

    keys_SD: jax.Array
    values_SD: jax.Array
    visible_B1K: jax.Array


def _norm(name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-5, use_fast_variance=False, name=name)


def _sine_positions(extent_2: jax.Array, rows: int, columns: int, width: int) -> jax.Array:
    """[rows, columns, width]: waves of the row, then of the column, each scaled to end at 2π on the image's edge."""
    periods_F = 10_000 ** (jnp.arange(width // 4) / (width // 4))
    cells_HW2 = jnp.stack(jnp.indices((rows, columns)), axis=-1) + 1
    angles_HW2F = (2 * jnp.pi * cells_HW2 / (extent_2 + 1e-6))[..., None] / periods_F
    return jnp.stack([jnp.sin(angles_HW2F), jnp.cos(angles_HW2F)], axis=-1).reshape(rows, columns, width)


class Layer(nn.Module):
    """A post-norm layer which, unlike BERT's, adds the positions to the queries and keys of every attention."""

    config: DetrStackConfig

    @nn.compact
    def __call__(
        self, x_TD: jax.Array, positions_TD: jax.Array, visible_B1K: jax.Array, memory: EncodedImage | None = None
    ) -> jax.Array:
        placed_TD = x_TD + positions_TD
        x_TD += Attention(self.config.heads, name="attention")(placed_TD, placed_TD, x_TD, visible_B1K)
        x_TD = _norm("attention_norm")(x_TD)
        if memory is not None:
            x_TD += Attention(self.config.heads, name="cross_attention")(x_TD + positions_TD, *memory)
            x_TD = _norm("cross_attention_norm")(x_TD)
        hidden_TM = nn.relu(nn.Dense(self.config.mlp_width, name="mlp_in")(x_TD))
        return _norm("mlp_norm")(x_TD + nn.Dense(x_TD.shape[-1], name="mlp_out")(hidden_TM))


class Detr(nn.Module):
    config: DetrConfig

    @nn.compact
    def __call__(self, pixels_BHW3: jax.Array, extent_B2: jax.Array) -> Detections:
        """Takes RGB bytes, with each image in the top left corner and its height and width in `extent_B2`."""
        config = self.config
        images_BHW3 = (pixels_BHW3 / 255 - jnp.array(_PIXEL_MEAN)) / jnp.array(_PIXEL_STD)
        map_BHWC, extent_B2 = ResNet(config.stem_width, config.stages, name="resnet")(images_BHW3, extent_B2)
        batch, rows, columns, _ = map_BHWC.shape

        cells_SD = nn.Conv(config.width, (1, 1), name="projection")(map_BHWC).reshape(-1, config.width)
        positions_BHWD = jax.vmap(lambda extent_2: _sine_positions(extent_2, rows, columns, config.width))(extent_B2)
        positions_SD = positions_BHWD.reshape(cells_SD.shape)
        visible_B1K = inside(extent_B2, rows, columns).reshape(batch, 1, -1)
        for number in range(config.encoder.layers):
            cells_SD = Layer(config.encoder, name=f"encoder_{number}")(cells_SD, positions_SD, visible_B1K)
        memory = EncodedImage(cells_SD + positions_SD, cells_SD, visible_B1K)

        queries_QD = self.param("queries", nn.initializers.normal(1.0), (config.queries, config.width))
        queries_TD = jnp.tile(queries_QD, (batch, 1))
        x_TD, everything_B1Q = jnp.zeros_like(queries_TD), jnp.ones((batch, 1, config.queries), bool)
        for number in range(config.decoder.layers):
            x_TD = Layer(config.decoder, name=f"decoder_{number}")(x_TD, queries_TD, everything_B1Q, memory)
        x_BQD = _norm("decoder_norm")(x_TD).reshape(batch, config.queries, config.width)

        logits_BQC = nn.Dense(len(config.labels) + 1, name="classifier")(x_BQD)
        for number in range(2):
            x_BQD = nn.relu(nn.Dense(config.width, name=f"box_{number}")(x_BQD))
        return Detections(logits_BQC, nn.sigmoid(nn.Dense(4, name="box_2")(x_BQD)), map_BHWC, extent_B2)
