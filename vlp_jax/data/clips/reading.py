"""Reads the files in which people keep the captions and transcripts of videos. docs/clips.md lists the formats."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.annotations.decoding import read_text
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
from vlp_jax.data.annotations.folder import IMAGE_FILE, files_below
from vlp_jax.data.annotations.json_text import is_json, json_records
from vlp_jax.data.annotations.table_text import possible_headers, table_records
from vlp_jax.data.clips.transcripts import is_subtitles, seconds, subtitle_cues
from vlp_jax.errors import UserError, some

_SUFFIXES = "mp4|m4v|mov|mkv|webm|avi|mpg|mpeg|wmv|flv|ogv|ts|mts|m2ts|3gp|gif"
VIDEO_FILE = re.compile(rf"\.(?:{_SUFFIXES})\s*$", re.IGNORECASE)
_TRANSCRIPTS = (".vtt", ".srt", ".json", ".csv", ".tsv")  # in order of preference
_VIDEO_NAMES = (
    "videopath", "videofile", "videofilename", "videoname", "video", "clippath", "clipfile", "clipname", "clip",
    "videoid", "clipid",
)  # fmt: skip
_START_NAMES = ("start", "starttime", "startseconds", "startsec", "begin", "from")
_END_NAMES = ("end", "endtime", "endseconds", "endsec", "stop", "to")
_SIZE_NAMES = ("entitysize", "size")
_TEXT_NAMES = ("transcript", "subtitle", "narration")  # besides the usual names of a caption
_GLANCE = 65_536


@dataclasses.dataclass(frozen=True)
class Mention:
    """A text about a video, or about a stretch of it."""

    place: str  # the file, and where in it
    video: str
    text: str
    start: float | None = None
    end: float | None = None
    split: str = ""
    entity_size: float | None = None


@dataclasses.dataclass(frozen=True)
class _Keys:
    video: str | None
    texts: list[str]
    start: str | None
    end: str | None
    duration: str | None
    split: str | None
    size: str | None

    @classmethod
    def among(cls, header: Sequence[str], columns: Columns) -> "_Keys":
        by_name, usual = {plain(name): name for name in reversed(header)}, find_layout(header, columns)

        def first(names: Sequence[str]) -> str | None:
            return next((by_name[name] for name in names if name in by_name), None)

        start, other = first(_START_NAMES), None if usual.image is None else header[usual.image]
        if start and not columns.image and other and plain(other) in ("id", "name"):
            other = None  # In a transcript that is the cue's number, or the speaker.
        spoken = None if columns.caption else first(_TEXT_NAMES)
        texts = [header[at] for at in usual.captions] or ([spoken] if spoken else [])
        split = first([plain(columns.split)] if columns.split else SPLIT_NAMES)
        video = other if columns.image else first(_VIDEO_NAMES) or other
        return cls(video, texts, start, first(_END_NAMES), first(["duration", "dur"]), split, first(_SIZE_NAMES))


def holds_clips(path: Path, columns: Columns, encoding: str | None) -> bool:
    """Tells clips from photos and posts at a glance. Whatever is wrong with a file is for its reader to say."""
    if path.is_dir():
        return bool(_transcripts_below(path)[0])
    try:
        with path.open("rb") as file:
            data = file.read(_GLANCE)
        head = data.decode(encoding or json.detect_encoding(data), "replace")
    except (OSError, LookupError):
        return False
    head = re.sub(r"[\ufeff\0]|```\w*", "", head).replace("\r\n", "\n").replace("\r", "\n")
    if VIDEO_FILE.search(path.name) or (not is_json(head) and is_subtitles(head)):
        return True
    if is_json(head):
        cells = re.findall(r'"([^"\n]{1,300})"', head)
        headers = [re.findall(r'"([^"\n]{1,40})"\s*:', head)]
    else:
        headers = [row for _, _, row in possible_headers(head) if len(row) > 1]
        cells = [cell for row in headers for cell in row if not re.search(r"[\t;|,]", cell)]
    if any(IMAGE_FILE.search(cell) for cell in cells):
        return False
    named = any(VIDEO_FILE.search(cell) and "://" not in cell for cell in cells)
    found = [keys for header in headers if (keys := _Keys.among(header, columns)).texts]
    return named or any(plain(k.video or "") in _VIDEO_NAMES or (k.start and _video_beside(path)) for k in found)


def read_mentions(path: Path, videos: Path | None, columns: Columns, encoding: str | None) -> list[Mention]:
    """Of a file, or of each transcript that lies beside a video in a folder."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a file of captions, a transcript, or a folder of those.")
    if VIDEO_FILE.search(path.name) and path.is_file():
        raise UserError(f"{path} is a video. Give its transcript, a file of captions, or a folder that holds both.")
    if not path.is_dir():
        return _read_file(path, _video_beside(path, videos), columns, encoding)
    transcripts, silent = _transcripts_below(path, videos)
    if not transcripts:
        raise UserError(
            f"{path} has no transcript that is named as a video is, such as cows.vtt or cows.en.srt for cows.mp4. "
            "Add those, or give a file of captions, and the videos' folder with --videos."
        )
    if silent:
        log.warning(f"Videos left out for want of a transcript: {some(silent, 3)}.")
    return [one for video, file in transcripts.items() for one in _read_file(file, video, columns, encoding, False)]


