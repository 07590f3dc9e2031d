"""How pictures and texts become the arrays that CLIP and SigLIP read, exactly as in `transformers`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vlp_jax.backbones.clip.config import ClipConfig

if TYPE_CHECKING:
    from vlp_jax.weights.folder import ClipTokenizer

Box = tuple[int, int, int, int]  # top, left, height and width

_TEXT_LENGTH_STEP = 16  # tokens
_LONGEST_ASPECT = 16  # Of a longer strip only the middle is resized, since the whole might not fit the memory.


def fit_picture(image: Image.Image, config: ClipConfig, box: Box | None = None) -> np.ndarray:
    """Return an RGB picture, or its `box`, at the model's size as uint8 [height, width, 3].

    A box is stretched to that size. So is a whole picture if the model squashes. Otherwise its middle is cut out.
    """
    height, width = config.image_size
    resampling = Image.Resampling[config.resampling.upper()]
    if box:
        top, left, rows, columns = box
        return np.asarray(image.resize((width, height), resampling, (left, top, left + columns, top + rows)))
    if config.squash or height != width:
        return np.asarray(image.resize((width + config.margin, height + config.margin), resampling))[:height, :width]
    shorter = min(image.size)
    image = _middle(image, *(min(side, _LONGEST_ASPECT * shorter) for side in image.size))
    covering = image.resize((width * image.width // shorter, height * image.height // shorter), resampling)
    return np.asarray(_middle(covering, width, height))


def token_rows(tokenizer: "ClipTokenizer", texts: Iterable[str], config: ClipConfig) -> np.ndarray:
    """Return a row of ids for each text, cut or padded to the model's positions."""
    encoded = tokenizer.encode(texts, config.positions)
    ids_NL = np.full((len(encoded), config.positions), tokenizer.pad_id, np.int32)
    for row_L, ids in zip(ids_NL, encoded, strict=True):
        row_L[: len(ids)] = ids
    return ids_NL


def text_lengths(config: ClipConfig) -> list[int]:
    """Return the few lengths at which texts are encoded. SigLIP reads its padding, and so has only one."""
    shorter = [] if config.siglip else range(_TEXT_LENGTH_STEP, config.positions, _TEXT_LENGTH_STEP)
    return [*shorter, config.positions]


def shortened(ids_NL: np.ndarray, config: ClipConfig) -> np.ndarray:
    """Cut rows from `token_rows` to the shortest of `text_lengths` that holds them. CLIP stops at its end mark."""
    last = ids_NL.argmax(1).max()
    return ids_NL[:, : next(length for length in text_lengths(config) if length > last)]


def _middle(image: Image.Image, width: int, height: int) -> Image.Image:
    if image.size == (width, height):
        return image
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
