"""Finds videos, texts and times in tables and in JSON."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vlp_jax.data.annotations.entries import BLANKS
from vlp_jax.data.annotations.fields import (
    SPLIT_NAMES,
    Columns,
    FormatError,
    captions_in,
    find_layout,
    lacking,
    plain,
    scalar,
    spelt_value,
)
from vlp_jax.data.annotations.json_text import json_documents, json_records
from vlp_jax.data.annotations.table_text import Merit, possible_headers, table_records
from vlp_jax.data.clips.transcripts import seconds
from vlp_jax.data.frames import Span

_SUFFIXES = "mp4|m4v|mov|mkv|webm|avi|mpg|mpeg|wmv|flv|ogv|ts|mts|m2ts|3gp|gif"
VIDEO_FILE = re.compile(rf"\.(?:{_SUFFIXES})\s*$", re.IGNORECASE)
VIDEO_NAME = "(video|clip)(path|file|filename|name|id)?"
_UNIT = "(time|timestamp|times)?(in)?(s|sec|secs|seconds|ms|milliseconds)?"
_LISTS = ("segments", "chunks", "clips", "annotations", "sentences", "captions", "data")
Records = Iterator[tuple[str, Any]]  # each with its place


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


@dataclasses.dataclass(frozen=True)
class Keys:
    video: str | None
    texts: list[str]
    start: str | None
    end: str | None
    duration: str | None
    span: str | None  # [start, end], or a list of those for a list of texts
    split: str | None
    size: str | None
    unread: str | None  # It seems to say where a clip starts, but not in seconds.


@functools.lru_cache(256)
def find_keys(header: tuple[str, ...], columns: Columns) -> Keys:
    def first(*patterns: str) -> str | None:
        return next((name for pattern in patterns for name in header if re.fullmatch(pattern, plain(name))), None)

    usual = find_layout(header, columns)
    start, end = (first(f"(clip|segment)?({word}){_UNIT}") for word in ("start|begin|from", "end|stop|to"))
    span, other = first("timestamps?|segment"), None if usual.image is None else header[usual.image]
    if (start or span) and not columns.image and plain(other or "") in ("id", "name"):
        other = None  # In a transcript that is the cue's number, or the speaker.
    spoken = None if columns.caption else first("transcript|subtitle|narration")
    return Keys(
        other if columns.image else first("(video|clip)(path|file|filename|name)", VIDEO_NAME) or other,
        [header[at] for at in usual.captions] or ([spoken] if spoken else []),
        start,
        end,
        first(f"(duration|dur){_UNIT}") if start and not end else None,
        span,
        first(plain(columns.split)) if columns.split else first(*SPLIT_NAMES),
        first("entitysize", "size"),
        None if start else first(".*(start|begin)(frame|idx|index|time|offset).*", "(frame|time)(start|begin)"),
    )


def records_of_json(text: str, columns: Columns) -> Records:
    records = list(json_documents(text))
    whole = records[0][1] if len(records) == 1 and isinstance(records[0][1], dict) else {}
    keys = find_keys(tuple(whole), columns)
    if whole and not (keys.video or keys.texts or _inner(whole)):  # Its keys can only be the videos' names.
        records = [(f"key {key}", one) for key, value in whole.items() for one in _of_video(key, value, columns)]
    elif not whole:
        records = list(json_records(text))
    return (found for place, record in records for found in _unfolded(place, record, columns))


def clip_merit(columns: Columns) -> Merit:
    def merit(header: list[str]) -> int:
        keys = find_keys(tuple(header), columns)
        return bool(keys.texts) * (bool(keys.video) + bool(keys.start))

    return merit


def records_of_table(text: str, columns: Columns) -> Records:
    merit, rows = clip_merit(columns), [row for row in possible_headers(text) if len(row[2]) > 1]
    if not text.strip() or any(merit(cells) for _, _, cells in rows):
        return table_records(text, merit)
    at, mark, cells = max(rows, key=lambda row: (-row[0], len(row[2])), default=(0, "", []))
    if cells and VIDEO_FILE.search(cells[0]) and columns == Columns():
        if len(cells) > 2:
            raise FormatError(f"line {at + 1}: the table has no header. Add one, such as video,start,end,caption.")
        rest = table_records("\n".join([f"video{mark}caption", *text.split("\n")[at:]]), merit)
        return ((f"line {int(place.split()[1]) + at - 1}", record) for place, record in rest)
    at, _, cells = max(rows, key=lambda row: (len(row[2]), -row[0]), default=(0, "", []))
    raise lacking("video" if find_keys(tuple(cells), columns).texts else "caption", cells, f"line {at + 1}")


def mentions_in(records: Iterable[tuple[str, Any]], own: str, columns: Columns) -> Iterator[Mention]:
    """`own` is the video of records that name none. A record without a text gives a mention with an empty one."""
    for place, record in records:
        if not isinstance(record, dict):
            raise FormatError(f'{place}: not an object. Write it as {{"video": "cows.mp4", "caption": "Two cows."}}.')
        keys = find_keys(tuple(record), columns)
        for role, absent in (("video", columns.image and not keys.video), ("split", columns.split and not keys.split)):
            if absent:
                raise lacking(role, list(record), place)
        named, split = (scalar(record.get(key), place) for key in (keys.video, keys.split))
        video, size = Span.of(named if keys.video else own), _entity_size(record, keys.size, place)
        texts = [text for key in keys.texts for text, _ in captions_in(record[key], place)]
        spans = _spans(record, keys, place, len(texts)) if texts else []
        for number, text in enumerate(texts or [""]):
            start, end = spans[number] if spans else (video.start, video.end)
            yield Mention(place, video.video, text, start, end, split, size)


def _of_video(name: str, value: Any, columns: Columns) -> list[Any]:
    """Unless `name` is a video file's, it may only be that of a list whose records name their own."""
    items = [
        one if isinstance(one, dict) else {"caption": one} for one in (value if isinstance(value, list) else [value])
    ]
    named = VIDEO_FILE.search(name)
    return [one if find_keys(tuple(one), columns).video and not named else one | {"video": name} for one in items]


