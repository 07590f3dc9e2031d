"""The one way from a file to records. A new format is a function and a row in `_FORMATS`."""

import contextlib
import html
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Set, ValuesView
from pathlib import Path
from typing import Any

import webvtt

from vlp_jax.data.formats.decoding import read_text
from vlp_jax.data.formats.entries import SPLITS, is_text, split_name
from vlp_jax.data.formats.fields import ROLES, Columns, FormatError, Record, find_keys, named
from vlp_jax.data.formats.json_text import JSON_START, Unfolder, json_values
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.formats.tables import Grid, delimited_grid, find_header, grid_records, head_of, sheet_grids
from vlp_jax.errors import UserError, some

USUAL = Columns()
_STAMP = r"\d+:\d\d[\d:.,]*"
_SECONDS = re.compile(r"(:\d\d)(?:[.,](\d+))?(?![\d:])")  # the end of a stamp, and its fraction
_CUE = re.compile(rf"\s*{_STAMP}\s*-->\s*{_STAMP}")
_CUE_LIKE = re.compile(
    rf"\s*{_STAMP}\s*\S{{1,3}}>.*|\W*\S{{0,24}}[.,]\d{{3}}\W+{_STAMP}[.,]\d{{3}}\b.*|.{{0,24}}-->\s*{_STAMP}.*"
)
_MARKUP = re.compile(r"</?(?:[biucv]|font|ruby|rt|lang)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE)
_STA_LINE = re.compile(r"(\S+)\s([\d.]+)\s([\d.]+)##(.*)")


def _subtitles(text: str) -> Iterator[Record]:
    """Yields the cues without markup, and without the lines that automatic captions carry over from cue to cue."""
    timings = {number: line for number, line in enumerate(text.split("\n"), 1) if _CUE_LIKE.fullmatch(line)}
    broken = {number for number, line in timings.items() if not _CUE.match(line)}
    remedy = "Write its times as 00:00:01.000 --> 00:00:04.000."
    yield from (Record(f"line {n}", {}, FormatError(f"the cue cannot be read. {remedy}")) for n in sorted(broken))
    try:
        cues = webvtt.from_buffer(io.StringIO(text.lstrip() if "WEBVTT" in text[:99] else _as_webvtt(text))).captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError):
        cues = []
    if len(cues) != len(timings) - len(broken):  # The library passes over what it cannot read.
        raise FormatError(f"line {min(broken or timings or [1])} or later: a cue cannot be read. {remedy}")
    shown, shown_until = list[str](), -1
    for number, cue in zip(sorted(timings.keys() - broken), cues, strict=True):
        lines = [" ".join(html.unescape(_MARKUP.sub("", line)).split()) for line in cue.lines]
        said = [line for line in lines if line]
        start, end = cue.start_time.in_milliseconds(), cue.end_time.in_milliseconds()
        # A cue of one line that repeats the last is said twice, unless it is padded or only flashes by.
        rolls = start <= shown_until and (len(lines) > 1 or end - start < 100)
        carried = max(count for count in range(len(said) + 1) if not count or said[:count] == shown[-count:])
        if new := said[carried:] if rolls else said:
            yield Record(f"line {number}", {"start_ms": start, "end_ms": end, "text": " ".join(new)})
        shown, shown_until = said or shown, end


def _as_webvtt(srt: str) -> str:
    """Respells SRT, of which the library takes only the strictest form, as WebVTT."""
    lines, result = [line.strip() for line in srt.split("\n") if line.strip()], ["WEBVTT"]
    for line in lines:
        if _CUE_LIKE.fullmatch(line):
            if lines[0].isdecimal() and result[-1].isdecimal():  # the cue's number
                result.pop()
            result += ["", _SECONDS.sub(lambda found: f"{found[1]}.{found[2] or '':0<3.3}", line)]
        else:
            result.append(line.replace("-->", "--&gt;"))
    return "\n".join(result)


