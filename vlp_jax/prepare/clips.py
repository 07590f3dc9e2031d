"""Plans a data set of clips from texts about videos."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.clips.frames import ClipSpan, Frames, frame_info
from vlp_jax.data.clips.reading import ClipRow, join_cues, read_clip_rows
from vlp_jax.data.clips.source_videos import source_video
from vlp_jax.data.data_kind import DataKind
from vlp_jax.data.formats.entries import CaptionRow, ImageEntry, group_by_image, image_name
from vlp_jax.data.formats.paths import VIDEO_FILE, MediaFolder
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.splits import copy_groups
from vlp_jax.errors import UserError, some
from vlp_jax.iterators import load_ahead
from vlp_jax.prepare.build import PayloadSource
from vlp_jax.prepare.input_files import file_copies
from vlp_jax.prepare.options import Options, SplitSettings
from vlp_jax.prepare.plan import (
    NOT_FOUND,
    CopyKeys,
    DatasetPlan,
    Splits,
    divide,
    draw_entries,
    has_splits,
    keep_splits,
    writer_from,
)
from vlp_jax.prepare.videos import UnreadableVideoError, Video, require_av

_SHARD_BYTES = 2**29  # A shard's frames wait in memory until it is written.
_FEW_VIDEOS = 50
_FAR_PAST = 2  # times a video's length. Annotators overshoot its end by less.


def plan_clips(kind: DataKind, source: RecordSource, options: Options) -> DatasetPlan:
    """Read a source of texts about videos, and plan its data set."""
    settings = options.clip_settings()
    videos = options.videos or options.images
    rows = read_clip_rows(source, videos)
    folder = _video_folder(source.path, videos, rows)
    require_av()
    file_names = {name: _file_name(folder, name) for name in {row.video for row in rows}}
    rows = [dataclasses.replace(row, video=file_names[row.video]) for row in rows]
    open_video = functools.lru_cache(64)(lambda video: Video.open(folder.file(video)))
    _require_seconds([row for row in rows if row.end and folder.has(row.video)], open_video)
    rows = [_with_length(row, settings.clip_seconds) for row in join_cues(rows, settings.min_words)]
    entity_sizes = _entity_sizes(rows)

    def read(name: str) -> Frames | str:
        span = ClipSpan.of(name)
        try:
            video = open_video(span.video)
            start, end = video.bounds(span.start, span.end)
            return Frames(video.clip(start, end, settings.frames, settings.size), end - start, entity_sizes.get(name))
        except UnreadableVideoError as error:
            return str(error)

    entries = _entries(rows)
    usable, skipped = _sift(entries, folder, read)
    frames = PayloadSource(
        frame_info(settings.frames, settings.size),
        lambda names: enumerate(load_ahead(read, names)),
        origin=repr((str(folder), entity_sizes)),
        pictures=str(folder),
        activity="Decoding",
        noun=kind.noun,
        shard_limit=max(1, _SHARD_BYTES // settings.clip_bytes),
        file=lambda name: folder.file(ClipSpan.of(name).video),
    )
    splits = _divide_clips(kind, usable, folder, options, source_has_splits=has_splits(entries))
    return DatasetPlan(kind, splits, skipped, writer_from(lambda: frames))


def _video_folder(annotations: Path, videos: Path | None, rows: Sequence[ClipRow]) -> MediaFolder:
    """Return `videos`, or else the place by the annotations that has most of the first few videos."""
    home = annotations if annotations.is_dir() else annotations.parent
    usual = [home / name for name in ("", "videos", "Videos", "clips")]
    places = [videos] if videos else [place for place in usual if place.is_dir()]
    folders = [MediaFolder(place, VIDEO_FILE, "videos") for place in places]
    names = list(dict.fromkeys(image_name(row.video) for row in rows))[:100]
    return max(folders, key=lambda folder: sum(map(folder.has, names)))


def _file_name(folder: MediaFolder, written: str) -> str:
    """Return one name for a video, however it is spelt, so that it stays in one split."""
    name = image_name(written)
    root = Path(str(folder))
    file = folder.file(name)
    return file.relative_to(root).as_posix() if folder.has(name) and file.is_relative_to(root) else name


def _require_seconds(timed: Sequence[ClipRow], open_video: Callable[[str], Video]) -> None:
    """Refuse times of which most lie far past their video's end. The first few videos are enough to tell."""
    lengths = {}
    for video in list(dict.fromkeys(row.video for row in timed))[:_FEW_VIDEOS]:
        with contextlib.suppress(UnreadableVideoError):
            lengths[video] = open_video(video).seconds
    checked = [row for row in timed if row.video in lengths]
    late = [row for row in checked if (row.end or 0) > _FAR_PAST * lengths[row.video]]
    if len(late) > len(checked) / 2:
        first = late[0]
        raise UserError(
            f"{first.place}: it ends at {first.end:g} s, but {first.video} lasts {lengths[first.video]:.1f} s, and "
            f"{len(late):,} of {len(checked):,} times lie as far out. They may count frames or milliseconds, or belong "
            "to longer videos. Give seconds from the start of each file."
        )


def _with_length(row: ClipRow, seconds: float | None) -> ClipRow:
    """Return a timed row with a span of so many seconds around its middle."""
    if seconds is None or row.start is None or row.end is None:
        return row
    start = max(0.0, (row.start + row.end - seconds) / 2)
    return dataclasses.replace(row, start=start, end=start + seconds)


def _clip_name(row: ClipRow) -> str:
    return str(ClipSpan(row.video, row.start, row.end))


