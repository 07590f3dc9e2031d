"""Rows of a TSV file. They are counted from 1, and blank lines are not rows."""

import codecs
import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.limits import MAX_RECORD_BYTES, OVERSIZED
from vlp_jax.data.pickles import read_saved
from vlp_jax.errors import UserError

AGAIN = "Copy or download the file again."
_TAIL = 1 << 16


@dataclasses.dataclass(frozen=True)
class TsvLine:
    start: int  # the offset in the file
    data: bytes  # with its line ending

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class RowError(Exception):
    """Its message says what is wrong with a row, and the remedy."""

    def at(self, path: Path, row: int, line: TsvLine | None = None) -> UserError:
        if line and not line.data.endswith(b"\n"):
            return UserError(f"{path}, row {row}: the file seems to be cut off in this row, where {self}")
        return UserError(f"{path}, row {row}: {self}")


def lines(path: Path, start: int = 0) -> Iterator[TsvLine]:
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
                yield TsvLine(start, data)
            start += len(data)


def unended_line(path: Path) -> TsvLine | None:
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


def read_by_image(path: Path, what: str) -> dict[str, Any]:
    """A `torch.save` file that gives `what` for each image, in the file's order."""
    saved = read_saved(path)
    if not isinstance(saved, dict) or not saved:
        raise UserError(f"{path} must hold a dict from image keys to {what}, and not an empty one. Check the path.")
    by_image = {}
    for spelling, value in saved.items():
        if (key := id_key(spelling)) in by_image:
            raise UserError(f"{path} has the image {key} twice, in two spellings. Keep one.")
        by_image[key] = value
    return by_image


def as_list(value: Any) -> list[Any] | None:
    """A list, which may have been saved as a JSON string. None for anything else."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return None
    return list(value) if isinstance(value, list | tuple) else None


_FORM = 'a list such as [{"class": "dog"}]'


def read_label_rows(path: Path, wanted: Callable[[str], bool] = lambda key: True) -> Iterator[tuple[str, str]]:
    """The key and the tags of each row that is `wanted`."""
    for row, line in enumerate(lines(path), start=1):
        try:
            key, start = split_key(line.data)
            if wanted(key) or not line.data.endswith(b"\n"):
                yield key, _row_tags(line.data[start:])
        except RowError as error:
            raise error.at(path, row, line) from error


def check_label_end(path: Path) -> None:
    if line := unended_line(path):
        with contextlib.suppress(RowError):
            _row_tags(line.data[split_key(line.data)[1] :])
            return
        list(read_label_rows(path, lambda key: False))  # It raises the error, with the row's number.


def read_saved_labels(path: Path) -> dict[str, str]:
    """The release of 2020 has the labels in a `torch.save` file, some as ready tags."""
    tags = {}
    for key, labels in read_by_image(path, "labels").items():
        if (text := labels if isinstance(labels, str) else _tags(labels)) is None:
            raise UserError(f"{path}: the labels of image {key} are neither a string nor {_FORM}. Correct them.")
        tags[key] = text
    return tags


def _row_tags(column: bytes) -> str:
    try:
        labels = json.loads(column.decode())
    except UnicodeDecodeError as error:
        raise RowError("the labels are not UTF-8 text. Save the file as UTF-8.") from error
    except ValueError as error:
        raise RowError(f"the labels are not valid JSON ({error}). {AGAIN}") from error
    if (text := _tags(labels.get("objects") if isinstance(labels, dict) else labels)) is None:
        raise RowError(f"the labels are not {_FORM}. Check that this is the file of labels.")
    return text


def _tags(labels: Any) -> str | None:
    if not isinstance(labels, list | tuple):
        return None
    classes: list[Any] = [label.get("class") if isinstance(label, dict) else None for label in labels]
    return " ".join(classes) if all(isinstance(name, str) for name in classes) else None


def read_image_keys(path: Path) -> list[str]:
    """Oscar's `--eval_img_keys_file`: the images to evaluate on, in order."""
    lines: dict[str, int] = {}
    for number, line in enumerate(files.read_unicode(path).split("\n"), start=1):
        if not (key := id_key(line)):
            continue
        if not key.isprintable():
            raise UserError(f"{path}, line {number}: {key[:40]!r} is not a key. Give one on each line, in UTF-8.")
        if key in lines:
            raise UserError(f"{path}, line {number}: the image {key} is on line {lines[key]} too. List it once.")
        lines[key] = number
    if not lines:
        raise UserError(f"{path} lists no images. Give one image key on each line.")
    return list(lines)


def read_candidates(path: Path) -> dict[str, list[tuple[str, int]]]:
    """Oscar's `--eval_caption_index_file`: each image's captions to rank, as (image key, its caption from 0)."""
    candidates = {}
    for key, value in read_by_image(path, "candidate captions").items():
        pairs = as_list(value)
        if pairs is None or not all(map(_is_candidate, pairs)):
            raise UserError(
                f"{path}: the candidates of image {key} are not a list of [image key, caption number]. "
                "Give a file such as minival_caption_indexs_top20.pt."
            )
        candidates[key] = [(id_key(image), number) for image, number in pairs]
    return candidates


def _is_candidate(pair: object) -> bool:
    match pair:
        case [int() | str(), int(number)]:
            return number >= 0
    return False
