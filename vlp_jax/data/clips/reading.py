"""Reads texts about videos, with their times, from a source. docs/clips.md lists the fields."""

import contextlib
import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.data.formats.entries import ImageMention, checked_row, is_text
from vlp_jax.data.formats.fields import BLANKS, Columns, Fields, FormatError, LeftOut, plain, scalar, spelt_value
from vlp_jax.data.formats.opening import open_source, video_beside
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.frames import ClipSpan
from vlp_jax.errors import UserError

_CLOCK = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,5}):)?(\d{1,7}(?:[.,]\d*)?(?:e[-+]0\d)?|\.\d+)\s*s?", re.ASCII | re.I)
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d{2,}.*|\d{9,}.*")
_LONGEST_PAUSE = 5.0  # seconds between cues that may still be joined
_LONGEST_CUE = 300  # seconds, for the typical cue of a transcript


@dataclasses.dataclass(frozen=True)
class Mention:
    """A text about a video, or about a stretch of it."""

    place: str
    video: str
    text: str
    start: float | None = None
    end: float | None = None
    split: str = ""
    entity_size: float | None = None


def read_mentions(path: Path, videos: Path | None, columns: Columns, encoding: str | None) -> list[Mention]:
    """Returns the texts of a file, or of each transcript that lies beside a video in a folder."""
    return mentions_in(open_source(path, columns, encoding, videos), videos)


def mentions_in(source: RecordSource, videos: Path | None) -> list[Mention]:
    """Returns the texts of a source. Those that name no video are about the one that has the file's name."""
    own = video_beside(source.path, videos) if source.path.is_file() else None
    mentions = source.read("clips", lambda fields: _mentions(fields, own), needed=("text",))
    by_file = itertools.groupby(mentions, lambda one: one.video if source.format == "texts beside their files" else "")
    mentions = [one for _, part in by_file for one in _in_seconds(source, list(part))]
    loose = source.require_splits({one.place: one.split for one in mentions})
    kept, backward = [], {}
    for one in (one for one in mentions if one.place not in loose):
        if one.start is not None and one.end is not None and one.end < one.start:
            backward[one.place] = f"it ends at {one.end:g} s, before it starts. Correct its times."
        else:
            kept.append(one)
    if len(backward) > len(kept):  # Then the second number is probably no end at all.
        raise UserError(": ".join(next(iter(backward.items()))))
    source.skipped |= backward
    if not kept:
        raise UserError(f"{source} holds no captions. Check that it is the right file, or give --caption-column.")
    return kept


def joined(mentions: Sequence[Mention], words: int) -> list[Mention]:
    """Joins neighbouring timed texts until they have so many words, but not over a long pause."""
    timed = [one for one in mentions if words and one.start is not None]
    result = [one for one in mentions if not words or one.start is None]
    for one in sorted(timed, key=lambda one: (one.video, one.split, one.start)):
        last = result[-1] if result else None
        is_next = last and last.end is not None and (last.video, last.split) == (one.video, one.split)
        if last and is_next and len(last.text.split()) < words and (one.start or 0) - (last.end or 0) <= _LONGEST_PAUSE:
            result[-1] = dataclasses.replace(last, end=max(last.end or 0, one.end or 0), text=f"{last.text} {one.text}")
        else:
            result.append(one)
    return result


def _mentions(fields: Fields, own: str | None) -> Iterator[Mention]:
    name, texts = fields.text("image"), fields.texts()
    if not any(map(is_text, texts)):
        raise LeftOut("no caption")
    is_cue = plain(fields.name("image")) in ("id", "name") and fields.keys.keys() & {"start", "span"}
    if "image" not in fields.keys or (own and is_cue):  # In a transcript, an id is the cue's and a name the speaker's.
        name = own or ""
    if not name:
        raise FormatError(
            "no video is named, and none has this file's name. Name it in a field called video or with --video-column, "
            "or give the transcript the video's name, and that video's folder with --videos."
        )
    video = ClipSpan.of(name)
    whole = [(video.start, video.end)] * len(texts)
    spans = _spans(fields, len(texts)) or whole
    for number, (text, (start, end)) in enumerate(zip(texts, spans, strict=True), 1):
        place = f"{fields.place}, text {number}" if len(texts) > 1 else fields.place
        if is_text(text):
            row = checked_row(ImageMention(place, video.video, text, fields.text("split")))
            yield Mention(place, row.image, row.caption, start, end, row.split, _entity_size(fields))


