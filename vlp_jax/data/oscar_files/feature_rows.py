"""One row of a feature TSV: `key, num_boxes, ..., base64`, or `key, {"num_boxes": n, "features": base64}`."""

import binascii
import json
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pybase64

from vlp_jax.data.limits import MAX_RECORD_BYTES
from vlp_jax.data.oscar_files.features import GEOMETRY
from vlp_jax.data.oscar_files.tsv import AGAIN, Line, RowError, split_key

_EDGE = 256  # bytes that are read at either end of a row
_OPENING = re.compile(rb'([!-~]+)\t(?:(\d{1,9})\t|(\{)(?:"num_boxes": ?(\d{1,9}), ?)?"features": ?")')
_PLAIN_CLOSING = re.compile(rb"\r?\n")
_JSON_CLOSING = re.compile(rb'"(?:, ?"num_boxes": ?(\d{1,9}))?\}\r?\n')
_FEATURES = re.compile(rb'"features"\s*:\s*"')
_FORMS = 'a key, num_boxes and base64, or a key and {"num_boxes": ..., "features": ...}'


class Row(NamedTuple):
    key: str
    boxes: int
    start: int  # of the base64 text, in the file
    size: int  # of that text
    end: int  # of the row


def base64_size(values: int) -> int:
    return (4 * values + 2) // 3 * 4


def skim(descriptor: int, start: int, width: int, listed_ends: Mapping[int, int]) -> Row | None:
    """The row at `start` from its two ends alone, since its number of boxes tells its length.

    None unless it has one of the usual forms, and ends where it should.
    """
    if not (opening := _OPENING.match(os.pread(descriptor, _EDGE, start))):
        return None
    key, plain_boxes, brace, json_boxes = opening.groups()
    boxes, listed_end = plain_boxes or json_boxes, listed_ends.get(start)
    if not boxes and listed_end:
        tail_start = max(start, listed_end - _EDGE)
        last = _JSON_CLOSING.search(os.pread(descriptor, listed_end - tail_start, tail_start))
        boxes = last and last[1]
    if not boxes:
        return None
    first, size = start + opening.end(), base64_size(int(boxes) * width)
    closing = (_JSON_CLOSING if brace else _PLAIN_CLOSING).match(os.pread(descriptor, _EDGE, first + size))
    if not closing or size > MAX_RECORD_BYTES or listed_end not in (None, end := first + size + closing.end()):
        return None
    return Row(key.decode(), int(boxes), first, size, end)


def parse(line: Line) -> tuple[Row, np.ndarray]:
    """A row in any form, and its values as [boxes, width]."""
    key, second = split_key(line.data)
    is_json = line.data[second : second + _EDGE].lstrip().startswith(b"{")
    boxes, first, last = (_json_columns if is_json else _plain_columns)(line.data, second)
    data = decode(line.data[first:last])
    if len(data) % (4 * boxes) if boxes else data:
        raise RowError(f"{len(data):,} bytes of features do not make {boxes} boxes of float32 values. {AGAIN}")
    stored_RF = np.frombuffer(data, "<f4").reshape(boxes, -1 if boxes else 0)
    if boxes and stored_RF.shape[1] <= GEOMETRY:
        raise RowError(f"a box has only {stored_RF.shape[1]} values. Store its features, then {GEOMETRY} of geometry.")
    if _is_float64(stored_RF):
        raise RowError("the features are float64, and would be misread as twice as many. Save them as float32.")
    return Row(key, boxes, line.start + first, last - first, line.end), stored_RF


def decode(text: bytes) -> bytes:
    if b"\\" in text:  # Some writers of JSON escape slashes, and some writers of base64 break lines.
        text = text.replace(b"\\/", b"/").replace(b"\\n", b"")
    try:
        return pybase64.b64decode(text, validate=True)
    except binascii.Error as error:
        raise RowError(f"the features are not valid base64 ({error}). {AGAIN}") from error


def _json_columns(data: bytes, second: int) -> tuple[int, int, int]:
    try:
        fields = json.loads(data[second:])
    except ValueError as error:
        raise RowError(f"the second column is not valid JSON ({error}). {AGAIN}") from error
    boxes, found = str(fields.get("num_boxes")), _FEATURES.search(data, second)
    if not (found and boxes.isdecimal()):
        raise RowError(f"the columns are not {_FORMS}. Check that this is the file of features.")
    return int(boxes), found.end(), data.index(b'"', found.end())


def _plain_columns(data: bytes, second: int) -> tuple[int, int, int]:
    boxes, tab, rest = data[second:].partition(b"\t")
    if not boxes.strip().isdigit() or not (tab or int(boxes) == 0):
        raise RowError(f"the columns are not {_FORMS}. Check that this is the file of features.")
    if int(boxes) == 0:
        return 0, second, second
    rest = rest.rstrip()
    last = second + len(boxes) + len(tab) + len(rest)
    return int(boxes), last - len(rest.rpartition(b"\t")[2].lstrip()), last


def _is_float64(stored_RF: np.ndarray) -> bool:
    """Read as float32, the high halves of float64 values look ordinary, and the low halves are wild or all zero."""
    low, high = stored_RF[:, 0::2], stored_RF[:, 1::2]
    if low.shape != high.shape or not (np.abs(high) < 16).all() or not high.any():
        return False
    return not low.any() or int(np.count_nonzero(np.isfinite(low) & (np.abs(low) > 1e9))) > 1
