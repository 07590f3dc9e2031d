"""Oscar's files of region features: TSV files with base64 text, and dicts of tensors that `torch.save` wrote.

Both are large, so each is indexed once, and then only the bytes of the regions that are asked for are read.

Indexing a TSV reads under a kilobyte of each row, because `num_boxes` tells where it ends. `.lineidx` is checked row by
row. Rows are read whole if they have further columns or JSON keys, or if `num_boxes` follows `features` and there is no
`.lineidx`.
"""

import abc
import binascii
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlp_jax.console import log, progress
from vlp_jax.data import MAX_RECORD_BYTES
from vlp_jax.data.cached import CachedArrays, byte_strings, stamp
from vlp_jax.data.oscar_files.tables import (
    COPY_AGAIN,
    RowError,
    TsvLine,
    listed_row_ends,
    read_by_image,
    split_key,
    tsv_lines,
    unended_line,
)
from vlp_jax.data.pickles import file_offset
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError

GEOMETRY = 6  # A stored row ends with x1, y1, x2, y2, width and height.
_EDGE = 256  # bytes that are read at either end of a row
_ROW_START = re.compile(rb'([!-~]+)\t(?:(\d{1,9})\t|(\{)(?:"num_boxes": ?(\d{1,9}), ?)?"features": ?")')
_PLAIN_ROW_END = re.compile(rb"\r?\n")
_JSON_ROW_END = re.compile(rb'"(?:, ?"num_boxes": ?(\d{1,9}))?\}\r?\n')
_FEATURES = re.compile(rb'"features"\s*:\s*"')
_FORMS = 'a key, num_boxes and base64, or a key and {"num_boxes": ..., "features": ...}'


class FeatureFile(abc.ABC):
    """A file of features, whose images are numbered from 0 in the file's order.

    Its index is built on first use, and has at least each image's key and number of boxes, as `keys` and `counts`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def index(self) -> CachedArrays:
        return CachedArrays("oscar-features", stamp(self.path), self._build_index)

    @property
    @abc.abstractmethod
    def stored_width(self) -> int:
        """The number of values that are stored for a box, the geometry included."""

    def image_keys(self) -> list[str]:
        return [key.decode() for key in self.index["keys"].tolist()]

    def regions(self, image: int, most: int) -> Regions:
        """Return an image's first regions, up to `most`."""
        count = min(most, int(self.index["counts"][image]))
        stored_RF = self._read(image, count) if count else np.zeros((0, self.stored_width), np.float32)
        if not np.isfinite(stored_RF).all():
            raise UserError(f"{self._place(image)}: the features include NaN or infinity. Extract them again.")
        return Regions(stored_RF[:, :-GEOMETRY], stored_RF[:, -GEOMETRY:-2], sizes_R2=stored_RF[:, -2:])

    def _bytes(self, start: int, size: int) -> bytes:
        """Read from the file. Opening it each time costs little, and leaves no handle to keep out of a pickle."""
        with self.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, start)
        if len(data) < size:
            raise UserError(f"{self.path} has become shorter since it was opened. Restore it, and start again.")
        return data

    @abc.abstractmethod
    def _build_index(self) -> dict[str, np.ndarray]: ...

    @abc.abstractmethod
    def _read(self, image: int, count: int) -> np.ndarray:
        """Return an image's first `count` stored rows, as float32."""

    @abc.abstractmethod
    def _place(self, image: int) -> str:
        """Say where an image is, for a message."""


class _FeatureRow(NamedTuple):
    """An image, and where its features lie."""

    key: str
    boxes: int
    start: int  # of the base64 text, in the file
    size: int  # of that text
    end: int  # of the row