def _stems(name: str) -> list[str]:
    """The names that the video of a transcript may have: cows.en.vtt goes with cows.en.mp4, or else cows.mp4."""
    stem = name.casefold().rpartition(".")[0]
    return [stem, re.sub(r"\.[a-z]{2,3}(?:[-_]\w+)*$", "", stem), VIDEO_FILE.sub("", stem)]


def _by_stem(names: Sequence[str]) -> dict[str, str]:
    return {VIDEO_FILE.sub("", name).casefold(): name for name in reversed(names) if VIDEO_FILE.search(name)}


def _video_beside(path: Path, videos: Path | None = None) -> str | None:
    known = _by_stem(sorted(file.name for file in (videos or path.parent).glob("*")))
    return next((known[stem] for stem in _stems(path.name) if stem in known), None)


def _transcripts_below(folder: Path, videos: Path | None = None) -> tuple[dict[str, Path], list[str]]:
    """Each video's transcript, and the videos that have none."""
    names = files_below(folder)
    known, found = _by_stem(files_below(videos) if videos else names), dict[str, Path]()
    for suffix in _TRANSCRIPTS:
        for name in sorted((name for name in names if name.lower().endswith(suffix)), key=len):
            if video := next((known[stem] for stem in _stems(name) if stem in known), None):
                found.setdefault(video, folder / name)
    return dict(sorted(found.items())), sorted(set(known.values()) - found.keys())


def _read_file(
    path: Path, own: str | None, columns: Columns, encoding: str | None, alone: bool = True
) -> list[Mention]:
    """`own` is the video that has this file's name. Unless the file is read `alone`, it may be empty."""
    text = read_text(path, encoding)
    try:
        if not is_json(text) and is_subtitles(text):
            cues = subtitle_cues(text)
            mentions = [Mention(cue.place, own or "", cue.text, cue.start, cue.end) for cue in cues]
        else:
            mentions = list(_mentions(_records(text, columns), own or "", columns))
        for one in mentions:
            if not one.video:
                raise FormatError(
                    f"{one.place}: no video is named, and none has this file's name. Name it in a column called video, "
                    "or give the transcript the video's name, and that video's folder with --videos."
                )
            if one.start is not None and one.end is not None and one.end < one.start:
                raise FormatError(f"{one.place}: it ends at {one.end:g} s, before it starts. Correct its times.")
    except FormatError as error:
        raise UserError(f"{path}, {error}") from error
    if not any(one.text for one in mentions):
        if alone:
            raise UserError(f"{path} holds no captions. Check that it is the right file, or give --caption-column.")
        log.warning(f"{path} holds no captions, so its video is left out.")
    return [dataclasses.replace(one, place=f"{path}, {one.place}") for one in mentions if one.text]


