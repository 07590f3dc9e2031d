"""Reads one file as a source of records. `read_file` is the one way from bytes to those."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.formats import parquet, parsers, tables
from vlp_jax.data.formats.entries import is_blank
from vlp_jax.data.formats.fields import DEFAULT_COLUMNS, Columns, Fields, FormatError, Record
from vlp_jax.data.formats.layouts import Flattener
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.errors import UserError

_MAX_FILE_BYTES = 2 * 2**30
_WORKBOOK_START = b"PK\x03\x04"  # An xlsx file is a zip archive.
# Files that we do not read: how each begins, and what the message says that it is.
_REFUSED_BYTES = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Office file. Save it as xlsx without a password, or as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"\xff\xd8\xff": "an image. Give the file of captions, and the images' folder with --images",
}
_REFUSED_TEXTS = {
    r"\s*<(\?xml|!DOCTYPE|\w+[^<>]*>\s*<)": "XML or HTML. Convert it to CSV or JSON, or give vlp_jax.prepare its rows",
    r"\s*\[Script Info\]": "SubStation subtitles. Convert them to SRT or WebVTT, as ffmpeg does",
    r"\s*\Z": "empty. Give the file that holds the texts",
}
# The detected encodings that we accept, and Python's codec for each. On a short file, any other is too often wrong.
_TRUSTED_CODECS = {"windows-1252": "cp1252", "gb18030": "gb18030", "Big5": "big5hkscs", "Shift_JIS": "cp932"}
_GARBLED = re.compile(r"[a-z][À-ÖØ-ÞŠŽŸ]|[A-Z][ŠŸ][a-z]|â€|\W”\w")  # as in cafÃ©, or from a Mac, cafŽ
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # left around text that was copied from Markdown


def read_file(
    path: Path,
    columns: Columns = DEFAULT_COLUMNS,
    encoding: str | None = None,
    *,
    sheet_role: str = "sentiment",
    line_role: str = "",
) -> RecordSource:
    """Return the records of a file. Its format is told from its contents, since a suffix often misleads.

    If a workbook has several sheets of idioms, the one is read that has a column with the role `sheet_role`.
    With `line_role`, a file without a header is a plain list: each line is a record with one field of that name.
    """
    if not path.is_file():
        raise UserError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give a file.")
    with path.open("rb") as file:
        start = file.read(len(_WORKBOOK_START))
    records: Iterable[Record]
    try:
        if start == parquet.MAGIC:
            rows = enumerate(parquet.parquet_rows(path, columns))
            format_name, records = "Parquet", (Record(f"row {number}", plain_values(row)) for number, row in rows)
        elif start == _WORKBOOK_START:
            format_name, records = "workbook", tables.workbook_records(path, columns, sheet_role, line_role)
        else:
            format_name, records = _parse_text(decode_file(path, encoding), path, columns, line_role)
        return _make_source(path, format_name, list(records), columns)
    except FormatError as error:
        raise UserError(f"{path}, {error}") from error
    except (MemoryError, RecursionError):
        raise UserError(f"{path} does not fit the memory. Keep fewer rows in it, or use a larger machine.") from None


def _parse_text(text: str, path: Path, columns: Columns, line_role: str) -> tuple[str, Iterator[Record]]:
    """Return the name of a text's format, and its records. A text of no other format is a table."""
    for start, advice in _REFUSED_TEXTS.items():
        if re.match(start, text, re.IGNORECASE):
            raise UserError(f"{path} is {advice}.")

    holds_sentences = line_role == "text" and path.suffix.lower() == ".txt"  # The first may begin as JSON does.
    for text_format in parsers.TEXT_FORMATS:
        if text_format.start.match(text) and not holds_sentences:
            return text_format.name, text_format.parse(text)

    grid = tables.delimited_grid(text, columns)
    if line_role and not tables.is_table(grid, path.suffix, line_role):
        return "lines", parsers.parse_lines(text, path.suffix, line_role)
    return "table", tables.grid_records(grid, columns, unit="line")


def _make_source(path: Path, format_name: str, parsed: list[Record], columns: Columns) -> RecordSource:
    """Flatten the parsed records, and put the file's name before each place."""
    flat, layouts = flat_records(parsed, columns, is_document=format_name == "JSON" and len(parsed) == 1)
    records = [record._replace(place=f"{path}, {record.place}") for record in flat]
    return RecordSource(str(path), path, ", ".join([format_name, *layouts]), records, columns)