class FeatureTsv(FeatureFile):
    """A TSV file with a row for each image: its key, its number of boxes, and its float32 values in base64."""

    @functools.cached_property
    def stored_width(self) -> int:
        """The width in the first row with boxes. The file's end is checked too, so a partial copy is known at once."""
        for number, line in enumerate(tsv_lines(self.path), start=1):
            row, stored_RF = self._parse(line, number)
            if row.boxes:
                self._check_end(stored_RF.shape[1])
                return stored_RF.shape[1]
        raise UserError(f"{self.path} has no row with features. {COPY_AGAIN}")

    def _check_end(self, width: int) -> None:
        """Refuse a file that was cut off in its last row."""
        if line := unended_line(self.path):
            with contextlib.suppress(RowError):
                _, stored_RF = _parse_row(line)
                if stored_RF.shape[1] in (0, width):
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

    def _rows(self, width: int) -> Iterator[_FeatureRow]:
        """Yield every row, from its ends alone where that is possible."""
        listed_ends = listed_row_ends(self.path)
        start = 0
        number = 1
        with self.path.open("rb", buffering=0) as file, progress("Megabytes", self.path.stat().st_size >> 20) as update:
            while row := _skim_row(file.fileno(), start, width, listed_ends) or self._whole_row(start, number, width):
                yield row
                start = row.end
                number += 1
                update(start >> 20, self.path.name)

    def _whole_row(self, start: int, number: int, width: int) -> _FeatureRow | None:
        """Read and check all of the row at `start`, or return None at the end of the file."""
        line = next(tsv_lines(self.path, start), None)
        if line is None:
            return None
        row, stored_RF = self._parse(line, number)
        if row.boxes and stored_RF.shape[1] != width:
            raise RowError(
                f"a box has {stored_RF.shape[1]} values, and those of earlier rows have {width}. "
                "Restore the file from a copy, or make it again with one detector."
            ).at(self.path, number, line)
        return row

    def _parse(self, line: TsvLine, number: int) -> tuple[_FeatureRow, np.ndarray]:
        try:
            return _parse_row(line)
        except RowError as error:
            raise error.at(self.path, number, line) from error

    def _read(self, image: int, count: int) -> np.ndarray:
        start, size = self.index["spans"][image].tolist()
        values = count * self.stored_width
        if size == _base64_size(int(self.index["counts"][image]) * self.stored_width):
            size = _base64_size(values)  # Without escapes in the text, the boxes that are not kept need not be read.
        try:
            data = _decode_base64(self._bytes(start, size))
            if len(data) < 4 * values:
                raise RowError(f"there are too few features for its boxes. {COPY_AGAIN}")
        except RowError as error:
            raise error.at(self.path, image + 1) from error
        return np.frombuffer(data, "<f4", values).reshape(count, self.stored_width)

    def _place(self, image: int) -> str:
        return f"{self.path}, row {image + 1}"


class FeatureTensors(FeatureFile):
    """A `torch.save` file with a tensor for each image.

    The index says where each tensor lies, which spares every worker the unpickling of the whole dict.
    """

    @property
    def stored_width(self) -> int:
        return int(self.index["width"][0])

    def _build_index(self) -> dict[str, np.ndarray]:
        log.info("Indexing %s. This is done once.", self.path)
        tensors = read_by_image(self.path, "tensors of features")
        width = 0
        layouts = []  # each tensor's offset, item size and two strides, in bytes
        for key, tensor in tensors.items():
            if isinstance(tensor, np.ndarray) and tensor.shape[:1] == (0,):
                layouts.append((0, 0, 0, 0))
                continue
            if not isinstance(tensor, np.ndarray) or tensor.ndim != 2 or not np.issubdtype(tensor.dtype, np.floating):
                raise UserError(f"{self.path}, image {key}: not a float tensor of [boxes, values]. Save it as one.")
            width = width or tensor.shape[1]
            if tensor.shape[1] != width:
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


class JoinedFeatures(FeatureFile):
    """Several files of features, whose images are numbered through. Messages about the whole name the first."""

    def __init__(self, parts: Sequence[FeatureFile]) -> None:
        super().__init__(parts[0].path)
        self.parts = parts

    @functools.cached_property
    def index(self) -> CachedArrays:
        return CachedArrays("oscar-joined-features", [part.index.name for part in self.parts], self._build_index)

    @functools.cached_property
    def stored_width(self) -> int:
        return common_width(self.parts)

    def _build_index(self) -> dict[str, np.ndarray]:
        arrays = {name: np.concatenate([part.index[name] for part in self.parts]) for name in ("keys", "counts")}
        return arrays | {"starts": np.cumsum([0, *(len(part.index["counts"]) for part in self.parts)])}

    def _locate(self, image: int) -> tuple[FeatureFile, int]:
        """Return the file that has an image, and the image's number there."""
        starts = self.index["starts"]
        part = int(np.searchsorted(starts, image, side="right")) - 1
        return self.parts[part], image - int(starts[part])

    def _read(self, image: int, count: int) -> np.ndarray:
        part, number = self._locate(image)
        return part._read(number, count)

    def _place(self, image: int) -> str:
        part, number = self._locate(image)
        return part._place(number)


def common_width(feature_files: Sequence[FeatureFile]) -> int:
    """Return the number of values that all these files store for a box. Refuse files that differ in it."""
    first = feature_files[0]
    for other in feature_files:
        if other.stored_width != first.stored_width:
            raise UserError(
                f"{first.path} has {first.stored_width} values for a box, and {other.path} has {other.stored_width}. "
                "Use one detector's files."
            )
    return first.stored_width


# Rows of a TSV file of features