def _spans(fields: Fields, count: int) -> list[tuple[float, float]]:
    """Returns the start and end of each of so many texts, or nothing if they are about the whole video."""
    if "start" not in fields.keys and (pairs := _pairs(fields.value("span"))):
        pairs = pairs if isinstance(pairs[0], list | tuple) else [pairs] * count
        if len(pairs) != count or any(not isinstance(pair, list | tuple) or len(pair) != 2 for pair in pairs):
            name = fields.name("span")
            raise FormatError(f"{name} does not fit the texts. Give [start, end] for each, or --ignore-column {name}.")
        return [(_seconds(start), _seconds(end)) for start, end in pairs]
    start, end = _time(fields, "start"), _time(fields, "end")
    if start is not None and "end" not in fields.keys and (duration := _time(fields, "duration")) is not None:
        end = start + duration
    if (start is None) != (end is None):
        raise FormatError("it has only one of start and end. Give both, or for the whole video neither.")
    return [] if start is None or end is None else [(start, end)] * count


def _pairs(value: Any) -> Any:
    """Returns the list that a value is or spells, such as "[12, 28]" or "0:12-0:28". A date gives none."""
    if isinstance(value, list):
        return value
    if (text := scalar(value)).lower() in BLANKS or (
        _DATE.fullmatch(text) and not re.fullmatch(r"[\d.]+-[\d.]+", text)
    ):
        return []
    if isinstance(spelt := spelt_value(text) if text[0] in "[(" else None, list | tuple):
        return spelt
    return re.split(r"\s*(?:-+>?|\u2013)\s*|\s+", text.strip("[] "))


def _time(fields: Fields, role: str) -> float | None:
    text, name = fields.text(role), fields.name(role)
    if text.lower() in BLANKS:
        return None
    if not re.search("ms$|milli", plain(name)):
        return _seconds(fields.value(role))
    if isinstance(fields.value(role), str) and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        raise FormatError(f"{name} is {text}, which could be thousands. Write it without a separator.")
    return _seconds(fields.value(role)) / 1000


def _seconds(value: Any) -> float:
    """Reads a number, or [[hours:]minutes:]seconds."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e7:
        return float(value)
    if not isinstance(value, str) or not (found := _CLOCK.fullmatch(value.strip())):
        raise FormatError(f"{str(value)[:40]!r} is not a time. Write seconds, such as 75.5, or 00:01:15.5.")
    return 3600 * int(found[1] or 0) + 60 * int(found[2] or 0) + float(found[3].replace(",", "."))


def _in_seconds(source: RecordSource, mentions: list[Mention]) -> list[Mention]:
    """Settles what whole numbers count, if their field's name has no unit. Whisper's TSV counts milliseconds."""
    spans = [(one.start, one.end) for one in mentions if one.start is not None and one.end is not None]
    name = (source.used.get("start") or source.used.get("span") or [""])[0]
    has_unit = re.search(r"sec|ms|[\W_]s\)?$", name.lower()) or ":" in str(source.records[-1].values.get(name))
    if not spans or has_unit or not name or any(time % 1 for span in spans for time in span):
        return mentions
    if rate := source.used.get("rate"):
        raise UserError(
            f"{source}: {name!r} has whole numbers beside {rate[0]!r}, so it may count frames. "
            f"Divide them by the frame rate, or if they are seconds give --ignore-column {rate[0]!r}."
        )
    if statistics.median(end - start for start, end in spans) <= _LONGEST_CUE:
        return mentions
    if source.path.is_file() and [*map(plain, source.names())] != ["start", "end", "text"]:
        raise UserError(
            f"{source}: {name!r} has large whole numbers, which may not be seconds. "
            "Call the fields start_s and end_s, or start_ms and end_ms."
        )
    source.used["milliseconds"] = [name]
    return [dataclasses.replace(m, start=m.start and m.start / 1000, end=m.end and m.end / 1000) for m in mentions]


def _entity_size(fields: Fields) -> float | None:
    """Returns the largest of a list. A column that is only called size may be the file's, and need not be a share."""
    value = fields.value("size")
    if isinstance(value, str):
        text = value.strip()
        spelt = [] if text.lower() in BLANKS else spelt_value(text if text[0] == "[" else text.replace(",", "."))
        value = text if spelt is None else spelt
    values = [one for one in (value if isinstance(value, list) else [value]) if one is not None and one == one]
    with contextlib.suppress(TypeError):
        if all(0 <= one <= 1 for one in values):
            return float(max(values)) if values else None
    if plain(fields.name("size")) != "size":
        raise FormatError(f"the entity size {str(value)[:40]} is not a share of the frame. Give 0 to 1.")
    return None
