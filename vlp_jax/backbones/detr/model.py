"""The DETR object detector (Carion et al., 2020) and its ResNet, for inference.

Images stand in the top left corner of a common canvas, and `extent_B2` gives the rows and columns that each fills.
Zeroing the rest before every window operation makes the result that of the image alone, whatever the canvas.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from vlp_jax.nn.attention import Attention

_PIXEL_MEAN = (0.485, 0.456, 0.406)
_PIXEL_STD = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class ResNetStage:
    """The sizes of a run of bottleneck blocks at one resolution."""

    blocks: int
    inner_width: int
    width: int


@dataclasses.dataclass(frozen=True)
class DetrStackConfig:
    """The sizes of the encoder or of the decoder."""

    layers: int
    heads: int
    mlp_width: int


@dataclasses.dataclass(frozen=True)
class DetrConfig:
    """The sizes of a DETR, and the names of its classes."""

    stem_width: int
    stages: tuple[ResNetStage, ...]
    width: int
    encoder: DetrStackConfig
    decoder: DetrStackConfig
    queries: int
    labels: tuple[str, ...]  # The object classes. The logits have one more, the last, for "no object".


class Detections(NamedTuple):
    """A class and a box for each of DETR's queries, and the feature map that they came from."""

    logits_BQC: jax.Array
    boxes_BQ4: jax.Array  # Centre x, centre y, width and height, as fractions of the image.
    map_BHWC: jax.Array  # The ResNet's last feature map.
    extent_B2: jax.Array  # The rows and columns of that map which the image fills.


class _EncodedImage(NamedTuple):
    """The encoded image, as the decoder attends to it."""

    keys_SD: jax.Array
    values_SD: jax.Array
    visible_B1K: jax.Array


class Detr(nn.Module):
    """A ResNet, an encoder over its last map, and a decoder that turns each query into an object."""

    config: DetrConfig

    @nn.compact
    def __call__(self, pixels_BHW3: jax.Array, extent_B2: jax.Array) -> Detections:
        """Detect the objects in a canvas of RGB bytes."""
        config = self.config
        images_BHW3 = (pixels_BHW3 / 255 - jnp.array(_PIXEL_MEAN)) / jnp.array(_PIXEL_STD)
        map_BHWC, extent_B2 = _ResNet(config.stem_width, config.stages, name="resnet")(images_BHW3, extent_B2)
        batch, rows, columns, _ = map_BHWC.shape

        cells_SD = nn.Conv(config.width, (1, 1), name="projection")(map_BHWC).reshape(-1, config.width)
        positions_BHWD = jax.vmap(lambda extent_2: _sine_positions(extent_2, rows, columns, config.width))(extent_B2)
        positions_SD = positions_BHWD.reshape(cells_SD.shape)
        visible_B1K = _inside(extent_B2, rows, columns).reshape(batch, 1, -1)
        for number in range(config.encoder.layers):
            cells_SD = _Layer(config.encoder, name=f"encoder_{number}")(cells_SD, positions_SD, visible_B1K)
        memory = _EncodedImage(cells_SD + positions_SD, cells_SD, visible_B1K)

        queries_QD = self.param("queries", nn.initializers.normal(1.0), (config.queries, config.width))
        queries_TD = jnp.tile(queries_QD, (batch, 1))
        x_TD = jnp.zeros_like(queries_TD)
        everything_B1Q = jnp.ones((batch, 1, config.queries), bool)
        for number in range(config.decoder.layers):
            x_TD = _Layer(config.decoder, name=f"decoder_{number}")(x_TD, queries_TD, everything_B1Q, memory)
        x_BQD = _norm("decoder_norm")(x_TD).reshape(batch, config.queries, config.width)

        logits_BQC = nn.Dense(len(config.labels) + 1, name="classifier")(x_BQD)
        for number in range(2):
            x_BQD = nn.relu(nn.Dense(config.width, name=f"box_{number}")(x_BQD))
        return Detections(logits_BQC, nn.sigmoid(nn.Dense(4, name="box_2")(x_BQD)), map_BHWC, extent_B2)