def _charades_sta(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if found := _STA_LINE.match(line.strip()):
            yield Record(f"line {number}", dict(zip(("video", "start", "end", "text"), found.groups(), strict=True)))
        elif line.strip():
            yield Record(f"line {number}", {}, FormatError("it is not of the form VIDEO START END##TEXT. Correct it."))


_FORMATS = (  # a name, how such a text begins, and its reader. Any other text is a table.
    ("JSON", JSON_START, json_values),
    ("subtitles", re.compile(rf"\s*(WEBVTT|(\d+\s+)?{_STAMP}\s*\S{{1,3}}>)"), _subtitles),
    ("Charades-STA", re.compile(rf"\s*{_STA_LINE.pattern}"), _charades_sta),
)
_REFUSED = {  # how such a text begins, and what to say of it
    r"\s*<(\?xml|!DOCTYPE|\w+[^<>]*>\s*<)": "XML or HTML. Convert it to CSV or JSON, or give vlp_jax.prepare its rows",
    r"\s*\[Script Info\]": "SubStation subtitles. Convert them to SRT or WebVTT, as ffmpeg does",
    r"\s*\Z": "empty. Give the file that holds the texts",
}


def read_file(
    path: Path, columns: Columns = USUAL, encoding: str | None = None, wanted: str = "sentiment", lines_of: str = ""
) -> RecordSource:
    """Returns the records of a file. Its format is told from its contents, since a suffix often misleads.

    Of a workbook's sheets of idioms, the one is preferred that has the role `wanted`.
    With `lines_of`, a file without a header is a plain list, and each line is a record with a field of that name.
    """
    if not path.is_file():
        raise UserError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}. Give a file.")
    with path.open("rb") as file:
        is_workbook = file.read(4) == b"PK\x03\x04"
    try:
        if is_workbook:
            return _source(path, "workbook", list(_sheet_records(path, columns, wanted, lines_of)), columns)
        text = read_text(path, encoding)
        for pattern, advice in _REFUSED.items():
            if re.match(pattern, text, re.IGNORECASE):
                raise UserError(f"{path} is {advice}.")
        for name, beginning, read in _FORMATS:
            if beginning.match(text) and not (lines_of == "text" and path.suffix.lower() == ".txt"):
                return _source(path, name, list(read(text)), columns)
        grid = delimited_grid(text, columns)
        if lines_of and not _is_table(grid, path, lines_of):
            return _source(path, "lines", list(_lines(text, path, lines_of)), columns)
        return _source(path, "table", list(grid_records(grid, columns, "line")), columns)
    except FormatError as error:
        raise UserError(f"{path}, {error}") from error
    except (MemoryError, RecursionError):
        raise UserError(f"{path} does not fit the memory. Keep fewer rows in it, or use a larger machine.") from None


def read_rows(rows: Iterable[Mapping[str, Any]], columns: Columns) -> RecordSource:
    """Returns the records of a program's own dicts, whose values may be collections, bytes, paths and NumPy's too."""

    def plain_value(value: Any) -> Any:
        if isinstance(value, Set | ValuesView | Iterator):
            return sorted(value, key=str) if isinstance(value, set | frozenset) else list(value)
        if isinstance(value, bytes):
            with contextlib.suppress(UnicodeDecodeError):  # Other bytes are refused, if their field is read as text.
                return value.decode()
        return value.tolist() if hasattr(value, "tolist") else None if str(value) == "<NA>" else str(value)

    parsed = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise UserError(f"Row {number} is a {type(row).__name__}. Give a dict for each, with a field for the text.")
        parsed.append(Record(f"row {number}", json.loads(json.dumps(dict(row), default=plain_value, skipkeys=True))))
    return _source(Path("<rows>"), "dicts", parsed, columns)  # Their files are looked for from the working folder.


def _source(path: Path, name: str, parsed: list[Record], columns: Columns) -> RecordSource:
    unfolder, records = Unfolder(columns), list[Record]()
    whole = name == "JSON" and len(parsed) == 1
    for place, values, fault in parsed:
        found = [Record(place, {}, fault)] if fault else unfolder.records("" if whole else place, values, {}, whole)
        records += [Record(f"{path}, {one.place}", one.values, one.fault) for one in found]
    return RecordSource(str(path), path, ", ".join([name, *sorted(unfolder.layouts)]), records, columns)


