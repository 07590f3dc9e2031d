"""Oscar's small files, and the rows of any of its TSV files: labels, dicts by image, and lists of any length.

Rows are counted from 1, and blank lines are not rows. An image's *tags* are the class names of its labels, joined by
spaces.
"""

import codecs
import contextlib
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

import pydantic

from vlp_jax import files
from vlp_jax.data import MAX_RECORD_BYTES, OVERSIZED
from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.pickles import read_torch_file
from vlp_jax.errors import UserError

COPY_AGAIN = "Copy or download the file again."
_CHUNK = 1 << 16  # bytes
_MOST_OBJECT_LENGTH = 1 << 20  # characters of one entry of a JSON list
_FIRST_OBJECT = re.compile(r"\s*\[\s*(?=\{)")
_NEXT_OBJECT = re.compile(r"\s*,\s*(?=\{)")
_LIST_END = re.compile(r"\s*\]\s*")
_EMPTY_LIST = re.compile(r"\s*\[\s*\]\s*")
_LABELS_FORM = 'a list such as [{"class": "dog"}]'

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


@dataclasses.dataclass(frozen=True)
class TsvLine:
    """One line of a file, and its place there."""

    start: int  # the offset in the file
    data: bytes  # with its line ending

    @property
    def end(self) -> int:
        return self.start + len(self.data)


class RowError(Exception):
    """A fault in one row. The message says what is wrong with it, and the remedy."""

    def at(self, path: Path, row: int, line: TsvLine | None = None) -> UserError:
        """Return the error for the user, with the file and the row."""
        if line and not line.data.endswith(b"\n"):
            return UserError(f"{path}, row {row}: the file seems to be cut off in this row, where {self}")
        return UserError(f"{path}, row {row}: {self}")


def tsv_lines(path: Path, start: int = 0) -> Iterator[TsvLine]:
    """Yield the rows of a UTF-8 file, from the byte `start` on."""
    with path.open("rb", buffering=_CHUNK) as file:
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
    """Return the last row if no line ending follows it, as in a file that was cut off."""
    with path.open("rb") as file:
        size = end = file.seek(0, os.SEEK_END)
        while end and size - end <= MAX_RECORD_BYTES:
            start = file.seek(max(0, end - _CHUNK))
            if (newline := file.read(end - start).rfind(b"\n")) >= 0:
                end = start + newline + 1
                break
            end = start
    return next(tsv_lines(path, end), None) if end < size else None


def split_key(data: bytes) -> tuple[str, int]:
    """Return a row's key, and where its second column starts."""
    if (tab := data.find(b"\t")) < 0:
        raise RowError("there is no tab after the image key. Separate the columns with tabs.")
    if data.startswith((b'"{', b'"['), tab + 1):
        raise RowError("the JSON is in quotes, as CSV writers put it. Join the columns with tabs, without quoting.")
    try:
        return data[:tab].decode().strip(), tab + 1
    except UnicodeDecodeError as error:
        raise RowError("the image key is not UTF-8 text. Save the file as UTF-8.") from error


def listed_row_ends(path: Path) -> dict[int, int]:
    """Map each row's start to its end, by the `.lineidx` beside the file. It may be stale, so this is only a hint."""
    try:
        starts = [int(word) for word in files.read_unicode(path.with_suffix(".lineidx")).split()]
    except (UserError, ValueError):
        return {}
    size = path.stat().st_size
    return {start: end for start, end in itertools.pairwise([*starts, size]) if start < end <= size}


def read_by_image(path: Path, what: str) -> dict[str, Any]:
    """Read a `torch.save` file that gives `what` for each image, in the file's order."""
    saved = read_torch_file(path)
    if not isinstance(saved, dict) or not saved:
        raise UserError(f"{path} must hold a dict from image keys to {what}, and not an empty one. Check the path.")
    by_image = {}
    for spelling, value in saved.items():
        if (key := id_key(spelling)) in by_image:
            raise UserError(f"{path} has the image {key} twice, in two spellings. Keep one.")
        by_image[key] = value
    return by_image


