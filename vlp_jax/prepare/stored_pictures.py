"""Makes the copy of a picture that a data set keeps: small, upright, and without metadata such as a GPS position.

An ordinary small JPEG, PNG or WebP is not encoded again, so a model sees exactly the pixels of the user's file.
"""

import io
import re

from PIL import Image, JpegImagePlugin

from vlp_jax.data.formats.embedded import File
from vlp_jax.prepare.images import UnreadableImageError, read_image
from vlp_jax.prepare.input_files import opened

_SHORTER_SIDE, _LONGER_SIDE = 512, 2048  # The bounds of a reduced copy. The second one is for panoramas.
_SMALL_SIDE = 640  # Up to this shorter side, which covers COCO and Flickr30k, reducing a picture would gain little.
_SMALL_BYTES = 2**20
_ORDINARY_MODES = ("RGB", "RGBA", "L", "LA", "P", "1")
_JPEG_OPTIONS = {"quality": 90, "subsampling": "4:4:4"}

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # the end, or one that a length follows
_JPEG_SCAN = b"\xff\xda"
_JPEG_METADATA = re.compile(rb"\xff[\xe0-\xfe]")  # application data, such as EXIF and XMP, and comments
# These two say how colours are coded. Their fixed lengths leave no room for a thumbnail.
_JPEG_COLOUR_HEADERS = (b"\xff\xe0\x00\x10JFIF\x00", b"\xff\xee\x00\x0eAdobe")
_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PLAIN_WEBP = re.compile(rb"RIFF....WEBPVP8[ L]", re.DOTALL)  # It starts with its pixels, in a single chunk.


def stored_picture(file: File) -> bytes | str:
    """Return the file that a data set keeps of a picture, or in a few words why it cannot be read."""
    try:
        return _small_file(file) or _reduced_copy(file)
    except UnreadableImageError as error:
        return str(error)


def _small_file(file: File) -> bytes | None:
    """Return an ordinary small picture's own bytes without their metadata, and None for any other file."""
    header = _header(file)
    if header is None:
        return None
    sides, mode = header
    if min(sides) > _SMALL_SIDE or max(sides) > _LONGER_SIDE or mode not in _ORDINARY_MODES:
        return None
    picture = read_image(file, max(sides))
    try:
        with opened(file) as stream:
            whole = stream.read(4 * _SMALL_BYTES)  # The rest of a longer file is never kept.
        bare = _without_metadata(whole)
        if bare is None or len(bare) > _SMALL_BYTES:
            return None
        # The metadata may have said how to turn the picture.
        return bare if bare == whole or read_image(bare, max(sides)) == picture else None
    except (OSError, UnreadableImageError):
        return None


def _reduced_copy(file: File) -> bytes:
    """Return an upright RGB JPEG of a picture, which is never enlarged."""
    header = _header(file)
    if header is None:
        read_image(file, _SHORTER_SIDE)  # It gives the reason, and makes sure that HEIC's decoder is there.
        header = _header(file)
    shorter, longer = sorted(header[0]) if header else (1, _SHORTER_SIDE)
    size = min(longer, round(longer * _SHORTER_SIDE / shorter), _LONGER_SIDE)
    copy = io.BytesIO()
    read_image(file, size).save(copy, "JPEG", **_JPEG_OPTIONS)
    return copy.getvalue()


def _header(file: File) -> tuple[tuple[int, int], str] | None:
    """Return a picture's sides and mode without decoding it, or None if it cannot be opened."""
    try:
        with opened(file) as stream:
            is_jpeg = stream.read(len(_JPEG_START)) == _JPEG_START
            stream.seek(0)
            # `Image.open` would refuse a phone's largest JPEGs.
            with JpegImagePlugin.JpegImageFile(stream) if is_jpeg else Image.open(stream) as image:
                return image.size, image.mode
    except Exception:  # Pillow raises errors of many classes for a damaged file, and `read_image` explains them.
        return None


def _without_metadata(data: bytes) -> bytes | None:
    """Return only the parts of a file that its pixels need, or None if its format is not known or its end is absent."""
    if data.startswith(_JPEG_START):
        return _bare_jpeg(data)
    if data.startswith(_PNG_START):
        return _bare_png(data)
    if _PLAIN_WEBP.match(data) and len(data) - 20 - int.from_bytes(data[16:20], "little") in (0, 1):
        return data  # Nothing follows that chunk but its padding.
    return None


def _bare_jpeg(data: bytes) -> bytes | None:
    """Return a JPEG without its metadata, and without what follows its end, where phones put further pictures."""
    parts = [_JPEG_START]
    position = len(_JPEG_START)
    in_scan = False
    while marker := _JPEG_MARKER.search(data, position):
        if in_scan:
            parts.append(data[position : marker.start()])
        if marker[0] == _JPEG_END:
            return b"".join([*parts, _JPEG_END])
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        segment = data[marker.start() : position]
        if not _JPEG_METADATA.match(segment) or segment.startswith(_JPEG_COLOUR_HEADERS):
            parts.append(segment)
        in_scan = marker[0] == _JPEG_SCAN
    return None


def _bare_png(data: bytes) -> bytes | None:
    parts = [_PNG_START]
    position = len(_PNG_START)
    while position < len(data):
        name = data[position + 4 : position + 8]
        end = position + 12 + int.from_bytes(data[position : position + 4])  # Length, name and checksum take 12 bytes.
        if name in _PNG_PIXEL_CHUNKS:
            parts.append(data[position:end])
        if name == b"IEND":
            return b"".join(parts)
        position = end
    return None
