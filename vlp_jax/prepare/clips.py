"""From texts about videos to a data set of clips."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.clips.reading import Mention, joined
from vlp_jax.data.formats.entries import ImageEntry, ImageMention, gather, image_name
from vlp_jax.data.formats.folder import VIDEO_FILE, ImageFolder
from vlp_jax.data.frames import ClipSpan, Frames, frame_info
from vlp_jax.data.splits import copy_groups
from vlp_jax.errors import UserError, some
from vlp_jax.prepare.build import FeatureSource, load_ahead
from vlp_jax.prepare.input_files import file_copies
from vlp_jax.prepare.options import ClipSettings, SplitSettings
from vlp_jax.prepare.plan import (
    NOT_FOUND,
    ContentsOf,
    DatasetPlan,
    Splits,
    divide,
    draw_splits,
    has_splits,
    keep_splits,
    writer_from,
)
from vlp_jax.prepare.videos import UnreadableVideoError, Video, require_av

_SHARD_BYTES = 2**29  # A shard's frames wait in memory until it is written.
_FEW_VIDEOS = 50
_FAR_PAST = 2  # times a video's length. Annotators overshoot its end by less.


def video_folder(annotations: Path, given: Path | None, mentions: Sequence[Mention]) -> ImageFolder:
    """`given`, or else the place by the annotations that has most of the first few videos."""
    home = annotations if annotations.is_dir() else annotations.parent
    usual = [place for name in ("", "videos", "Videos", "clips") if (place := home / name).is_dir()]
    folders = [ImageFolder(place, VIDEO_FILE, "videos") for place in ([given] if given else usual)]
    names = list(dict.fromkeys(image_name(one.video) for one in mentions))[:100]
    return max(folders, key=lambda folder: sum(map(folder.has, names)))


def plan_clips(
    mentions: Sequence[Mention], folder: ImageFolder, settings: ClipSettings, splitting: SplitSettings
) -> DatasetPlan:
    """Plans a data set of the clips that `mentions` describe, whose videos are in `folder`."""
    require_av()
    files_named = {name: _file_name(folder, name) for name in {one.video for one in mentions}}
    mentions = [dataclasses.replace(one, video=files_named[one.video]) for one in mentions]
    opened = functools.lru_cache(64)(lambda video: Video.open(folder.file(video)))
    _require_seconds([one for one in mentions if one.end and folder.has(one.video)], opened)
    mentions = [_widened(one, settings.clip_seconds) for one in joined(mentions, settings.min_words)]
    sizes: dict[str, float] = {}
    for one in mentions:
        if one.entity_size is not None:
            sizes[_name(one)] = max(one.entity_size, sizes.get(_name(one), 0))

    def read(name: str) -> Frames | str:
        span = ClipSpan.of(name)
        try:
            video = opened(span.video)
            start, end = video.bounds(span.start, span.end)
            return Frames(video.clip(start, end, settings.frames, settings.size), end - start, sizes.get(name))
        except UnreadableVideoError as error:
            return str(error)

    entries, skipped, present = _entries(mentions), {}, list[ImageEntry]()
    few = len(_videos(entries)) <= _FEW_VIDEOS  # Then a bad one must not be all that a split is given.
    usable: set[str] = set()
    for entry in entries:
        video = ClipSpan.of(entry.name).video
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

    source = FeatureSource(
        frame_info(settings.frames, settings.size),
        lambda names: enumerate(load_ahead(read, names)),
        origin=repr((str(folder), sizes)),
        pictures=str(folder),
        activity="Decoding",
        noun="clip",
        shard_limit=max(1, _SHARD_BYTES // settings.clip_bytes),
        file=lambda name: folder.file(ClipSpan.of(name).video),
    )
    splits = _divided(present, file_copies(_videos(present), folder.file), settings, splitting, has_splits(entries))
    return DatasetPlan("clips", splits, skipped, writer_from(lambda: source))


def _require_seconds(timed: Sequence[Mention], opened: Callable[[str], Video]) -> None:
    """Refuses times of which most lie far past their video's end. The first few videos are enough to tell."""
    lengths = {}
    for video in list(dict.fromkeys(one.video for one in timed))[:_FEW_VIDEOS]:
        with contextlib.suppress(UnreadableVideoError):
            lengths[video] = opened(video).seconds
    checked = [one for one in timed if one.video in lengths]
    late = [one for one in checked if (one.end or 0) > _FAR_PAST * lengths[one.video]]
    if len(late) > len(checked) / 2:
        first = late[0]
        raise UserError(
            f"{first.place}: it ends at {first.end:g} s, but {first.video} lasts {lengths[first.video]:.1f} s, and "
            f"{len(late):,} of {len(checked):,} times lie as far out. They may count frames or milliseconds, or belong "
            "to longer videos. Give seconds from the start of each file."
        )


