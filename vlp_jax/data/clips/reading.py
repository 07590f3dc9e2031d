"""Reads texts about videos, with their times, from a source. docs/clips.md lists the fields."""

import contextlib
import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.data.clips.frames import ClipSpan
from vlp_jax.data.formats.entries import CaptionRow, checked_row, is_blank
from vlp_jax.data.formats.fields import (
    BLANKS,
    Fields,
    FormatError,
    UnusableRowError,
    as_text,
    name_key,
    parse_literal,
)
from vlp_jax.data.formats.opening import SIDECAR_FORMAT, video_beside
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.errors import UserError

_CLOCK_TIME = re.compile(
    r"(?:(?:(?P<hours>\d{1,4}):)?(?P<minutes>\d{1,5}):)?(?P<seconds>\d{1,7}(?:[.,]\d*)?(?:e[-+]0\d)?|\.\d+)\s*s?",
    re.ASCII | re.IGNORECASE,
)
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d{2,}.*|\d{9,}.*")  # or a Unix time
_NUMBER_RANGE = re.compile(r"[\d.]+-[\d.]+")  # 1.5-12.25 is no date.
_LONGEST_PAUSE = 5.0  # seconds between cues that may still be joined
_LONGEST_CUE = 300  # seconds, for the typical cue of a transcript


@dataclasses.dataclass(frozen=True)
class ClipRow:
    """A text about a video, or about the stretch of it from `start` to `end` seconds."""

    place: str  # in the source, for messages
    video: str
    text: str
    start: float | None = None
    end: float | None = None
    split: str = ""
    entity_size: float | None = None  # the largest share of a frame that the thing which the text names covers


def read_clip_rows(source: RecordSource, videos: Path | None) -> list[ClipRow]:
    """Return the texts of a source. Those that name no video are about the one that has the file's name."""
    default_video = video_beside(source.path, videos) if source.path.is_file() else None
    rows = source.read("clips", lambda fields: _clip_rows(fields, default_video), needed=("text",))

    if source.format == SIDECAR_FORMAT:  # Each file may count time in its own unit.
        files = [list(group) for _, group in itertools.groupby(rows, lambda row: row.video)]
    else:
        files = [rows]
    rows = [row for file_rows in files for row in _in_seconds(source, file_rows)]

    unsplit = source.reject_unsplit({row.place: row.split for row in rows})
    rows = _without_reversed_times(source, [row for row in rows if row.place not in unsplit])
    if not rows:
        raise UserError(f"{source} holds no captions. Check that it is the right file, or give --caption-column.")
    return rows


def join_cues(rows: Sequence[ClipRow], min_words: int) -> list[ClipRow]:
    """Join neighbouring timed texts until they have `min_words` words, but not over a long pause."""
    if not min_words:
        return list(rows)
    timed = [row for row in rows if row.start is not None]
    result = [row for row in rows if row.start is None]
    for row in sorted(timed, key=lambda row: (row.video, row.split, row.start)):
        if result and _follows(result[-1], row) and len(result[-1].text.split()) < min_words:
            last = result.pop()
            row = dataclasses.replace(last, end=max(last.end or 0, row.end or 0), text=f"{last.text} {row.text}")
        result.append(row)
    return result


def _follows(earlier: ClipRow, row: ClipRow) -> bool:
    """Return whether a row starts soon after another, in the same video and split."""
    if earlier.end is None or row.start is None:
        return False
    return (earlier.video, earlier.split) == (row.video, row.split) and row.start - earlier.end <= _LONGEST_PAUSE


# From one record to its rows.


def _clip_rows(fields: Fields, default_video: str | None) -> Iterator[ClipRow]:
    """Yield a row for each text of a record."""
    name = fields.text("image")
    texts = fields.texts()
    if all(map(is_blank, texts)):
        raise UnusableRowError("no caption")

    # In a transcript, an id is the cue's and a name is the speaker's.
    is_cue = name_key(fields.name("image")) in ("id", "name") and fields.roles.keys() & {"start", "span"}
    if "image" not in fields.roles or (default_video and is_cue):
        name = default_video or ""
    if not name:
        raise FormatError(
            "no video is named, and none has this file's name. Name it in a field called video or with --video-column, "
            "or give the transcript the video's name, and that video's folder with --videos."
        )

    clip = ClipSpan.of(name)  # A name may have times in it.
    whole_clip = [(clip.start, clip.end)] * len(texts)
    spans = _spans(fields, len(texts)) or whole_clip
    for number, (text, (start, end)) in enumerate(zip(texts, spans, strict=True), 1):
        if is_blank(text):
            continue
        place = f"{fields.place}, text {number}" if len(texts) > 1 else fields.place
        row = checked_row(CaptionRow(place, clip.video, text, fields.text("split")))
        yield ClipRow(place, row.image, row.caption, start, end, row.split, _entity_size(fields))


def _spans(fields: Fields, count: int) -> list[tuple[float, float]]:
    """Return the start and end of each of a record's `count` texts, or nothing if they are about the whole video."""
    if "start" not in fields.roles and (times := _time_list(fields.value("span"))):
        pairs = times if isinstance(times[0], list | tuple) else [times] * count
        if len(pairs) != count or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            name = fields.name("span")
            raise FormatError(f"{name} does not fit the texts. Give [start, end] for each, or --ignore-column {name}.")
        return [(_parse_time(start), _parse_time(end)) for start, end in pairs]

    start = _time_field(fields, "start")
    end = _time_field(fields, "end")
    if start is not None and "end" not in fields.roles:
        duration = _time_field(fields, "duration")
        end = None if duration is None else start + duration
    if start is None and end is None:
        return []
    if start is None or end is None:
        raise FormatError("it has only one of start and end. Give both, or for the whole video neither.")
    return [(start, end)] * count


