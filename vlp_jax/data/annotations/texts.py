"""Reads sentences or posts that come by themselves: one on each line, or the texts of a table or of JSON."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlp_jax.data.annotations.document import Document, read_document
from vlp_jax.data.annotations.entries import is_text
from vlp_jax.data.annotations.fields import Columns, FormatError, captions_in, find_layout, plain
from vlp_jax.data.annotations.folder import IMAGE_FILE
from vlp_jax.data.annotations.json_text import is_json, json_records, json_rows
from vlp_jax.data.annotations.table_text import caption_merit, possible_headers, table_records, table_rows
from vlp_jax.errors import UserError

_OTHER_NAMES = ("tweet", "post", "review", "content", "prompt", "query")  # besides those of captions


def read_sentences(path: Path, encoding: str | None = None) -> list[str]:
    return [" ".join(text.split()) for text in read_texts(path, encoding).values()]


def read_texts(path: Path, encoding: str | None = None) -> dict[int, str]:
    """Those that are not blank: lines by their number, and other texts by their place from 1."""
    if not os.path.isfile(path := path.expanduser()):  # noqa: PTH113 - unlike Path's, it is False for an impossible name
        raise UserError(f"The captions {path} are not a file. Give a text file, or in Python a list of sentences.")
    document, suffix = read_document(path, encoding, _merit), path.suffix.lower()
    with document.blamed():
        if suffix in (".json", ".jsonl") and is_json(document.text):
            texts = _numbered(_json_texts(document.text))
        elif document.is_sheet or suffix in (".csv", ".tsv") or _begins_as_captions(document.text):
            texts = _table_texts(document, suffix)
        else:
            texts = {number: line for number, line in enumerate(document.text.split("\n"), 1) if line.strip()}
    if not texts:
        raise UserError(f"{path} is empty. Write one sentence on each line.")
    return texts


def lone_cells(document: Document, suffix: str, header: str) -> Iterator[tuple[int, str]]:
    """The lines of a table of one column without a header, by their number. `header` is one to suggest."""
    for number, line in enumerate(document.text.split("\n"), 1):
        quoted = re.fullmatch(r'"((?:[^"]|"")*)"[,;]*', line := line.strip())
        if not quoted and re.search("[\t,;]" if suffix == ".csv" else "\t", line):
            raise FormatError(f"line {number} has several columns. Begin with a header, such as {header}.")
        if text := quoted[1].replace('""', '"') if quoted else line:
            yield number, text


def _text_columns(header: list[str]) -> list[int]:
    others = [at for at, name in enumerate(header) if plain(name) in _OTHER_NAMES]
    return [*find_layout(header, Columns()).captions] or others[:1]


def _merit(header: list[str]) -> int:
    return bool(_text_columns(header)) + caption_merit(Columns())(header)


def _begins_as_captions(text: str) -> bool:
    """Flickr's files end in .txt. In any other such file, a line is a sentence whatever signs it has."""
    rows = (cells for _, _, cells in possible_headers(text.lstrip().partition("\n")[0]) if len(cells) > 1)
    return any(caption_merit(Columns())(row) == 2 or (IMAGE_FILE.search(row[0]) and " " not in row[0]) for row in rows)


def _table_texts(document: Document, suffix: str) -> dict[int, str]:
    headers = [cells for _, _, cells in possible_headers(document.text)]
    if any(map(caption_merit(Columns()), headers)):
        texts = [row.caption for row in table_rows(document.text, Columns())]
    elif any(map(_text_columns, headers)):
        texts = [text for place, record in table_records(document.text, _merit) for text in _texts_of(record, place)]
    else:
        return dict(lone_cells(document, suffix, "id,text"))
    return _numbered(texts)


def _numbered(texts: list[str]) -> dict[int, str]:
    """A blank keeps its number, so that the others can be matched with their rows."""
    return {number: text for number, text in enumerate(texts, 1) if is_text(text)}


def _json_texts(text: str) -> list[str]:
    found = [_texts_of(record, place) for place, record in json_records(text)]
    return [one for own in found for one in own] if all(found) else [r.caption for r in json_rows(text, Columns())]


def _texts_of(record: Any, place: str) -> list[str]:
    values = [[*record.values()][at] for at in _text_columns([*record])] if isinstance(record, dict) else [record]
    return [text for value in values for text, _ in captions_in(value, place)]
