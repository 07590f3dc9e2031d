"""The parsers of texts that are not tables: JSON and JSON Lines, subtitles, Charades-STA and plain lists.

A new format is a function from text to records, and a row in `TEXT_FORMATS` at the end of this file. The function
yields a record with a fault for a line that it cannot read, and raises `FormatError` if it cannot read the file.
"""

import html
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from vlp_jax import files
from vlp_jax.data.formats.fields import FormatError, Record, parse_literal

if TYPE_CHECKING:
    import webvtt

_JSON_GAP = re.compile(r"(?:[\s,]|(?://|#).*)*+")  # what may stand between values, which includes comment lines
_JSON_LINES = re.compile(r"\s*\{.*\n\s*\{")  # No indented object starts so.
_JSON_DECODER = json.JSONDecoder(object_pairs_hook=files.unrepeated, strict=False)  # A string may hold a line break.
_MAX_LITERAL_CHARACTERS = 2**20

# A cue is one subtitle: a line with its timing, and then its text.
_TIMESTAMP = r"\d+:\d\d[\d:.,]*"
_TIMESTAMP_END = re.compile(r"(:\d\d)(?:[.,](\d+))?(?![\d:])")  # the seconds, and their fraction
_TIMING = re.compile(rf"\s*{_TIMESTAMP}\s*-->\s*{_TIMESTAMP}")
_MEANT_AS_TIMING = re.compile(
    rf"\s*{_TIMESTAMP}\s*\S{{1,3}}>.*"  # It has a start and some arrow,
    rf"|\W*\S{{0,24}}[.,]\d{{3}}\W+{_TIMESTAMP}[.,]\d{{3}}\b.*"  # or two times with milliseconds,
    rf"|.{{0,24}}-->\s*{_TIMESTAMP}.*"  # or an arrow and an end.
)
_TIMING_REMEDY = "Write its times as 00:00:01.000 --> 00:00:04.000."
_MARKUP = re.compile(r"</?(?:[biucv]|font|ruby|rt|lang)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE)
_FLASH_MILLISECONDS = 100  # A shorter cue is not meant to be read.

_CHARADES_LINE = re.compile(r"(?P<video>\S+)\s(?P<start>[\d.]+)\s(?P<end>[\d.]+)##(?P<text>.*)")


class TextFormat(NamedTuple):
    """A format that is recognised by how its text begins."""

    name: str  # for `prepare --dry-run`
    start: re.Pattern[str]
    parse: Callable[[str], Iterator[Record]]


def _parse_json(text: str) -> Iterator[Record]:
    """Yield each JSON value of the text, still nested. In JSON Lines, a line that is not valid spoils only itself."""
    parts = text.split("\n") if _JSON_LINES.match(text) else [text]
    for first_line, part in enumerate(parts, 1):
        yield from _json_values(part, first_line)


def _json_values(text: str, first_line: int) -> Iterator[Record]:
    """Yield the values that follow each other in a text, up to and including the first that is not valid."""
    line = first_line
    start = end = 0
    while (gap := _JSON_GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = _JSON_DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # ChID has lines of Python literals.
            value = parse_literal(text[start : start + _MAX_LITERAL_CHARACTERS].strip())
            if isinstance(value, dict) and all(isinstance(key, str) for key in value):
                yield Record(f"line {line}", value)
            else:
                fault = f"not valid JSON at column {error.colno} ({error.msg}). Repair it, or copy the file again."
                yield _bad_line(first_line + error.lineno - 1, fault)
            return
        except files.RepeatedKeyError as error:
            yield _bad_line(line, str(error))
            return
        except (RecursionError, ValueError):
            yield _bad_line(line, "the JSON is nested too deeply, or has a huge number. Repair it.")
            return
        yield Record(f"line {line}", value)


def _parse_subtitles(text: str) -> Iterator[Record]:
    """Yield the cues of SRT or WebVTT, with their times in milliseconds."""
    import webvtt

    good_lines = []
    broken_lines = []
    for number, line in enumerate(text.split("\n"), 1):
        if not _MEANT_AS_TIMING.fullmatch(line):
            continue
        if _TIMING.match(line):
            good_lines.append(number)
        else:
            broken_lines.append(number)
            yield _bad_line(number, f"the cue cannot be read. {_TIMING_REMEDY}")

    as_webvtt = text.lstrip() if "WEBVTT" in text[:99] else _srt_to_webvtt(text)
    try:
        cues = webvtt.from_buffer(io.StringIO(as_webvtt)).captions
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError):
        cues = []
    if len(cues) != len(good_lines):  # The library passes over what it cannot read.
        first = min(broken_lines or good_lines, default=1)
        raise FormatError(f"line {first} or later: a cue cannot be read. {_TIMING_REMEDY}")
    yield from _cue_records(cues, good_lines)


def _srt_to_webvtt(srt: str) -> str:
    """Rewrite SRT as WebVTT, because the library takes only the strictest form of SRT."""
    srt_lines = [line.strip() for line in srt.split("\n") if line.strip()]
    cues_are_numbered = srt_lines[0].isdecimal()
    lines = ["WEBVTT"]
    for line in srt_lines:
        if _MEANT_AS_TIMING.fullmatch(line):
            if cues_are_numbered and lines[-1].isdecimal():
                lines.pop()
            lines += ["", _TIMESTAMP_END.sub(_with_milliseconds, line)]
        else:
            lines.append(line.replace("-->", "--&gt;"))
    return "\n".join(lines)


def _with_milliseconds(timestamp_end: re.Match[str]) -> str:
    seconds, fraction = timestamp_end.groups(default="")
    return f"{seconds}.{fraction[:3].ljust(3, '0')}"


def _cue_records(cues: list["webvtt.Caption"], line_numbers: list[int]) -> Iterator[Record]:
    """Yield what each cue newly says, without markup.

    Automatic captions roll: a cue begins with the last lines of the one before. Those are left out.
    """
    shown: list[str] = []
    shown_until = -1
    for number, cue in zip(line_numbers, cues, strict=True):
        start = cue.start_time.in_milliseconds()
        end = cue.end_time.in_milliseconds()
        padded_lines = [" ".join(html.unescape(_MARKUP.sub("", line)).split()) for line in cue.lines]
        lines = [line for line in padded_lines if line]
        # A cue of one line that repeats the last is said twice, unless it is padded or only flashes by.
        rolls = start <= shown_until and (len(padded_lines) > 1 or end - start < _FLASH_MILLISECONDS)
        new_lines = _without_overlap(shown, lines) if rolls else lines
        if new_lines:
            yield Record(f"line {number}", {"start_ms": start, "end_ms": end, "text": " ".join(new_lines)})
        shown = lines or shown
        shown_until = end


def _without_overlap(earlier: list[str], lines: list[str]) -> list[str]:
    """Return `lines` without the longest run at their start with which `earlier` ends."""
    for count in range(len(lines), 0, -1):
        if lines[:count] == earlier[-count:]:
            return lines[count:]
    return lines


def _parse_charades_sta(text: str) -> Iterator[Record]:
    """Yield the lines of the form VIDEO START END##TEXT."""
    for number, line in enumerate(text.split("\n"), 1):
        if match := _CHARADES_LINE.match(line.strip()):
            yield Record(f"line {number}", match.groupdict())
        elif line.strip():
            yield _bad_line(number, "it is not of the form VIDEO START END##TEXT. Correct it.")


def parse_lines(text: str, suffix: str, role: str) -> Iterator[Record]:
    """Yield each line of a plain list as a record with one field, which is called `role`.

    In a file with the `suffix` .csv or .tsv a line may be quoted, and must be if it holds a delimiter.
    """
    delimiters = {".csv": "[\t,;]", ".tsv": "\t"}.get(suffix.lower())
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        if delimiters:
            if quoted := re.fullmatch(r'\s*"((?:[^"]|"")*)"[,;\s]*', line):
                line = quoted[1].replace('""', '"')
            elif re.search(delimiters, line.strip()):
                raise FormatError(f"line {number} has several columns. Begin with a header, such as id,{role}.")
        yield Record(f"line {number}", {role: line})


def _bad_line(number: int, fault: str) -> Record:
    return Record(f"line {number}", {}, FormatError(fault))


TEXT_FORMATS = (
    TextFormat("JSON", re.compile(_JSON_GAP.pattern + r'(\{|\[\s*[\[\]{"])'), _parse_json),
    TextFormat("subtitles", re.compile(rf"\s*(WEBVTT|(\d+\s+)?{_TIMESTAMP}\s*\S{{1,3}}>)"), _parse_subtitles),
    TextFormat("Charades-STA", re.compile(rf"\s*{_CHARADES_LINE.pattern}"), _parse_charades_sta),
)