def _inner(record: Mapping[str, Any]) -> str | None:
    """The key of a list of records."""
    lists = {
        plain(k): k for k, value in record.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    return next((lists[name] for name in (*_LISTS, "videos") if name in lists), None)


def _unfolded(place: str, record: Any, columns: Columns) -> Records:
    """Records inside a record take its video, split and times, or the split that a list of videos gives theirs."""
    if not isinstance(record, dict) or not (inner := _inner(record)):
        yield place, record
        return
    keys, splits = find_keys(tuple(record), columns), {}
    for video in record["videos"] if isinstance(record.get("videos"), list) else ():
        if isinstance(video, dict) and (own := find_keys(tuple(video), columns)).split:
            splits[scalar(video.get(own.video), place)] = {own.split: video[own.split]}
    for number, item in enumerate(record[inner], 1):
        if isinstance(item, dict):
            own = find_keys(tuple(item), columns)
            named = own.video and (not keys.video or columns.image or re.fullmatch(VIDEO_NAME, plain(own.video)))
            kept = (keys.split, keys.size, *(() if own.start or own.span else (keys.start, keys.end, keys.duration)))
            given = splits.get(scalar(item.get(own.video), place), {}) | {key: record[key] for key in kept if key}
            item = given | item | ({columns.image or "video": record[keys.video]} if keys.video and not named else {})
        yield from _unfolded(f"{place}, {inner} entry {number}", item, columns)


def _spans(record: Mapping[Any, Any], keys: Keys, place: str, texts: int) -> list[tuple[float, float]]:
    """One for each text, or none."""

    def time(key: str | None) -> float | None:
        if key is None or scalar(record[key], place).lower() in BLANKS:
            return None
        if not re.search("ms$|milli", plain(key)):
            return seconds(record[key], place)
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text := record[key] if isinstance(record[key], str) else ""):
            raise FormatError(f"{place}: {key} is {text}, which could be thousands. Write it without a separator.")
        return seconds(record[key], place) / 1000

    if keys.span and not keys.start:
        value = spelt_value(record[keys.span]) if isinstance(record[keys.span], str) else record[keys.span]
        if isinstance(value, list | tuple) and value:
            pairs = value if isinstance(value[0], list) else [value] * texts
            if len(pairs) != texts or any(not isinstance(pair, list | tuple) or len(pair) != 2 for pair in pairs):
                raise FormatError(f"{place}: {keys.span} does not fit the texts. Give [start, end] for each.")
            return [(seconds(start, place), seconds(end, place)) for start, end in pairs]
    if keys.unread:
        raise FormatError(f"{place}: {keys.unread} cannot be read. Give seconds, in fields called start and end.")
    start, end, duration = map(time, (keys.start, keys.end, keys.duration))
    end = end if start is None or duration is None else start + duration
    if (start is None) != (end is None):
        raise FormatError(f"{place}: it has only one of start and end. Give both, or for the whole video neither.")
    return [] if start is None or end is None else [(start, end)] * texts


def _entity_size(record: Mapping[Any, Any], key: str | None, place: str) -> float | None:
    """The largest of a list. A column that is only called size may be the file's, so that need not be a fraction."""
    value: Any = record.get(key)
    if isinstance(value, str):
        text = value.strip()
        spelt = [] if text.lower() in BLANKS else spelt_value(text if text[0] == "[" else text.replace(",", "."))
        value = text if spelt is None else spelt
    values: list[Any] = [
        one for one in (value if isinstance(value, list) else [value]) if one is not None and one == one
    ]
    with contextlib.suppress(TypeError):
        if all(0 <= one <= 1 for one in values):
            return float(max(values)) if values else None
    if plain(key or "") != "size":
        raise FormatError(f"{place}: the entity size {str(value)[:40]} is not a share of the frame. Give 0 to 1.")
    return None