def _records(text: str, columns: Columns) -> Iterator[tuple[str, Any]]:
    if is_json(text):
        records = list(json_records(text))
        whole = records[0][1] if len(records) == 1 and isinstance(records[0][1], dict) else {}
        if whole and all(VIDEO_FILE.search(key) for key in whole):
            return ((f"key {key}", {"video": key, "caption": value}) for key, value in whole.items())
        if isinstance(segments := whole.get("segments"), list):  # as speech recognisers write them
            return ((f"segment {number}", segment) for number, segment in enumerate(segments, 1))
        return iter(records)

    def merit(header: list[str]) -> int:
        keys = _Keys.among(header, columns)
        return bool(keys.texts) * (bool(keys.video) + bool(keys.start))

    if text.strip() and not any(merit(cells) for _, _, cells in possible_headers(text)):
        rows = [(at, mark, cells) for at, mark, cells in possible_headers(text) if len(cells) > 1]
        if rows and columns == Columns() and len(rows[0][2]) == 2 and VIDEO_FILE.search(rows[0][2][0]):
            lines = text.split("\n")  # No header: it takes the line before the first row, so lines count one more.
            rest = table_records("\n".join([f"video{rows[0][1]}caption", *lines[rows[0][0] :]]), merit)
            return ((f"line {int(place.split()[1]) + rows[0][0] - 1}", record) for place, record in rest)
        at, _, header = max(rows, key=lambda row: (len(row[2]), -row[0]), default=(0, "", []))
        raise lacking("video" if _Keys.among(header, columns).texts else "caption", header, f"line {at + 1}")
    return table_records(text, merit)


def _mentions(records: Iterator[tuple[str, Any]], own: str, columns: Columns) -> Iterator[Mention]:
    known: dict[tuple[str, ...], _Keys] = {}
    for place, record in records:
        if not isinstance(record, dict):
            raise FormatError(f'{place}: not an object. Write it as {{"video": "cows.mp4", "caption": "Two cows."}}.')
        if (header := tuple(record)) not in known:
            known[header] = _Keys.among(header, columns)
        keys = known[header]
        for role, absent in (("video", columns.image and not keys.video), ("split", columns.split and not keys.split)):
            if absent:
                raise lacking(role, header, place)
        video, split = (scalar(record.get(key), place) for key in (keys.video, keys.split))
        start, end = _times(record, keys, place)
        size = _entity_size(record.get(keys.size), place, strict=plain(keys.size or "") != "size")
        for text, _ in (caption for key in keys.texts for caption in captions_in(record[key], place)):
            yield Mention(place, video if keys.video else own, text, start, end, split, size)


def _times(record: Mapping[Any, Any], keys: _Keys, place: str) -> tuple[float | None, float | None]:
    given = (record.get(key) for key in (keys.start, keys.end, keys.start and not keys.end and keys.duration))
    start, end, duration = (seconds(value, place) if scalar(value, place) else None for value in given)
    if start is not None and duration is not None:
        return start, start + duration
    if (start is None) != (end is None):
        raise FormatError(f"{place}: it has only one of start and end. Give both, or for the whole video neither.")
    return start, end


def _entity_size(value: Any, place: str, strict: bool) -> float | None:
    """The largest of a list. A column that is only called size may be the file's, so that need not be a fraction."""
    if isinstance(value, str):
        text = value.strip()
        value = spelt_value(text if text.startswith("[") else text.replace(",", ".")) if text else []
        value = text if value is None else value
    values = [one for one in (value if isinstance(value, list) else [value]) if one is not None and one == one]
    with contextlib.suppress(TypeError):
        if all(0 <= one <= 1 for one in values):
            return float(max(values)) if values else None
    if strict:
        raise FormatError(f"{place}: the entity size {str(value)[:40]} is not a share of the frame. Give 0 to 1.")
    return None
