"""Image files of any kind as upright RGB pictures."""

import io
import struct
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 80_000_000  # Below the size at which Pillow warns of a decompression bomb.
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(Exception):
    """Its message is the reason, in a few words."""


def read_image(file: Path | bytes, size: int) -> Image.Image:
    """The picture as `fit` gives it. A large JPEG is decoded at a reduced scale, which is several times faster."""
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, _scaled(image.size, 2 * size))
            return fit(image, size)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImageError(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image, or in a format that Pillow cannot read") from error
    except Exception as error:  # Pillow's decoders raise errors of many classes for a damaged file.
        raise UnreadableImageError(getattr(error, "strerror", None) or f"damaged ({error})") from error


def fit(image: Image.Image, size: int) -> Image.Image:
    """An upright RGB copy whose longer side is `size` pixels. Fitting it again changes nothing."""
    image = _to_rgb(_upright(image))
    image.info.clear()  # or its EXIF would have it turned again
    return image.resize(_scaled(image.size, size), Image.Resampling.BILINEAR)


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` fails on damaged EXIF, which is no reason to lose a picture."""
    image.load()  # This turns a TIFF already.
    try:
        return image.transpose(_TURNS[image.getexif()[ExifTags.Base.Orientation]])
    except (KeyError, OSError, SyntaxError, TypeError, ValueError, struct.error):
        return image


def _scaled(sides: tuple[int, int], size: int) -> tuple[int, int]:
    width, height = (max(1, round(side * size / max(sides))) for side in sides)
    return width, height


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these deep greys at 255.
        grey_HW = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        brightest = float(grey_HW.max())
        whites = (65_535,) if image.mode.startswith("I;16") else (1, 255, 65_535, brightest)
        white = next(level for level in whites if level >= brightest)
        image = Image.fromarray(np.rint(grey_HW.clip(0) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
