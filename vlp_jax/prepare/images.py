"""Reads image files of any format as upright RGB pictures. A JPEG that lacks only its end marker is read too."""

import contextlib
import functools
import io
import re
import struct
import threading
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, UnidentifiedImageError

from vlp_jax.data.formats.embedded import File
from vlp_jax.errors import UserError

MAX_PIXELS = 80_000_000  # Below the size at which Pillow warns of a decompression bomb.
MAX_JPEG_PIXELS = 250_000_000  # Phones reach 200 million.
_ONE_HUGE_JPEG = threading.Lock()  # A progressive one takes some bytes for every pixel, at any scale.
_TOO_LARGE = f"more than {MAX_PIXELS:,} pixels"
_TRANSPOSES = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# The parts of a JPEG file.
_START, _END = b"\xff\xd8\xff", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # a marker that a length follows
_FRAMES, _SCAN = (0xC0, 0xC1, 0xC2), 0xDA
_NOISE = bytes(range(37, 250, 7))
# A decoder that waits for a restart marker would skip noise, so each of those markers leads to more.
_FALSE_DATA = _NOISE + b"".join(bytes([0xFF, restart]) + _NOISE for restart in range(0xD0, 0xD8))
_COMPARED_SIDE = 2048  # A far larger picture is compared at a reduced scale.


class UnreadableImageError(Exception):
    """A file that is no usable picture. Its message is the reason, in a few words."""


def read_image(file: File, size: int | None) -> Image.Image:
    """Return a picture as `resize_to_fit` gives it, or without a `size` as `upright_rgb` does.

    With a size, a large JPEG is decoded at a reduced scale, which is several times faster. Without one, that happens
    only to a JPEG of more than `MAX_PIXELS`.
    """
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
            head = stream.read(8)
            stream.seek(0)
            if head[4:] == b"ftyp":  # HEIF files begin with this box.
                _register_heif()
            return _read_jpeg(stream, size) if head.startswith(_START) else _read_other(stream, size)
    except (UnreadableImageError, UserError, MemoryError, ImportError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImageError(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImageError("not an image, or in a format that Pillow cannot read") from error
    except Exception as error:  # Pillow's decoders raise errors of many classes for a damaged file.
        raise UnreadableImageError(getattr(error, "strerror", None) or f"damaged ({error})") from error


def image_or_reason(file: File, size: int | None) -> Image.Image | str:
    """Return the picture that `read_image` gives, or in a few words why it cannot be read."""
    try:
        return read_image(file, size)
    except UnreadableImageError as error:
        return str(error)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return an RGB copy that is turned as its EXIF says, and is white where the picture is transparent."""
    image = _to_rgb(_upright(image))
    image.info.clear()  # or its EXIF would have it turned again
    return image


def resize_to_fit(image: Image.Image, size: int) -> Image.Image:
    """Return an upright RGB copy whose longer side is `size` pixels. Fitting it again changes nothing."""
    image = upright_rgb(image)
    return image.resize(_scaled(image.size, size), Image.Resampling.BILINEAR)


@functools.cache
def _register_heif() -> None:
    import pi_heif

    pi_heif.register_heif_opener()


def _read_other(stream: BinaryIO, size: int | None) -> Image.Image:
    with Image.open(stream) as image:
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImageError(_TOO_LARGE)
        return resize_to_fit(image, size) if size else upright_rgb(image)


def _read_jpeg(stream: BinaryIO, size: int | None) -> Image.Image:
    """Read a JPEG with its own class. `Image.open` would judge it by its full size, at which it is never decoded."""
    with JpegImagePlugin.JpegImageFile(stream) as image:
        pixels = image.width * image.height
        if pixels > MAX_JPEG_PIXELS:
            raise UnreadableImageError(f"more than {MAX_JPEG_PIXELS:,} pixels")
        with _ONE_HUGE_JPEG if pixels > MAX_PIXELS else contextlib.nullcontext():
            try:
                return _reduced(image, size)
            except OSError:
                stream.seek(0)
                whole = _with_end_marker(stream.read())
                if whole is None:
                    raise
            return _reduced(JpegImagePlugin.JpegImageFile(io.BytesIO(whole)), size)


def _reduced(image: Image.Image, size: int | None) -> Image.Image:
    if size is None:
        if image.width * image.height > MAX_PIXELS:
            image.draft(None, (image.width // 4, image.height // 4))
        return upright_rgb(image)
    image.draft(None, _scaled(image.size, 2 * size))
    return resize_to_fit(image, size)


def _upright(image: Image.Image) -> Image.Image:
    """Turn a picture as its EXIF says. Pillow's `exif_transpose` fails on damaged EXIF, which would lose it."""
    image.load()  # This turns a TIFF already.
    try:
        return image.transpose(_TRANSPOSES[image.getexif()[ExifTags.Base.Orientation]])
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


def _with_end_marker(data: bytes) -> bytes | None:
    """Return the file with its end marker if nothing else is missing, and otherwise None.

    Given the marker, a decoder fills what is missing with grey, and says nothing. So the file is also decoded with
    false data before the marker, which changes the picture unless that was complete.
    """
    data = data.rstrip(b"\xff")
    try:
        whole = _has_all_scans(data) and _pixels(data + _END) == _pixels(data + _FALSE_DATA + _END)
    except (IndexError, OSError, SyntaxError, ValueError):
        return None
    return data + _END if whole else None


def _pixels(data: bytes) -> bytes:
    with JpegImagePlugin.JpegImageFile(io.BytesIO(data)) as image:
        image.draft(None, (_COMPARED_SIDE, _COMPARED_SIDE))
        return image.tobytes()


def _has_all_scans(data: bytes) -> bool:
    """Return whether a scan has begun for the last bit of each coefficient. A progressive file has several scans."""
    missing: set[tuple[int, int]] = set()  # components and coefficients
    position = 0
    while marker := _SEGMENT.search(data, position):
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        code = marker[0][1]
        body = data[marker.end() + 2 : position]
        if position > len(data):
            return False
        if code in _FRAMES:
            missing = {(component, coefficient) for component in body[6::3] for coefficient in range(64)}
        elif code == _SCAN and body[-1] & 0x0F == 0:
            coefficients = range(body[-3], body[-2] + 1)
            missing -= {(component, coefficient) for component in body[1:-3:2] for coefficient in coefficients}
            if not missing:
                return True
    return False
