"""The rows of a lexicon or of a file of passages: from a workbook, a table, JSON or lines of Python literals."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.data.annotations.document import Document, read_document
from vlp_jax.data.annotations.fields import FormatError, plain, scalar, spelt_value
from vlp_jax.data.annotations.json_text import is_json, json_documents
from vlp_jax.data.annotations.table_text import possible_headers, table_records
from vlp_jax.data.idioms.idiom import MAX_IDIOM_CHARACTERS, MAX_IDIOM_PIECES
from vlp_jax.data.tokenizer import fewest_pieces
from vlp_jax.errors import UserError

CHINESE = "gb18030"  # which includes GBK and GB2312
# In order of preference, and spelt as `plain` gives them.
CERTAIN_NAMES = ("idiom", "词语", "詞語", "成语", "成語", "idioms")  # No other kind of file has them.
IDIOM_NAMES = (*CERTAIN_NAMES, "expression", "phrase", "word")
SENTIMENT_NAMES = ("majlabel", "极性", "極性", "sentiment", "polarity", "label", "情感")
EMOTION_NAMES = ("情感分类", "情感分類", "fineemotion", "emotion")
CONTEXT_NAMES = ("content", "context", "sentence", "passage", "例句", "句子", "text")
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\u2060\ud800-\udfff]")

Record = dict[str, Any]  # by plain name


def open_document(path: Path, encoding: str | None, needed: Sequence[str] = IDIOM_NAMES) -> Document:
    """Of a workbook, a sheet that has idioms and one of the `needed` columns."""
    if not path.is_file():
        raise UserError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give a file.")
    return read_document(
        path, encoding, lambda header: any(plain(n) in needed for n in header) * _merit(header), CHINESE
    )


def has_records(text: str) -> bool:
    """Whether it is JSON or has a header. In a bare list, "word" or "phrase" may well be an entry."""
    headers = ((at, _merit(cells), plain("".join(cells[:1]))) for at, _, cells in possible_headers(text.lstrip()))
    return is_json(text) or any(merit > 1 or (at == 0 and merit and first != "word") for at, merit, first in headers)


def records_in(document: Document) -> Iterator[tuple[str, Record]]:
    """Each with its place, which names the file. A table without a column of idioms has none."""
    text = document.text
    with document.blamed():
        for place, record in _objects(text) if is_json(text) else table_records(text, _merit):
            yield document.at(place), {plain(str(name)): value for name, value in reversed(list(record.items()))}


def list_in(path: Path, encoding: str | None = None) -> list[Any] | None:
    """As JSON or as a Python literal. None if the file holds anything else."""
    value = spelt_value(open_document(path, encoding).text.strip())
    return value if isinstance(value, list) else None


def column(record: Mapping[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in record), None)


def cell(record: Record, names: Sequence[str], place: str) -> str:
    name = column(record, names)
    return tidy(record[name], place) if name else ""


def tidy(value: Any, place: str) -> str:
    try:
        return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", scalar(value, place)).split()))
    except FormatError as error:
        raise UserError(str(error)) from error


def checked_idiom(text: str, place: str) -> str:
    if not text:
        raise UserError(f"{place}: the idiom is missing. Fill it in, or leave out that entry.")
    if len(text) > MAX_IDIOM_CHARACTERS:
        raise UserError(
            f"{place}: the idiom has {len(text):,} characters, and the limit is {MAX_IDIOM_CHARACTERS}. Shorten it."
        )
    if len(text) > MAX_IDIOM_PIECES and (pieces := fewest_pieces(text)) > MAX_IDIOM_PIECES:
        raise UserError(
            f"{place}: the idiom has at least {pieces} word pieces, and the limit is {MAX_IDIOM_PIECES}. Shorten it."
        )
    return text


def _merit(header: list[str]) -> int:
    names = dict.fromkeys(map(plain, header))
    others = sum(bool(column(names, known)) for known in (SENTIMENT_NAMES, EMOTION_NAMES, CONTEXT_NAMES))
    return 1 + others if column(names, (*IDIOM_NAMES, "groundtruth")) else 0


def _objects(text: str) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    lines = {f"line {number}": line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if all(line[0] == "{" and line[-1] == "}" for line in lines.values()):  # ChID has lines that are not JSON.
        documents = ((place, spelt_value(line)) for place, line in lines.items())
        return (found for place, value in documents for found in _unpacked(place, value, "", len(lines) == 1))
    return (found for place, value in json_documents(text) for found in _unpacked(place, value, "", True))


def _unpacked(place: str, value: Any, idiom: str, outer: bool) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """A file's one value may be a list of records, or an object with such a list for each idiom."""
    if outer and isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _unpacked(f"entry {number}{f' of {idiom!r}' * bool(idiom)}", item, idiom, False)
    elif outer and isinstance(value, dict) and value and all(isinstance(item, list) for item in value.values()):
        for key, items in value.items():
            yield from _unpacked(place, items, str(key), True)
    elif isinstance(value, dict):
        yield place, value | ({"idiom": idiom} if idiom and "idiom" not in value else {})
    elif isinstance(value, str):
        yield place, {"idiom": idiom, "sentence": value} if idiom else {"idiom": value}
    else:
        raise FormatError(f'{place}: not a valid object. Write it as {{"idiom": "see red", "sentence": "..."}}.')
