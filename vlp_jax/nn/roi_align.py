"""RoIAlign, averaged over its bins, as one matrix product."""

import jax
import jax.numpy as jnp

_SAMPLES = 6  # along each side of a box: 3 bins of 2, which are evenly spaced


def roi_align_mean(map_HWC: jax.Array, boxes_R4: jax.Array, extent_2: jax.Array) -> jax.Array:
    """The [R, C] mean of a grid of bilinear, half-pixel-aligned samples in each box.

    `extent_2` is the number of rows and columns that the image fills; the rest of the map is padding. Boxes are
    x1, y1, x2, y2 as fractions of that part, from 0 to 1.
    """
    height, width, channels = map_HWC.shape
    rows_RH = _cell_weights(boxes_R4[:, 1], boxes_R4[:, 3], extent_2[0], height)
    columns_RW = _cell_weights(boxes_R4[:, 0], boxes_R4[:, 2], extent_2[1], width)
    weights_RHW = rows_RH[:, :, None] * columns_RW[:, None, :]
    return weights_RHW.reshape(-1, height * width) @ map_HWC.reshape(-1, channels)


def _cell_weights(start_R: jax.Array, end_R: jax.Array, extent: jax.Array, cells: int) -> jax.Array:
    """The share of each cell along one axis in the mean of a box's samples."""
    along_S = (jnp.arange(_SAMPLES) + 0.5) / _SAMPLES
    points_RS = (start_R[:, None] + along_S * (end_R - start_R)[:, None]) * extent - 0.5
    distance_RSN = jnp.abs(jnp.clip(points_RS, 0, extent - 1)[:, :, None] - jnp.arange(cells))
    return jnp.maximum(1 - distance_RSN, 0).mean(axis=1)
