"""Reads the files in which people keep the captions and transcripts of videos. docs/clips.md lists the formats."""

import dataclasses
import re
import statistics
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.annotations.document import glance, read_document
from vlp_jax.data.annotations.entries import is_text
from vlp_jax.data.annotations.fields import Columns, FormatError, plain
from vlp_jax.data.annotations.folder import IMAGE_FILE, files_below
from vlp_jax.data.annotations.json_text import is_json, json_keys
from vlp_jax.data.annotations.table_text import possible_headers
from vlp_jax.data.clips.records import (
    VIDEO_FILE,
    VIDEO_NAME,
    Mention,
    clip_merit,
    find_keys,
    mentions_in,
    records_of_json,
    records_of_table,
)
from vlp_jax.data.clips.transcripts import is_subtitles, subtitle_cues
from vlp_jax.data.posts.reading import holds_posts
from vlp_jax.errors import UserError, some

_TRANSCRIPTS = (".vtt", ".srt", ".json", ".csv", ".tsv", ".xlsx")  # in order of preference
_LONGEST_CUE = 300  # A transcript of whole numbers whose typical cue is longer than this counts in milliseconds.


def holds_clips(path: Path, columns: Columns, encoding: str | None) -> bool:
    """Tells clips from photos and posts, by the files that are named and by the names of the fields."""
    if path.is_dir():
        return not holds_posts(path, columns, encoding) and any(_transcripts_below(path))
    heads = glance(path, encoding)
    return bool(VIDEO_FILE.search(path.name)) or any(_is_of_clips(head, path, columns, encoding) for head in heads)


def _is_of_clips(head: str, path: Path, columns: Columns, encoding: str | None) -> bool:
    if _holds_subtitles(path, head):
        return True
    if is_json(head):
        headers, cells = [json_keys(head)], re.findall(r'"([^"\n]{1,300})"', head)
    else:
        headers = [row for _, _, row in possible_headers(head) if len(row) > 1]
        cells = [cell for row in headers for cell in row if not re.search(r"[\t;|,]", cell)]
    found = {tuple(row): keys for row in headers if (keys := find_keys(tuple(row), columns)).texts}
    names = {plain(name) for header in found for name in header}
    if not columns.image and any(
        re.fullmatch("(image|img|photo|picture)(path|file|filename|name|id)?", n) for n in names
    ):
        return False
    photos = sum(bool(IMAGE_FILE.search(cell)) for cell in cells)
    videos = sum(bool(VIDEO_FILE.search(cell)) and "://" not in cell and not IMAGE_FILE.search(cell) for cell in cells)
    if videos >= max(1, photos) or (any(keys.start or keys.span for keys in found.values()) and _video_beside(path)):
        return True
    named = any(re.fullmatch(VIDEO_NAME, plain(keys.video or "")) for keys in found.values())
    return named and not holds_posts(path, columns, encoding)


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


def _holds_subtitles(path: Path, text: str) -> bool:
    return not is_json(text) and (is_subtitles(text) or (path.suffix.lower() in (".srt", ".vtt") and "-->" in text))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _stems(name: str) -> list[str]:
    """The names that the video of a transcript may have: cows.en.vtt goes with cows.en.mp4, or else cows.mp4."""
    stem = _folded(name).rpartition(".")[0]
    return [stem, re.sub(r"\.[a-z]{2,3}(?:[-_]\w+)*$", "", stem), VIDEO_FILE.sub("", stem)]


def _by_stem(names: Sequence[str]) -> dict[str, str]:
    return {_folded(VIDEO_FILE.sub("", name)): name for name in reversed(names) if VIDEO_FILE.search(name)}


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
    """`own` is the video that has this file's name. In a folder only timed texts count: the rest is metadata."""
    document = read_document(path, encoding, clip_merit(columns))
    text = document.text
    with document.blamed():
        if _holds_subtitles(path, text):
            mentions = [Mention(cue.place, own or "", cue.text, cue.start, cue.end) for cue in subtitle_cues(text)]
        else:
            records = (records_of_json if is_json(text) else records_of_table)(text, columns)
            mentions = _in_seconds(list(mentions_in(records, own or "", columns)), own, path)
        kept = [one for one in mentions if is_text(one.text) and (alone or one.start is not None)]
        for one in kept:
            _check(one)
    if not kept and alone:
        raise UserError(f"{path} holds no captions. Check that it is the right file, or give --caption-column.")
    if not kept:
        log.warning(f"{path} holds no timed texts, so its video is left out.")
    elif blank := [document.place(one.place) for one in mentions if not is_text(one.text)]:
        log.warning(f"{path}: entries without a caption: {len(blank)}, the first at {blank[0]}.")
    return [dataclasses.replace(one, place=document.at(one.place)) for one in kept]


def _check(one: Mention) -> None:
    if not one.video:
        raise FormatError(
            f"{one.place}: no video is named, and none has this file's name. Name it in a field called video, "
            "or give the transcript the video's name, and that video's folder with --videos."
        )
    if one.start is not None and one.end is not None and one.end < one.start:
        raise FormatError(f"{one.place}: it ends at {one.end:g} s, before it starts. Correct its times.")


def _in_seconds(mentions: list[Mention], own: str | None, path: Path) -> list[Mention]:
    """Whisper's TSV files count in milliseconds, and do not say so."""
    spans = [(one.start, one.end) for one in mentions if one.video == own and one.start is not None and one.end]
    if not spans or len(spans) < len(mentions) or any(time % 1 for span in spans for time in span):
        return mentions
    if statistics.median(end - start for start, end in spans) <= _LONGEST_CUE:
        return mentions
    log.warning(f"{path} seems to count in milliseconds, and is read so. Seconds would need a fraction, as in 0.1.")
    return [dataclasses.replace(one, start=s / 1000, end=e / 1000) for one, (s, e) in zip(mentions, spans, strict=True)]
