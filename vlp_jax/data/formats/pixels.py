"""Turns an array that a program gives as a picture into a Pillow image."""

import numpy as np
from PIL import Image

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA


def image_of_array(pixels: np.ndarray) -> Image.Image:
    """Return the picture in a uint8 array, whose channels may be its last axis, its first, or absent.

    Any other array raises `ValueError`. Floats are refused, since they may be scaled or normalised in any way.
    """
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    has_known_shape = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)
    if pixels.dtype != np.uint8 or not has_known_shape or not pixels.size:
        raise ValueError(f"it is {pixels.dtype} {list(pixels.shape)}, and must be uint8 RGB [height, width, 3]")
    return Image.fromarray(pixels[..., 0] if pixels.ndim == 3 and pixels.shape[2] == 1 else pixels)
