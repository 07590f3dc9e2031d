"""What the two kinds of feature file have in common."""

import abc
import binascii
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pybase64

from vlp_jax.console import log, progress
from vlp_jax.data.cached import CachedArrays, byte_strings, stamp
from vlp_jax.data.limits import MAX_RECORD_BYTES
from vlp_jax.data.oscar_files import tables
from vlp_jax.data.oscar_files.tables import AGAIN, RowError, TsvLine, read_by_image, split_key
from vlp_jax.data.pickles import file_offset
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError

GEOMETRY = 6  # A stored row ends with x1, y1, x2, y2, width and height.


class FeatureFile(abc.ABC):
    """Images are numbered from 0 in the file's order. The index is built on first use, and has `keys` and `counts`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def index(self) -> CachedArrays:
        return CachedArrays("oscar-features", stamp(self.path), self._build_index)

    @property
    @abc.abstractmethod
    def stored_width(self) -> int:
        """With the geometry."""

    def image_keys(self) -> list[str]:
        return [key.decode() for key in self.index["keys"].tolist()]

    def regions(self, image: int, most: int) -> Regions:
        count = min(most, int(self.index["counts"][image]))
        stored_RF = self._read(image, count) if count else np.zeros((0, self.stored_width), np.float32)
        if not np.isfinite(stored_RF).all():
            raise UserError(f"{self._place(image)}: the features include NaN or infinity. Extract them again.")
        return Regions(stored_RF[:, :-GEOMETRY], stored_RF[:, -GEOMETRY:-2], sizes_R2=stored_RF[:, -2:])

    def _bytes(self, start: int, size: int) -> bytes:
        """Opens the file each time, which costs little beside the read and leaves nothing to keep from a pickle."""
        with self.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, start)
        if len(data) < size:
            raise UserError(f"{self.path} has become shorter since it was opened. Restore it, and start again.")
        return data

    @abc.abstractmethod
    def _build_index(self) -> dict[str, np.ndarray]: ...

    @abc.abstractmethod
    def _read(self, image: int, count: int) -> np.ndarray:
        """The first `count` stored rows, as float32."""

    @abc.abstractmethod
    def _place(self, image: int) -> str:
        """For messages."""


_EDGE = 256  # bytes that are read at either end of a row
_OPENING = re.compile(rb'([!-~]+)\t(?:(\d{1,9})\t|(\{)(?:"num_boxes": ?(\d{1,9}), ?)?"features": ?")')
_PLAIN_CLOSING = re.compile(rb"\r?\n")
_JSON_CLOSING = re.compile(rb'"(?:, ?"num_boxes": ?(\d{1,9}))?\}\r?\n')
_FEATURES = re.compile(rb'"features"\s*:\s*"')
_FORMS = 'a key, num_boxes and base64, or a key and {"num_boxes": ..., "features": ...}'


class FeatureRow(NamedTuple):
    key: str
    boxes: int
    start: int  # of the base64 text, in the file
    size: int  # of that text
    end: int  # of the row


def base64_size(values: int) -> int:
    return (4 * values + 2) // 3 * 4


def skim(descriptor: int, start: int, width: int, listed_ends: Mapping[int, int]) -> FeatureRow | None:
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
    return FeatureRow(key.decode(), int(boxes), first, size, end)


def parse(line: TsvLine) -> tuple[FeatureRow, np.ndarray]:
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
    return FeatureRow(key, boxes, line.start + first, last - first, line.end), stored_RF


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


class FeatureTsv(FeatureFile):
    @functools.cached_property
    def stored_width(self) -> int:
        """That of the first row with boxes. The file's end is checked too, so a partial copy is known at once."""
        for number, line in enumerate(tables.lines(self.path), start=1):
            row, stored_RF = self._parse(line, number)
            if row.boxes:
                self._check_end(stored_RF.shape[1])
                return stored_RF.shape[1]
        raise UserError(f"{self.path} has no row with features. {tables.AGAIN}")

    def _check_end(self, width: int) -> None:
        if line := tables.unended_line(self.path):
            with contextlib.suppress(tables.RowError):
                if parse(line)[1].shape[1] in (0, width):
                    return
            list(self._rows(width))  # It raises the error, with the row's number.

    def _build_index(self) -> dict[str, np.ndarray]:
        log.info("Indexing %s. This is done once.", self.path)
        keys, counts, starts, sizes, _ = zip(*self._rows(self.stored_width), strict=True)
        return {
            "keys": byte_strings(keys),
            "counts": np.array(counts, np.int32),
            "spans": np.array([starts, sizes], np.int64).T,
        }

    def _rows(self, width: int) -> Iterator[FeatureRow]:
        listed_ends, start, number = tables.listed_ends(self.path), 0, 1
        with self.path.open("rb", buffering=0) as file, progress("Megabytes", self.path.stat().st_size >> 20) as update:
            while row := skim(file.fileno(), start, width, listed_ends) or self._row(start, number, width):
                yield row
                start, number = row.end, number + 1
                update(start >> 20, self.path.name)

    def _row(self, start: int, number: int, width: int) -> FeatureRow | None:
        """Reads all of the row. None at the end of the file."""
        if not (line := next(tables.lines(self.path, start), None)):
            return None
        row, stored_RF = self._parse(line, number)
        if row.boxes and stored_RF.shape[1] != width:
            raise tables.RowError(
                f"a box has {stored_RF.shape[1]} values, and those of earlier rows have {width}. "
                "Restore the file from a copy, or make it again with one detector."
            ).at(self.path, number, line)
        return row

    def _parse(self, line: tables.TsvLine, number: int) -> tuple[FeatureRow, np.ndarray]:
        try:
            return parse(line)
        except tables.RowError as error:
            raise error.at(self.path, number, line) from error

    def _read(self, image: int, count: int) -> np.ndarray:
        (start, size), values = self.index["spans"][image].tolist(), count * self.stored_width
        if size == base64_size(int(self.index["counts"][image]) * self.stored_width):
            size = base64_size(values)  # Without escapes in the text, the boxes that are not kept need not be read.
        try:
            data = decode(self._bytes(start, size))
            if len(data) < 4 * values:
                raise tables.RowError(f"there are too few features for its boxes. {tables.AGAIN}")
        except tables.RowError as error:
            raise error.at(self.path, image + 1) from error
        return np.frombuffer(data, "<f4", values).reshape(count, self.stored_width)

    def _place(self, image: int) -> str:
        return f"{self.path}, row {image + 1}"


