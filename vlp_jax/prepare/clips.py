"""From texts about videos to a data set of clips."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.annotations.entries import Entry, Row, gather, image_name, split_name
from vlp_jax.data.annotations.folder import ImageFolder
from vlp_jax.data.clips.records import VIDEO_FILE, Mention
from vlp_jax.data.clips.transcripts import Cue, joined
from vlp_jax.data.frames import Frames, Span, frame_info
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError, some
from vlp_jax.prepare.build import NOT_FOUND, Source, load_ahead, refuse_early, write_part
from vlp_jax.prepare.settings import WHOLE, ClipSettings, Part, SplitSettings
from vlp_jax.prepare.splits import draw_splits, has_splits, keep_splits
from vlp_jax.prepare.videos import UnreadableVideoError, Video, require_av

_SHARD_BYTES = 2**29  # A shard's frames wait in memory until it is written.
_FEW_VIDEOS = 50


def video_folder(annotations: Path, given: Path | None, mentions: Sequence[Mention]) -> ImageFolder:
    """`given`, or else the place by the annotations that has most of the first few videos."""
    home = annotations if annotations.is_dir() else annotations.parent
    usual = [place for name in ("", "videos", "Videos", "clips") if (place := home / name).is_dir()]
    folders = [ImageFolder(place, VIDEO_FILE, "videos") for place in ([given] if given else usual)]
    names = list(dict.fromkeys(image_name(one.video) for one in mentions))[:100]
    return max(folders, key=lambda folder: sum(map(folder.has, names)))


def prepare_clips(
    mentions: Sequence[Mention],
    folder: ImageFolder,
    out: Path,
    settings: ClipSettings,
    splitting: SplitSettings,
    part: Part = WHOLE,
) -> Dataset | None:
    refuse_early(out, part)
    require_av()
    files_named = {name: _file_name(folder, name) for name in {one.video for one in mentions}}
    mentions = [dataclasses.replace(one, video=files_named[one.video]) for one in mentions]
    mentions = [_widened(one, settings.clip_seconds) for one in _joined(mentions, settings.min_words)]
    sizes: dict[str, float] = {}
    for one in mentions:
        if one.entity_size is not None:
            sizes[_name(one)] = max(one.entity_size, sizes.get(_name(one), 0))
    opened = functools.lru_cache(64)(lambda video: Video.open(folder.file(video)))

    def read(name: str) -> Frames | str:
        span = Span.of(name)
        try:
            video = opened(span.video)
            start, end = video.bounds(span.start, span.end)
            return Frames(video.clip(start, end, settings.frames, settings.size), end - start, sizes.get(name))
        except UnreadableVideoError as error:
            return str(error)

    entries, skipped, present = _entries(mentions), {}, list[Entry]()
    few = len(_videos(entries)) <= _FEW_VIDEOS  # Then a bad one must not be all that a split is given.
    usable: set[str] = set()
    for entry in entries:
        video = Span.of(entry.name).video
        if not folder.has(video):
            skipped[entry.name] = NOT_FOUND
        elif video not in usable and (few or not present) and isinstance(reason := read(entry.name), str):
            skipped[entry.name] = reason
        else:
            present.append(entry)
            usable.add(video)
    if not present:
        examples = some([f"{name} ({reason})" for name, reason in skipped.items()], 3)
        raise UserError(f"No clip can be read from {folder}: {examples}. Give the videos' folder with --videos.")

    source = Source(
        frame_info(settings.frames, settings.size),
        lambda names: enumerate(load_ahead(read, names)),
        origin=repr((str(folder), sizes)),
        pictures=str(folder),
        activity="Decoding",
        noun="clip",
        shard_limit=max(1, _SHARD_BYTES // settings.clip_bytes),
    )
    splits = keep_splits(present) if has_splits(entries) else _drawn(present, settings.split_by, splitting)
    return write_part(splits, skipped, source, out, part)


def _file_name(folder: ImageFolder, written: str) -> str:
    """One name for a video, however it is spelt, so that it stays in one split."""
    name, root = image_name(written), Path(str(folder))
    file = folder.file(name)
    return file.relative_to(root).as_posix() if folder.has(name) and file.is_relative_to(root) else name


def _name(mention: Mention) -> str:
    return str(Span(mention.video, mention.start, mention.end))


def _videos(entries: Sequence[Entry]) -> set[str]:
    return {Span.of(entry.name).video for entry in entries}


def _joined(mentions: Sequence[Mention], words: int) -> Iterator[Mention]:
    """A joined text has the entity size of its first part."""
    cues: dict[tuple[str, str], list[Cue]] = {}
    for one in mentions:
        if words and one.start is not None and one.end is not None:
            cues.setdefault((one.video, one.split), []).append(Cue(one.place, one.start, one.end, one.text))
        else:
            yield one
    by_place = {one.place: one for one in mentions}
    for cue in (cue for own in cues.values() for cue in joined(own, words)):
        yield dataclasses.replace(by_place[cue.place], start=cue.start, end=cue.end, text=cue.text)


def _widened(one: Mention, seconds: float | None) -> Mention:
    if seconds is None or one.start is None or one.end is None:
        return one
    start = max(0.0, (one.start + one.end - seconds) / 2)
    return dataclasses.replace(one, start=start, end=start + seconds)


def _entries(mentions: Sequence[Mention]) -> list[Entry]:
    """A clip may be in several splits, with other captions in each."""
    splits: dict[str, list[Row]] = {}
    for one in mentions:
        splits.setdefault(split_name(one.split), []).append(Row(one.place, _name(one), one.text, one.split))
    if "" in splits and len(splits) > 1:
        raise UserError(f"{splits[''][0].place}: it has no split, though others have. Give all a split, or none.")
    entries = [entry for rows in splits.values() for entry in gather(rows, None) if entry.captions]
    if shared := len(entries) - len({entry.name for entry in entries}):
        log.warning(f"Clips are in more than one split, {shared:,} times, so scores will not be those of new videos.")
    return entries


def _drawn(entries: Sequence[Entry], by: str, splitting: SplitSettings) -> dict[str, list[Entry]]:
    if by == "videos" and len(_videos(entries)) < 3:
        log.warning("There are too few videos to hold any out, so the splits share videos.")
        by = "clips"
    log.info(
        f"The source holds nothing out, so the splits are drawn by {by.removesuffix('s')}, with seed {splitting.seed}."
    )
    if by == "clips":
        return draw_splits(entries, splitting)
    if by == "videos":
        drawn = draw_splits([Entry(video, None, {}) for video in _videos(entries)], splitting)
        split_of = {video.name: split for split, videos in drawn.items() for video in videos}
        return keep_splits([dataclasses.replace(e, split=split_of[Span.of(e.name).video]) for e in entries])
    parts = []
    for entry in entries:
        wordings: dict[str, dict[str, str]] = {}  # Captions that say the same stay together.
        for key, text in entry.captions.items():
            wordings.setdefault(f"{entry.name}/{text.casefold().rstrip('.!')}", {})[key] = text
        for split, drawn_ones in draw_splits([Entry(w, None, own) for w, own in wordings.items()], splitting).items():
            parts.append(Entry(entry.name, split, {k: text for one in drawn_ones for k, text in one.captions.items()}))
    if all(part.split == "train" for part in parts):
        log.warning("No clip has two different captions, so nothing is held out. Choose another --split-by.")
    return keep_splits(parts)