def flat_records(
    parsed: Iterable[Record], columns: Columns, *, is_document: bool = False
) -> tuple[list[Record], list[str]]:
    """Return the flat records in nested ones, and the names of the public layouts among them."""
    flattener = Flattener(columns)
    records = []
    for place, values, fault in parsed:
        if fault:
            records.append(Record(place, {}, fault))
        else:
            records += flattener.flatten("" if is_document else place, values, {}, is_document=is_document)
    return records, sorted(flattener.layouts_seen)


def decode_file(path: Path, encoding: str | None) -> str:
    """Return a file's text, without a byte order mark and with "\\n" for every line ending."""
    size = path.stat().st_size
    if size > _MAX_FILE_BYTES:
        raise UserError(f"{path} has {size / 2**30:.1f} GiB, and the limit is 2 GiB. Keep fewer rows or fields in it.")
    data = path.read_bytes()
    for start, advice in _REFUSED_BYTES.items():
        if data.startswith(start):
            raise UserError(f"{path} is {advice}.")

    codec = encoding or json.detect_encoding(data)  # That function tells UTF-8, 16 and 32 apart in any text.
    try:
        text = data.decode(codec)
    except LookupError as error:
        raise UserError(f"--encoding is {encoding}, which is unknown. Give a name such as cp1251 or gbk.") from error
    except UnicodeDecodeError as error:
        if encoding or codec != "utf-8":
            raise UserError(f"{path} cannot be decoded: {error}. Save it as UTF-8, or give its --encoding.") from error
        text = _decode_legacy(data, path, line=1 + data.count(b"\n", 0, error.start))
    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    return _CODE_FENCE.sub("", files.with_newlines(text))


def _decode_legacy(data: bytes, path: Path, line: int) -> str:
    """Decode a file that stops being UTF-8 at `line`, or refuse it if its detected encoding may be wrong."""
    import chardetng_py

    detected = chardetng_py.detect(data)
    non_ascii = [raw for raw in data.splitlines() if not raw.isascii()]
    utf8_count = sum(raw.decode(errors="ignore").encode() == raw for raw in non_ascii)
    by_chance = 0 if detected == "windows-1252" else len(non_ascii) / 2  # A little Chinese may be valid UTF-8.
    if utf8_count > by_chance:
        raise UserError(
            f"{path}, line {line}: this is not UTF-8, though other lines are. Type it again, or give the --encoding."
        )

    codec = _TRUSTED_CODECS.get(detected, "ascii")
    text = data.decode(codec, errors="replace")
    if "\ufffd" in text or _GARBLED.search(text):
        advice = "Save it as UTF-8, or name its encoding with --encoding."
        with contextlib.suppress(LookupError, UnicodeDecodeError):
            if detected not in _TRUSTED_CODECS and data.decode(detected):
                advice = f"Save it as UTF-8, or try --encoding {detected} and check the texts."
        raise UserError(f"{path}, line {line}: this is not UTF-8, and the file's encoding is not certain. {advice}")

    example = next(text_line for text_line in text.split("\n") if not text_line.isascii())
    log.info(f"{path} is read as {codec}, as in: {example.strip()[:80]}")
    return text


def plain_values(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row with the types that JSON has, in place of collections, bytes, paths and NumPy's."""
    values = json.loads(json.dumps(dict(row), default=_json_value, skipkeys=True))
    return {sys.intern(name): value for name, value in values.items()}  # All rows then share their names.


def _json_value(value: Any) -> Any:
    """Return what stands in JSON for a value that it has no type for."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Set | ValuesView | Iterator):
        return list(value)
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):  # Other bytes are refused, if their field is read as text.
            return value.decode()
    if hasattr(value, "tolist"):
        return value.tolist()
    return None if str(value) == "<NA>" else str(value)


def read_texts(path: Path, encoding: str | None = None) -> dict[int, str]:
    """Return a file's texts that are not blank, by number: a plain list's by their line, and others counted from 1."""
    path = path.expanduser()
    if not os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it is False for an impossible name
        raise UserError(f"The captions {path} are not a file. Give a text file, or in Python a list of sentences.")
    source = read_file(path, encoding=encoding, line_role="text")
    if source.format == "lines":  # Each place ends in the line's number.
        return {int(record.place.rpartition(" ")[2]): record.values["text"] for record in source.records}

    texts = source.read("texts", Fields.texts)
    source.warn_of_skipped()
    if all(map(is_blank, texts)):
        raise UserError(f"{path} holds no texts. Write one on each line, or put them in a column called text.")
    return {number: text for number, text in enumerate(texts, 1) if not is_blank(text)}


def read_sentences(path: Path, encoding: str | None = None) -> list[str]:
    """Return a file's texts in order, each with single spaces between its words."""
    return [" ".join(text.split()) for text in read_texts(path, encoding).values()]