def _base64_size(values: int) -> int:
    """Return the length of the base64 text of so many float32 values."""
    return (4 * values + 2) // 3 * 4


def _skim_row(descriptor: int, start: int, width: int, listed_ends: Mapping[int, int]) -> _FeatureRow | None:
    """Read the row at `start` from its two ends alone, since its number of boxes tells its length.

    Return None unless it has one of the usual forms, and ends where it should.
    """
    head = _ROW_START.match(os.pread(descriptor, _EDGE, start))
    if not head:
        return None
    key, plain_boxes, brace, json_boxes = head.groups()
    boxes = plain_boxes or json_boxes
    listed_end = listed_ends.get(start)
    if not boxes and listed_end:  # The number may follow the features.
        tail_start = max(start, listed_end - _EDGE)
        if listed_tail := _JSON_ROW_END.search(os.pread(descriptor, listed_end - tail_start, tail_start)):
            boxes = listed_tail[1]
    if not boxes:
        return None
    first = start + head.end()
    size = _base64_size(int(boxes) * width)
    tail = (_JSON_ROW_END if brace else _PLAIN_ROW_END).match(os.pread(descriptor, _EDGE, first + size))
    if not tail or size > MAX_RECORD_BYTES:
        return None
    end = first + size + tail.end()
    return _FeatureRow(key.decode(), int(boxes), first, size, end) if listed_end in (None, end) else None


def _parse_row(line: TsvLine) -> tuple[_FeatureRow, np.ndarray]:
    """Read a whole row in any form, and also return its values as [boxes, width]."""
    key, second = split_key(line.data)
    is_json = line.data[second : second + _EDGE].lstrip().startswith(b"{")
    boxes, first, last = (_json_columns if is_json else _plain_columns)(line.data, second)
    data = _decode_base64(line.data[first:last])
    left_over = len(data) % (4 * boxes) if boxes else len(data)
    if left_over:
        raise RowError(f"{len(data):,} bytes of features do not make {boxes} boxes of float32 values. {COPY_AGAIN}")
    stored_RF = np.frombuffer(data, "<f4").reshape(boxes, -1 if boxes else 0)
    if boxes and stored_RF.shape[1] <= GEOMETRY:
        raise RowError(f"a box has only {stored_RF.shape[1]} values. Store its features, then {GEOMETRY} of geometry.")
    if _is_float64(stored_RF):
        raise RowError("the features are float64, and would be misread as twice as many. Save them as float32.")
    return _FeatureRow(key, boxes, line.start + first, last - first, line.end), stored_RF


def _decode_base64(text: bytes) -> bytes:
    import pybase64

    if b"\\" in text:  # Some writers of JSON escape slashes, and some writers of base64 break lines.
        text = text.replace(b"\\/", b"/").replace(b"\\n", b"")
    try:
        return pybase64.b64decode(text, validate=True)
    except binascii.Error as error:
        raise RowError(f"the features are not valid base64 ({error}). {COPY_AGAIN}") from error


def _json_columns(data: bytes, second: int) -> tuple[int, int, int]:
    """Return the number of boxes, and the start and end of the base64 text, if the second column is JSON."""
    try:
        fields = json.loads(data[second:])
    except ValueError as error:
        raise RowError(f"the second column is not valid JSON ({error}). {COPY_AGAIN}") from error
    boxes = str(fields.get("num_boxes"))
    features_key = _FEATURES.search(data, second)
    if not (features_key and boxes.isdecimal()):
        raise RowError(f"the columns are not {_FORMS}. Check that this is the file of features.")
    return int(boxes), features_key.end(), data.index(b'"', features_key.end())


def _plain_columns(data: bytes, second: int) -> tuple[int, int, int]:
    """Return the same if the second column is the number of boxes, and the last one is the text."""
    boxes, tab, rest = data[second:].partition(b"\t")
    if not boxes.strip().isdigit() or not (tab or int(boxes) == 0):
        raise RowError(f"the columns are not {_FORMS}. Check that this is the file of features.")
    if int(boxes) == 0:
        return 0, second, second
    rest = rest.rstrip()
    last = second + len(boxes) + len(tab) + len(rest)
    text = rest.rpartition(b"\t")[2].lstrip()
    return int(boxes), last - len(text), last


def _is_float64(stored_RF: np.ndarray) -> bool:
    """Return whether these float32 values were written as float64.

    The high halves of float64 values look ordinary, and the low halves are wild or all zero.
    """
    low, high = stored_RF[:, 0::2], stored_RF[:, 1::2]
    if low.shape != high.shape or not (np.abs(high) < 16).all() or not high.any():
        return False
    return not low.any() or int(np.count_nonzero(np.isfinite(low) & (np.abs(low) > 1e9))) > 1