class _Layer(nn.Module):
    """A post-norm layer which, unlike BERT's, adds the positions to the queries and keys of every attention."""

    config: DetrStackConfig

    @nn.compact
    def __call__(
        self, x_TD: jax.Array, positions_TD: jax.Array, visible_B1K: jax.Array, memory: _EncodedImage | None = None
    ) -> jax.Array:
        placed_TD = x_TD + positions_TD
        x_TD += Attention(self.config.heads, name="attention")(placed_TD, placed_TD, x_TD, visible_B1K)
        x_TD = _norm("attention_norm")(x_TD)
        if memory is not None:
            x_TD += Attention(self.config.heads, name="cross_attention")(x_TD + positions_TD, *memory)
            x_TD = _norm("cross_attention_norm")(x_TD)
        hidden_TM = nn.relu(nn.Dense(self.config.mlp_width, name="mlp_in")(x_TD))
        return _norm("mlp_norm")(x_TD + nn.Dense(x_TD.shape[-1], name="mlp_out")(hidden_TM))


def _norm(name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=1e-5, use_fast_variance=False, name=name)


def _sine_positions(extent_2: jax.Array, rows: int, columns: int, width: int) -> jax.Array:
    """Return [rows, columns, width] waves of the row, then of the column. Each ends at 2π on the image's edge."""
    periods_F = 10_000 ** (jnp.arange(width // 4) / (width // 4))
    cells_HW2 = jnp.stack(jnp.indices((rows, columns)), axis=-1) + 1
    angles_HW2F = (2 * jnp.pi * cells_HW2 / (extent_2 + 1e-6))[..., None] / periods_F
    return jnp.stack([jnp.sin(angles_HW2F), jnp.cos(angles_HW2F)], axis=-1).reshape(rows, columns, width)


class _ResNet(nn.Module):
    """A bottleneck ResNet whose batch norms are folded into the convolutions."""

    stem_width: int
    stages: tuple[ResNetStage, ...]

    @nn.compact
    def __call__(self, x_BHWC: jax.Array, extent_B2: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the last feature map, and each image's extent in it."""
        x_BHWC = nn.relu(_conv(self.stem_width, 7, 2, "stem")(_zero_padding(x_BHWC, extent_B2)))
        extent_B2 = (extent_B2 + 1) // 2
        # After a ReLU no value is below zero, so zeros are neutral for the maximum too.
        x_BHWC = nn.max_pool(_zero_padding(x_BHWC, extent_B2), (3, 3), (2, 2), ((1, 1), (1, 1)))
        extent_B2 = (extent_B2 + 1) // 2
        for number, stage in enumerate(self.stages):
            for block in range(stage.blocks):
                stride = 2 if number > 0 and block == 0 else 1
                bottleneck = _Bottleneck(stage, stride, project=block == 0, name=f"stage_{number}_{block}")
                x_BHWC = bottleneck(x_BHWC, extent_B2)
                extent_B2 = (extent_B2 + stride - 1) // stride
        return x_BHWC, extent_B2


class _Bottleneck(nn.Module):
    stage: ResNetStage
    stride: int
    project: bool

    @nn.compact
    def __call__(self, x_BHWC: jax.Array, extent_B2: jax.Array) -> jax.Array:
        y_BHWC = nn.relu(_conv(self.stage.inner_width, 1, 1, "conv1")(x_BHWC))
        y_BHWC = nn.relu(_conv(self.stage.inner_width, 3, self.stride, "conv2")(_zero_padding(y_BHWC, extent_B2)))
        y_BHWC = _conv(self.stage.width, 1, 1, "conv3")(y_BHWC)
        if self.project:
            x_BHWC = _conv(self.stage.width, 1, self.stride, "shortcut")(x_BHWC)
        return nn.relu(x_BHWC + y_BHWC)


def _inside(extent_B2: jax.Array, height: int, width: int) -> jax.Array:
    """Return the [B, H, W] mask of the cells that belong to each image."""
    rows_BH = jnp.arange(height) < extent_B2[:, :1]
    columns_BW = jnp.arange(width) < extent_B2[:, 1:]
    return rows_BH[:, :, None] & columns_BW[:, None, :]


def _zero_padding(x_BHWC: jax.Array, extent_B2: jax.Array) -> jax.Array:
    return jnp.where(_inside(extent_B2, *x_BHWC.shape[1:3])[..., None], x_BHWC, 0)


def _conv(width: int, size: int, stride: int, name: str) -> nn.Conv:
    return nn.Conv(width, (size, size), stride, padding=size // 2, name=name)