def _entity_sizes(rows: Sequence[ClipRow]) -> dict[str, float]:
    """Return the largest entity size that is stated for each clip."""
    sizes: dict[str, float] = {}
    for row in rows:
        if row.entity_size is not None:
            name = _clip_name(row)
            sizes[name] = max(row.entity_size, sizes.get(name, 0))
    return sizes


def _entries(rows: Sequence[ClipRow]) -> list[ImageEntry]:
    """Group the rows by clip. A clip may be in several splits, with other captions in each."""
    splits: dict[str, list[CaptionRow]] = {}
    for row in rows:
        caption = CaptionRow(row.place, _clip_name(row), row.text, row.split)
        splits.setdefault(row.split, []).append(caption)
    return [entry for captions in splits.values() for entry in group_by_image(captions) if entry.captions]


def _videos(entries: Sequence[ImageEntry]) -> set[str]:
    return {ClipSpan.of(entry.name).video for entry in entries}


def _sift(
    entries: Sequence[ImageEntry], folder: MediaFolder, read: Callable[[str], Frames | str]
) -> tuple[list[ImageEntry], dict[str, str]]:
    """Return the clips whose videos seem usable, and why the others are not."""
    usable: list[ImageEntry] = []
    good_videos: set[str] = set()
    skipped = {}
    few = len(_videos(entries)) <= _FEW_VIDEOS  # Then a bad one must not be all that a split is given.
    for entry in entries:
        video = ClipSpan.of(entry.name).video
        on_trial = video not in good_videos and (few or not usable)
        if not folder.has(video):
            skipped[entry.name] = NOT_FOUND
        elif on_trial and isinstance(reason := read(entry.name), str):
            skipped[entry.name] = reason
        else:
            usable.append(entry)
            good_videos.add(video)
    if not usable:
        examples = some([f"{name} ({reason})" for name, reason in skipped.items()], 3)
        raise UserError(f"No clip can be read from {folder}: {examples}. Give the videos' folder with --videos.")
    return usable, skipped


def _divide_clips(
    kind: DataKind, entries: Sequence[ImageEntry], folder: MediaFolder, options: Options, *, source_has_splits: bool
) -> Splits:
    """Return the splits of the clips, with videos, clips or captions held out as `--split-by` says."""
    video_keys = file_copies(_videos(entries), folder.file)

    def same_file(entry: ImageEntry) -> list[Hashable]:
        return [video_keys[ClipSpan.of(entry.name).video]]

    def same_video(entry: ImageEntry) -> list[Hashable]:
        return [*same_file(entry), ("cut from", source_video(entry.name))]

    def same_clip(entry: ImageEntry) -> list[Hashable]:
        span = ClipSpan.of(entry.name)
        return [(video_keys[span.video], span.start, span.end)]

    def drawing(members: Sequence[ImageEntry], shares: SplitSettings) -> Splits:
        if options.split_by == "captions":
            return _draw_captions(members, shares, same_clip)
        if options.split_by == "videos":
            split_count = 1 + bool(shares.val_fraction) + bool(shares.test_fraction)
            files = [ImageEntry(video, None, {}) for video in _videos(members)]
            file_count, video_count = (len(copy_groups(list(map(keys, files)))) for keys in (same_file, same_video))
            if video_count >= split_count:
                if video_count < file_count:
                    log.info(f"By their names, the {file_count:,} files are cut from {video_count:,} videos.")
                return _draw_videos(members, shares, same_video)
            log.warning("There are too few videos to hold any out, so the splits share videos.")
            if file_count >= split_count:
                return _draw_videos(members, shares, same_file)
        return draw_entries(members, shares, same_clip)

    copy_keys = same_video if options.split_by == "videos" else same_clip
    settings = options.split_settings()
    return divide(kind, entries, settings, copy_keys, source_has_splits=source_has_splits, drawing=drawing)


def _draw_videos(entries: Sequence[ImageEntry], splitting: SplitSettings, same_video: CopyKeys) -> Splits:
    """Hold out whole videos, each with all its clips."""
    drawn = draw_entries([ImageEntry(video, None, {}) for video in _videos(entries)], splitting, same_video)
    split_of = {video.name: split for split, videos in drawn.items() for video in videos}
    return keep_splits([dataclasses.replace(entry, split=split_of[ClipSpan.of(entry.name).video]) for entry in entries])


def _draw_captions(entries: Sequence[ImageEntry], splitting: SplitSettings, same_clip: CopyKeys) -> Splits:
    """Hold out some captions of every clip. Captions that say the same, of one clip or its copies, stay together."""
    parts = []
    for group in copy_groups([same_clip(entry) for entry in entries]):
        copies = [entries[position] for position in group]
        name = min(entry.name for entry in copies)
        wordings: dict[str, list[tuple[str, str, str]]] = {}  # The clip, id and text of each caption.
        for entry in copies:
            for key, text in entry.captions.items():
                wordings.setdefault(f"{name}/{text.casefold().rstrip('.!')}", []).append((entry.name, key, text))
        for split, drawn in draw_entries([ImageEntry(wording, None, {}) for wording in wordings], splitting).items():
            captions: dict[str, dict[str, str]] = {}
            for wording in drawn:
                for clip, key, text in wordings[wording.name]:
                    captions.setdefault(clip, {})[key] = text
            parts += [ImageEntry(clip, split, texts) for clip, texts in captions.items()]
    if all(part.split == "train" for part in parts):
        log.warning("No clip has two different captions, so nothing is held out. Choose another --split-by.")
    return keep_splits(parts)