def _file_name(folder: ImageFolder, written: str) -> str:
    """One name for a video, however it is spelt, so that it stays in one split."""
    name, root = image_name(written), Path(str(folder))
    file = folder.file(name)
    return file.relative_to(root).as_posix() if folder.has(name) and file.is_relative_to(root) else name


def _name(mention: Mention) -> str:
    return str(ClipSpan(mention.video, mention.start, mention.end))


def _videos(entries: Sequence[ImageEntry]) -> set[str]:
    return {ClipSpan.of(entry.name).video for entry in entries}


def _widened(one: Mention, seconds: float | None) -> Mention:
    if seconds is None or one.start is None or one.end is None:
        return one
    start = max(0.0, (one.start + one.end - seconds) / 2)
    return dataclasses.replace(one, start=start, end=start + seconds)


def _entries(mentions: Sequence[Mention]) -> list[ImageEntry]:
    """A clip may be in several splits, with other captions in each."""
    splits: dict[str, list[ImageMention]] = {}
    for one in mentions:
        splits.setdefault(one.split, []).append(ImageMention(one.place, _name(one), one.text, one.split))
    return [entry for rows in splits.values() for entry in gather(rows) if entry.captions]


def _divided(
    entries: Sequence[ImageEntry],
    videos: Mapping[str, Hashable],
    settings: ClipSettings,
    splitting: SplitSettings,
    given: bool,
) -> Splits:
    """Returns the splits of the clips. `videos` gives equal files the same key."""

    def same_video(entry: ImageEntry) -> list[Hashable]:
        return [videos[ClipSpan.of(entry.name).video]]

    def same_clip(entry: ImageEntry) -> list[Hashable]:
        span = ClipSpan.of(entry.name)
        return [(videos[span.video], span.start, span.end)]

    def drawing(members: Sequence[ImageEntry], shares: SplitSettings) -> Splits:
        if settings.split_by == "captions":
            return _draw_captions(members, shares, same_clip)
        if settings.split_by == "videos":
            splits_wanted = 1 + bool(shares.val_fraction) + bool(shares.test_fraction)
            if len({videos[video] for video in _videos(members)}) >= splits_wanted:
                return _draw_videos(members, shares, same_video)
            log.warning("There are too few videos to hold any out, so the splits share videos.")
        return draw_splits(members, shares, same_clip)

    contents = same_video if settings.split_by == "videos" else same_clip
    return divide(entries, splitting, contents, given=given, noun="clip", drawing=drawing)


def _draw_videos(entries: Sequence[ImageEntry], splitting: SplitSettings, same_video: ContentsOf) -> Splits:
    drawn = draw_splits([ImageEntry(video, None, {}) for video in _videos(entries)], splitting, same_video)
    split_of = {video.name: split for split, videos in drawn.items() for video in videos}
    return keep_splits([dataclasses.replace(entry, split=split_of[ClipSpan.of(entry.name).video]) for entry in entries])


def _draw_captions(entries: Sequence[ImageEntry], splitting: SplitSettings, same_clip: ContentsOf) -> Splits:
    """Holds out some captions of every clip. Captions that say the same, of one clip or its copies, stay together."""
    parts = []
    for group in copy_groups([same_clip(entry) for entry in entries]):
        copies = [entries[position] for position in group]
        name = min(entry.name for entry in copies)
        wordings: dict[str, list[tuple[str, str, str]]] = {}
        for entry in copies:
            for key, text in entry.captions.items():
                wordings.setdefault(f"{name}/{text.casefold().rstrip('.!')}", []).append((entry.name, key, text))
        for split, drawn in draw_splits([ImageEntry(wording, None, {}) for wording in wordings], splitting).items():
            captions: dict[str, dict[str, str]] = {}
            for wording in drawn:
                for clip, key, text in wordings[wording.name]:
                    captions.setdefault(clip, {})[key] = text
            parts += [ImageEntry(clip, split, own) for clip, own in captions.items()]
    if all(part.split == "train" for part in parts):
        log.warning("No clip has two different captions, so nothing is held out. Choose another --split-by.")
    return keep_splits(parts)
