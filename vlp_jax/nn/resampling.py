"""Resizing of pictures and pooling of boxes, written as matrix products that give PyTorch's results.

`jax.image.resize` and Pillow have another bicubic kernel and other edges.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from vlp_jax.nn.products import product

_A = -0.75  # PyTorch's parameter of the cubic kernel
_SAMPLES = 6  # along each side of a box: 3 bins of 2, which are evenly spaced


def resized(
    x_NHWC: ArrayLike, size: tuple[int, int], box_4: jax.Array | None = None, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Resize each picture, or its box (top, left, height, width), bicubically to the height and width `size`.

    The result is float32, whichever `dtype` the products run in.
    """
    x_NHWC = jnp.asarray(x_NHWC, jnp.float32)
    height, width = x_NHWC.shape[1:3]
    top, left, rows, columns = jnp.array([0, 0, height, width]) if box_4 is None else box_4
    down_OH = bicubic_matrix(height, size[0], top, rows)
    across_PW = bicubic_matrix(width, size[1], left, columns)
    if dtype == jnp.float32:
        return jnp.einsum("oh,nhwc,pw->nopc", down_OH, x_NHWC, across_PW, precision="highest")
    x_NOWC = product("oh,nhwc->nowc", down_OH, x_NHWC, dtype, exact=True)
    return product("nowc,pw->nopc", x_NOWC, across_PW, dtype, exact=True)


def bicubic_matrix(size: int, outputs: int, start: ArrayLike, length: ArrayLike) -> jax.Array:
    """Return the [outputs, size] matrix that resamples the `length` values from `start` on, and reads no others."""
    centre_O1 = (jnp.arange(outputs)[:, None] + 0.5) * (jnp.asarray(length) / outputs) - 0.5
    tap_O4 = jnp.floor(centre_O1) + jnp.arange(-1, 3)
    distance_O4 = jnp.abs(centre_O1 - tap_O4)
    near_O4 = ((_A + 2) * distance_O4 - (_A + 3)) * distance_O4**2 + 1
    far_O4 = _A * (((distance_O4 - 5) * distance_O4 + 8) * distance_O4 - 4)
    source_O4 = start + tap_O4.astype(jnp.int32).clip(0, jnp.asarray(length) - 1)
    weight_O4 = jnp.where(distance_O4 <= 1, near_O4, far_O4)
    return jnp.sum(weight_O4[..., None] * jax.nn.one_hot(source_O4, size), axis=1)


def roi_align_mean(map_HWC: jax.Array, boxes_R4: jax.Array, extent_2: jax.Array) -> jax.Array:
    """Return the [R, C] mean of a grid of bilinear, half-pixel-aligned samples in each box.

    `extent_2` is the number of rows and columns that the image fills; the rest of the map is padding. Boxes are
    x1, y1, x2, y2 as fractions of that part, from 0 to 1.
    """
    height, width, channels = map_HWC.shape
    rows_RH = _cell_weights(boxes_R4[:, 1], boxes_R4[:, 3], extent_2[0], height)
    columns_RW = _cell_weights(boxes_R4[:, 0], boxes_R4[:, 2], extent_2[1], width)
    weights_RHW = rows_RH[:, :, None] * columns_RW[:, None, :]
    return weights_RHW.reshape(-1, height * width) @ map_HWC.reshape(-1, channels)


def _cell_weights(start_R: jax.Array, end_R: jax.Array, extent: jax.Array, cells: int) -> jax.Array:
    """Return the share of each cell along one axis in the mean of a box's samples."""
    along_S = (jnp.arange(_SAMPLES) + 0.5) / _SAMPLES
    points_RS = (start_R[:, None] + along_S * (end_R - start_R)[:, None]) * extent - 0.5
    distance_RSN = jnp.abs(jnp.clip(points_RS, 0, extent - 1)[:, :, None] - jnp.arange(cells))
    return jnp.maximum(1 - distance_RSN, 0).mean(axis=1)