def _time_list(value: Any) -> Sequence[Any]:
    """Return the times in a list, or in a text such as "[12, 28]" or "0:12-0:28". A blank or a date has none."""
    if isinstance(value, list):
        return value
    text = as_text(value)
    is_date = _DATE.fullmatch(text) and not _NUMBER_RANGE.fullmatch(text)
    if text.lower() in BLANKS or is_date:
        return []
    if text.startswith(("[", "(")):
        parsed = parse_literal(text)
        if isinstance(parsed, list | tuple):
            return parsed
    return re.split(r"\s*(?:-+>?|\u2013)\s*|\s+", text.strip("[] "))


def _time_field(fields: Fields, role: str) -> float | None:
    """Return a field's time in seconds, or None if it is blank. Its name may say that it counts milliseconds."""
    text = fields.text(role)
    if text.lower() in BLANKS:
        return None
    name = fields.name(role)
    value = fields.value(role)
    if not re.search("ms$|milli", name_key(name)):
        return _parse_time(value)
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise FormatError(f"{name} is {text}, which could be thousands. Write it without a separator.")
    return _parse_time(value) / 1000


def _parse_time(value: Any) -> float:
    """Return the value of a number, or the seconds of [[hours:]minutes:]seconds."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e7:
        return float(value)
    match = _CLOCK_TIME.fullmatch(value.strip()) if isinstance(value, str) else None
    if not match:
        raise FormatError(f"{str(value)[:40]!r} is not a time. Write seconds, such as 75.5, or 00:01:15.5.")
    hours, minutes, seconds = match.groups(default="0")
    return 3600 * int(hours) + 60 * int(minutes) + float(seconds.replace(",", "."))


def _entity_size(fields: Fields) -> float | None:
    """Return a record's entity size, or the largest of its list of them.

    A field that is only called size may be the file's, so it is passed over if it is no share.
    """
    value = fields.value("size")
    if isinstance(value, str):
        text = value.strip()
        if text.lower() in BLANKS:
            return None
        parsed = parse_literal(text if text.startswith("[") else text.replace(",", "."))
        value = text if parsed is None else parsed

    items = value if isinstance(value, list) else [value]
    sizes = [size for size in items if size is not None and size == size]  # NaN is a blank too.
    if not sizes:
        return None
    with contextlib.suppress(TypeError):
        if all(0 <= size <= 1 for size in sizes):
            return float(max(sizes))
    if name_key(fields.name("size")) == "size":
        return None
    raise FormatError(f"the entity size {str(value)[:40]} is not a share of the frame. Give 0 to 1.")


# What only the rows together can tell.


def _in_seconds(source: RecordSource, rows: list[ClipRow]) -> list[ClipRow]:
    """Return a file's rows with their times in seconds, or refuse it if their unit is in doubt.

    The doubt arises for whole numbers under a name without a unit: they may count frames, and Whisper's TSV has
    milliseconds.
    """
    spans = [(row.start, row.end) for row in rows if row.start is not None and row.end is not None]
    time_names = source.used.get("start") or source.used.get("span")
    if not spans or not time_names:
        return rows
    name = time_names[0]
    name_has_unit = re.search(r"sec|ms|[\W_]s\)?$", name.lower())
    is_clock_time = ":" in str(source.records[-1].values.get(name))
    has_fractions = any(time % 1 for span in spans for time in span)
    if name_has_unit or is_clock_time or has_fractions:
        return rows

    if rate_names := source.used.get("rate"):
        raise UserError(
            f"{source}: {name!r} has whole numbers beside {rate_names[0]!r}, so it may count frames. "
            f"Divide them by the frame rate, or if they are seconds give --ignore-column {rate_names[0]!r}."
        )
    if statistics.median(end - start for start, end in spans) <= _LONGEST_CUE:
        return rows
    if source.path.is_file() and list(map(name_key, source.names())) != ["start", "end", "text"]:  # Whisper's header
        raise UserError(
            f"{source}: {name!r} has large whole numbers, which may not be seconds. "
            "Call the fields start_s and end_s, or start_ms and end_ms."
        )
    source.used["milliseconds"] = [name]  # A dry run shows this among the fields.
    return [dataclasses.replace(row, start=_thousandth(row.start), end=_thousandth(row.end)) for row in rows]


def _thousandth(time: float | None) -> float | None:
    return None if time is None else time / 1000


def _without_reversed_times(source: RecordSource, rows: list[ClipRow]) -> list[ClipRow]:
    """Skip the rows that end before they start. If most do, refuse the source: its second number is no end."""
    forward = []
    reasons = {}
    for row in rows:
        if row.start is not None and row.end is not None and row.end < row.start:
            reasons[row.place] = f"it ends at {row.end:g} s, before it starts. Correct its times."
        else:
            forward.append(row)
    if len(reasons) > len(forward):
        place, reason = next(iter(reasons.items()))
        raise UserError(f"{place}: {reason}")
    source.skipped |= reasons
    return forward