def _sheet_records(path: Path, columns: Columns, wanted: str, lines_of: str) -> Iterator[Record]:
    """Reads the sheets that are named after splits, or else the best one. No other may hold such rows."""
    grids, merits, filled = sheet_grids(path), {}, []
    for name, grid in grids.items():
        known, at = find_header(head := head_of(grid), columns)
        roles = find_keys(tuple(head[at]), "idioms", columns) if known else {}
        merits[name] = (roles.keys() >= {"idiom", wanted}, known, at < len(head))
        has_text = known > 1 and any("text" in find_keys(tuple(head[at]), kind, columns) for kind in ROLES)
        has_words = known and named(head[at], ROLES["posts"]["words"])
        if at + bool(known) < len(head) and (merits[name][0] or has_text or has_words or not known):
            filled.append(name)
    splits = [name for name in grids if split_name(name) in SPLITS]
    best = [name for name in grids if merits[name] == max(merits.values())]
    chosen = splits if len(splits) > 1 else best[:1]
    alike = [name for name in filled if merits[name][0] == merits[best[0]][0]]
    tied = best if len(splits) < 2 and best and any(merits[best[0]]) else []
    if len(rivals := dict.fromkeys([*chosen, *alike, *tied])) > len(chosen):
        sheets = some([repr(name) for name in rivals], most=12)
        raise UserError(f"{path} has rows on the sheets {sheets}. Join them in one, or in sheets train, val and test.")
    for name in chosen:
        grid, sheet = grids[name], f"sheet {name!r}, " if len(grids) > 1 else ""
        if lines_of and not merits[name][1] and all(len(cells) == 1 for cells in head_of(grid)):
            grid = [(0, [lines_of]), *grid]
        split = {"split": name} if len(splits) > 1 else {}
        yield from (
            Record(sheet + at, {**split, **row}, fault) for at, row, fault in grid_records(grid, columns, "row")
        )


def _is_table(grid: Grid, path: Path, role: str) -> bool:
    """Tells a table from a plain list, in which a line such as "word, to the wise" is an entry."""
    head = [cells for cells in head_of(grid) if cells]
    known, at = find_header(head, USUAL)
    if not known:
        return at == 0 and " " not in head[0][0] if head else False
    if path.suffix.lower() in (".csv", ".tsv"):
        return at == 0 or len(head[at]) > 1
    return known > 1 or (at == 0 and [cell.lower() for cell in head[0]] == [role])


def _lines(text: str, path: Path, role: str) -> Iterator[Record]:
    delimiters = {".csv": "[\t,;]", ".tsv": "\t"}.get(path.suffix.lower())
    for number, line in enumerate(text.split("\n"), 1):
        quoted = re.fullmatch(r'\s*"((?:[^"]|"")*)"[,;\s]*', line) if delimiters else None
        if delimiters and not quoted and re.search(delimiters, line.strip()):
            raise FormatError(f"line {number} has several columns. Begin with a header, such as id,{role}.")
        if line.strip():
            yield Record(f"line {number}", {role: quoted[1].replace('""', '"') if quoted else line})


def read_sentences(path: Path, encoding: str | None = None) -> list[str]:
    return [" ".join(text.split()) for text in read_texts(path, encoding).values()]


def read_texts(path: Path, encoding: str | None = None) -> dict[int, str]:
    """Returns the texts that are not blank: lines by their number, and other texts by their place from 1."""
    if not os.path.isfile(path := path.expanduser()):  # noqa: PTH113 - unlike Path's, it is False for an impossible name
        raise UserError(f"The captions {path} are not a file. Give a text file, or in Python a list of sentences.")
    source = read_file(path, encoding=encoding, lines_of="text")
    if source.format == "lines":
        return {int(record.place.rpartition(" ")[2]): record.values["text"] for record in source.records}
    texts = source.read("texts", lambda fields: fields.texts())
    source.warn_of_skipped()
    if not any(map(is_text, texts)):
        raise UserError(f"{path} holds no texts. Write one on each line, or put them in a column called text.")
    return {number: text for number, text in enumerate(texts, 1) if is_text(text)}