class FeatureTensors(FeatureFile):
    """The index says where each tensor lies, which spares every worker the unpickling of the whole dict."""

    @property
    def stored_width(self) -> int:
        return int(self.index["width"][0])

    def _build_index(self) -> dict[str, np.ndarray]:
        log.info("Indexing %s. This is done once.", self.path)
        tensors, width, layouts = read_by_image(self.path, "tensors of features"), 0, []
        for key, tensor in tensors.items():
            if isinstance(tensor, np.ndarray) and tensor.shape[:1] == (0,):
                layouts.append((0, 0, 0, 0))
                continue
            if not isinstance(tensor, np.ndarray) or tensor.ndim != 2 or not np.issubdtype(tensor.dtype, np.floating):
                raise UserError(f"{self.path}, image {key}: not a float tensor of [boxes, values]. Save it as one.")
            if tensor.shape[1] != (width := width or tensor.shape[1]):
                raise UserError(
                    f"{self.path}, image {key}: a box has {tensor.shape[1]} values, and those of earlier images have "
                    f"{width}. Make the file again with one detector."
                )
            if (offset := file_offset(tensor)) is None:
                raise UserError(f"{self.path} was compressed after torch.save wrote it. Load it and save it again.")
            layouts.append((offset, tensor.itemsize, tensor.strides[0], tensor.strides[1]))
        if width <= GEOMETRY:
            raise UserError(f"{self.path} has no features. Store each box's features, then {GEOMETRY} of geometry.")
        return {
            "keys": byte_strings(tensors),
            "counts": np.array([len(tensor) for tensor in tensors.values()], np.int32),
            "layouts": np.array(layouts, np.int64),
            "width": np.array([width]),
        }

    def _read(self, image: int, count: int) -> np.ndarray:
        start, itemsize, *strides = self.index["layouts"][image].tolist()
        data = self._bytes(start, (count - 1) * strides[0] + (self.stored_width - 1) * strides[1] + itemsize)
        return np.ndarray((count, self.stored_width), f"<f{itemsize}", data, 0, strides).astype(np.float32)

    def _place(self, image: int) -> str:
        return f"{self.path}, image {self.index['keys'][image].decode()}"
