"""Random crops of pictures and frames."""

import math

import numpy as np

from vlp_jax.backbones.clip.inputs import Box

_ASPECTS = (3 / 4, 4 / 3)
_TRIES = 10


def random_box(height: int, width: int, smallest: float, rng: np.random.Generator) -> Box:
    """Draw a box with at least the share `smallest` of the area, as torchvision's random resized crop does."""
    for _ in range(_TRIES):
        area = height * width * rng.uniform(smallest, 1.0)
        aspect = math.exp(rng.uniform(*np.log(_ASPECTS)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return int(rng.integers(height - rows + 1)), int(rng.integers(width - columns + 1)), rows, columns
    rows, columns = min(height, round(width / _ASPECTS[0])), min(width, round(height * _ASPECTS[1]))
    return (height - rows) // 2, (width - columns) // 2, rows, columns