def json_list(value: Any) -> list[Any] | None:
    """Return a list, which may have been saved as a JSON string, or None for anything else."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return None
    return list(value) if isinstance(value, list | tuple) else None


def parse_fields(model: type[_Model], fields: object, place: object) -> _Model:
    """Check the fields of a JSON or YAML object. `place` says where it is, for a message."""
    try:
        return model.model_validate(fields)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "its content"
        problems = {"missing": "is missing", "extra_forbidden": "is not a known key"}
        problem = problems.get(fault["type"]) or fault["msg"].removeprefix("Input ").partition(", unable")[0]
        raise UserError(f"{place}: {key} {problem}. Correct it, as docs/original-data.md describes it.") from error


def json_objects(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects in a JSON file's list. GQA's lists have gigabytes, so only a piece is in memory at a time."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    try:
        with path.open(encoding=encoding) as file:
            yield from _listed_objects(file, path)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not Unicode text. Save it as UTF-8, or unpack it if it is compressed.") from error


def _listed_objects(file: TextIO, path: Path) -> Iterator[dict[str, Any]]:
    decoder = json.JSONDecoder()
    text = ""
    position = 0  # in `text`, after the last object
    count = 0
    while True:
        fault = "it is not a list of objects"
        if start := (_NEXT_OBJECT if count else _FIRST_OBJECT).match(text, position):
            try:
                fields, position = decoder.raw_decode(text, start.end())
            except (ValueError, RecursionError) as error:  # Mostly, the rest of the object is still to be read.
                fault = getattr(error, "msg", "it is nested too deeply")
            else:
                count += 1
                yield fields
                continue
        text = text[position:]
        position = 0
        more = file.read(max(_CHUNK, len(text)))
        if not more and (_LIST_END if count else _EMPTY_LIST).fullmatch(text):
            return
        if not more or len(text) > _MOST_OBJECT_LENGTH:
            raise UserError(
                f"{path}, entry {count + 1}: the JSON is cut off or not valid here ({fault}). "
                "Correct it, or copy or download the file again."
            )
        text += more


def read_label_rows(
    path: Path, is_needed: Callable[[str], bool] = lambda key: True, *, ground_truth: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield the key and the tags of each row of a TSV file of labels whose key `is_needed`.

    With `ground_truth`, a row's annotated objects are preferred to its detected ones.
    """
    for row, line in enumerate(tsv_lines(path), start=1):
        try:
            key, start = split_key(line.data)
            if is_needed(key) or not line.data.endswith(b"\n"):  # An unended row may have been cut off.
                yield key, _row_tags(line.data[start:], ground_truth=ground_truth)
        except RowError as error:
            raise error.at(path, row, line) from error


def read_answer_rows(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the key and the answer of each row of a pre-training corpus's QA_fileB.tsv."""
    for row, line in enumerate(tsv_lines(path), start=1):
        try:
            key, start = split_key(line.data)
            fields = _row_json(line.data[start:])
            words = fields.get("labels") if isinstance(fields, dict) else None
            if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
                raise RowError('the answer is not like {"labels": ["two"]}. Check that this is the file of answers.')
        except RowError as error:
            raise error.at(path, row, line) from error
        yield key, " ".join(words)


def check_label_end(path: Path) -> None:
    """Refuse a TSV file of labels that was cut off in its last row."""
    if line := unended_line(path):
        with contextlib.suppress(RowError):
            _, start = split_key(line.data)
            _row_tags(line.data[start:])
            return
        list(read_label_rows(path, lambda key: False))  # It raises the error, with the row's number.


def read_saved_labels(path: Path) -> dict[str, str]:
    """Return each image's tags from a `torch.save` file of the release of 2020, which has labels or ready tags."""
    tags = {}
    for key, labels in read_by_image(path, "labels").items():
        text = labels if isinstance(labels, str) else _tags(labels)
        if text is None:
            raise UserError(f"{path}: the labels of image {key} are neither a string nor {_LABELS_FORM}. Correct them.")
        tags[key] = text
    return tags


def _row_json(column: bytes) -> Any:
    try:
        return json.loads(column.decode())
    except UnicodeDecodeError as error:
        raise RowError("the labels are not UTF-8 text. Save the file as UTF-8.") from error
    except ValueError as error:
        raise RowError(f"the labels are not valid JSON ({error}). {COPY_AGAIN}") from error


def _row_tags(column: bytes, *, ground_truth: bool = False) -> str:
    labels = _row_json(column)
    if isinstance(labels, dict):
        labels = labels.get("gt_objects" if ground_truth and "gt_objects" in labels else "objects")
    text = _tags(labels)
    if text is None:
        raise RowError(f"the labels are not {_LABELS_FORM}. Check that this is the file of labels.")
    return text


def _tags(labels: Any) -> str | None:
    """Join the labels' class names, or return None if these are no labels."""
    if not isinstance(labels, list | tuple):
        return None
    classes: list[Any] = [label.get("class") if isinstance(label, dict) else None for label in labels]
    return " ".join(classes) if all(isinstance(name, str) for name in classes) else None


def read_image_keys(path: Path) -> list[str]:
    """Read Oscar's `--eval_img_keys_file`: the images to evaluate on, in order."""
    line_of: dict[str, int] = {}
    for number, line in enumerate(files.read_unicode(path).split("\n"), start=1):
        if not (key := id_key(line)):
            continue
        if not key.isprintable():
            raise UserError(f"{path}, line {number}: {key[:40]!r} is not a key. Give one on each line, in UTF-8.")
        if key in line_of:
            raise UserError(f"{path}, line {number}: the image {key} is on line {line_of[key]} too. List it once.")
        line_of[key] = number
    if not line_of:
        raise UserError(f"{path} lists no images. Give one image key on each line.")
    return list(line_of)


def read_candidates(path: Path) -> dict[str, list[tuple[str, int]]]:
    """Read Oscar's `--eval_caption_index_file`: each image's captions to rank, as (image key, its caption from 0)."""
    candidates = {}
    for key, value in read_by_image(path, "candidate captions").items():
        pairs = json_list(value)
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
