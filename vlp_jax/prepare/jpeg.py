"""Tells a JPEG that lacks only its end marker from one that has lost part of its picture."""

import io
import re

from PIL import JpegImagePlugin

START, END = b"\xff\xd8\xff", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # a marker that a length follows
_FRAMES, _SCAN = (0xC0, 0xC1, 0xC2), 0xDA
_NOISE = bytes(range(37, 250, 7))
# A decoder that waits for a restart marker would skip noise, so each of those markers leads to more.
_FALSE_DATA = _NOISE + b"".join(bytes([0xFF, restart]) + _NOISE for restart in range(0xD0, 0xD8))
_COMPARED_SIDE = 2048  # A far larger picture is compared at a reduced scale.


def with_end_marker(data: bytes) -> bytes | None:
    """Returns the file with its end marker if nothing else is missing, and otherwise None.

    Given the marker, a decoder fills what is missing with grey, and says nothing. So the file is also decoded with
    false data before the marker, which changes the picture unless that was complete.
    """
    data = data.rstrip(b"\xff")
    try:
        whole = _has_all_scans(data) and _pixels(data + END) == _pixels(data + _FALSE_DATA + END)
    except (IndexError, OSError, SyntaxError, ValueError):
        return None
    return data + END if whole else None


def _pixels(data: bytes) -> bytes:
    with JpegImagePlugin.JpegImageFile(io.BytesIO(data)) as image:
        image.draft(None, (_COMPARED_SIDE, _COMPARED_SIDE))
        return image.tobytes()


def _has_all_scans(data: bytes) -> bool:
    """Tells whether a scan has begun for the last bit of each coefficient. A progressive file has several scans."""
    missing: set[tuple[int, int]] = set()  # components and coefficients
    position = 0
    while marker := _SEGMENT.search(data, position):
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
        kind, body = marker[0][1], data[marker.end() + 2 : position]
        if position > len(data):
            return False
        if kind in _FRAMES:
            missing = {(component, coefficient) for component in body[6::3] for coefficient in range(64)}
        elif kind == _SCAN and body[-1] & 0x0F == 0:
            coefficients = range(body[-3], body[-2] + 1)
            missing -= {(component, coefficient) for component in body[1:-3:2] for coefficient in coefficients}
            if not missing:
                return True
    return False
