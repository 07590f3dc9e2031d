"""A bottleneck ResNet for inference: its batch norms are folded into the convolutions.

Images stand in the top left corner of a common canvas, and `extent_B2` gives the rows and columns that each fills.
Zeroing the rest before every window operation makes the result that of the image alone, whatever the canvas.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Stage:
    blocks: int
    inner_width: int
    width: int


def inside(extent_B2: jax.Array, height: int, width: int) -> jax.Array:
    """The [B, H, W] mask of the cells that belong to each image."""
    rows_BH, columns_BW = jnp.arange(height) < extent_B2[:, :1], jnp.arange(width) < extent_B2[:, 1:]
    return rows_BH[:, :, None] & columns_BW[:, None, :]


def _zero_padding(x_BHWC: jax.Array, extent_B2: jax.Array) -> jax.Array:
    return jnp.where(inside(extent_B2, *x_BHWC.shape[1:3])[..., None], x_BHWC, 0)


def _conv(width: int, size: int, stride: int, name: str) -> nn.Conv:
    return nn.Conv(width, (size, size), stride, padding=size // 2, name=name)


class Bottleneck(nn.Module):
    stage: Stage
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


class ResNet(nn.Module):
    stem_width: int
    stages: tuple[Stage, ...]

    @nn.compact
    def __call__(self, x_BHWC: jax.Array, extent_B2: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The last map, and each image's extent in it."""
        x_BHWC = nn.relu(_conv(self.stem_width, 7, 2, "stem")(_zero_padding(x_BHWC, extent_B2)))
        extent_B2 = (extent_B2 + 1) // 2
        # After a ReLU no value is below zero, so zeros are neutral for the maximum too.
        x_BHWC = nn.max_pool(_zero_padding(x_BHWC, extent_B2), (3, 3), (2, 2), ((1, 1), (1, 1)))
        extent_B2 = (extent_B2 + 1) // 2
        for number, stage in enumerate(self.stages):
            for block in range(stage.blocks):
                stride = 2 if number > 0 and block == 0 else 1
                x_BHWC = Bottleneck(stage, stride, block == 0, name=f"stage_{number}_{block}")(x_BHWC, extent_B2)
                extent_B2 = (extent_B2 + stride - 1) // stride
        return x_BHWC, extent_B2
