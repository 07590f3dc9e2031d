"""Rows of a TSV file. They are counted from 1, and blank lines are not rows."""

import codecs
import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from vlp_jax import files
from vlp_jax.data.limits import MAX_RECORD_BYTES, OVERSIZED
from vlp_jax.errors import UserError

AGAIN = "Copy or download the file again."
_TAIL = 1 << 16


@dataclasses.dataclass(frozen=True)
class Line:
    start: int  # the offset in the file
    data: bytes  # with its line ending

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class RowError(Exception):
    """Its message says what is wrong with a row, and the remedy."""

    def at(self, path: Path, row: int, line: Line | None = None) -> UserError:
        if line and not line.data.endswith(b"\n"):
            return UserError(f"{path}, row {row}: the file seems to be cut off in this row, where {self}")
        return UserError(f"{path}, row {row}: {self}")


def lines(path: Path, start: int = 0) -> Iterator[Line]:
    with path.open("rb", buffering=_TAIL) as file:
        if not start:
            head = file.read(4)
            if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head:
                raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, or unpack it if it is compressed.")
            start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        file.seek(start)
        while data := file.readline(MAX_RECORD_BYTES + 1):
            if data.partition(b"\r")[2].strip():
                raise UserError(f"{path}, from byte {start:,}: the lines end in CR alone. Save it with LF or CRLF.")
            if len(data) > MAX_RECORD_BYTES:
                raise UserError(f"{path}: the row at byte {start:,} is {OVERSIZED}. Check the file's line endings.")
            if not data.isspace():
                yield Line(start, data)
            start += len(data)


def unended_line(path: Path) -> Line | None:
    """The last row if no line ending follows it, as in a file that was cut off."""
    with path.open("rb") as file:
        size = end = file.seek(0, os.SEEK_END)
        while end and size - end <= MAX_RECORD_BYTES:
            start = file.seek(max(0, end - _TAIL))
            if (found := file.read(end - start).rfind(b"\n")) >= 0:
                end = start + found + 1
                break
            end = start
    return next(lines(path, end), None) if end < size else None


def split_key(data: bytes) -> tuple[str, int]:
    """A row's key, and where its second column starts."""
    if (tab := data.find(b"\t")) < 0:
        raise RowError("there is no tab after the image key. Separate the columns with tabs.")
    if data.startswith((b'"{', b'"['), tab + 1):
        raise RowError("the JSON is in quotes, as CSV writers put it. Join the columns with tabs, without quoting.")
    try:
        return data[:tab].decode().strip(), tab + 1
    except UnicodeDecodeError as error:
        raise RowError("the image key is not UTF-8 text. Save the file as UTF-8.") from error


def listed_ends(path: Path) -> dict[int, int]:
    """From each row's start to its end, by the `.lineidx` beside the file. It may be stale, so this is only a hint."""
    try:
        starts = [int(word) for word in files.read_unicode(path.with_suffix(".lineidx")).split()]
    except (UserError, ValueError):
        return {}
    size = path.stat().st_size
    return {start: end for start, end in itertools.pairwise([*starts, size]) if start < end <= size}
