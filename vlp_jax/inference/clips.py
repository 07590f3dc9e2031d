"""How videos, arrays of frames and data sets become the clips that a model reads."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.data.clips.clip_set import Clips
from vlp_jax.data.clips.frames import ClipSpan, spread_frames
from vlp_jax.data.formats.paths import VIDEO_FILE, files_below
from vlp_jax.errors import UserError
from vlp_jax.prepare.build import load_ahead
from vlp_jax.prepare.input_files import pick_files, storable
from vlp_jax.prepare.videos import UnreadableVideoError, Video

Clip = str | os.PathLike | np.ndarray  # A path may end in #t=START,END.
NamedClip = tuple[str, np.ndarray]

_SHORTEST_CUT = 0.5  # seconds


class UnreadableClipError(UserError):
    """A video cannot be decoded. Its `__cause__` says why, for callers that go on without it."""


@dataclasses.dataclass(frozen=True)
class ClipReader:
    """A reader of clips as one model's input: uint8 RGB in the shape [frames, height, width, 3]."""

    frames: int
    size: tuple[int, int]  # height and width
    seconds: float  # the length of the model's typical training clip

    def read(self, clip: Clip, name: str) -> np.ndarray:
        """Return evenly spread frames of a video file or an array. Messages call an array `name`."""
        if isinstance(clip, np.ndarray):
            frames = clip[spread_frames(len(clip), self.frames)] if clip.size > 1 else clip
            return self.resize(frames, name)
        with opened_clip(clip) as (video, start, end):
            return video.clip(start, end, self.frames, self.size)

    def resize(self, frames: ArrayLike, name: str) -> np.ndarray:
        """Return any number of a caller's frames at the model's size, with their channels last."""
        try:
            frames = np.asarray(frames)
        except ValueError as error:
            raise UserError(f"{name} has frames of several sizes. Give them one size.") from error
        if frames.dtype != np.uint8 or frames.ndim != 4 or not frames.size or 3 not in frames.shape[1::2]:
            raise UserError(
                f"{name} is {frames.dtype} {list(frames.shape)}. Give RGB values from 0 to 255 as uint8, in the shape "
                "[count, height, width, 3] or [count, 3, height, width]."
            )
        if frames.shape[3] != 3:
            frames = frames.transpose(0, 2, 3, 1)
        if frames.shape[1:3] == self.size:
            return frames
        pictures = (Image.fromarray(frame).resize(self.size[::-1], Image.Resampling.BICUBIC) for frame in frames)
        return np.stack([np.asarray(picture) for picture in pictures])

    def stored_clips(self, splits: Sequence[Clips]) -> Iterator[NamedClip]:
        """Yield the clips of a data set's splits. A clip that is in several comes once."""
        places = {name: (split, number) for split in splits for number, name in enumerate(split.names())}
        with console.progress("Encoding", len(places)) as show:
            for done, (name, (split, number)) in enumerate(places.items(), 1):
                yield name, split.frames(number, self.frames)
                show(done, "clips")

    def cut_videos(self, folder: Path, names: Sequence[str]) -> Iterator[NamedClip]:
        """Yield each video in equal clips of about `seconds`. What cannot be read is left out with a warning."""
        names, skipped = storable(names)
        for name, reason in skipped.items():
            log.warning(f"{folder / name} is left out: {reason}.")
        with console.progress("Encoding", len(names)) as show:
            for done, name in enumerate(names, 1):
                try:
                    yield from self._cut(Video.open(folder / name), name)
                except UnreadableVideoError as error:
                    log.warning(f"{folder / name} is left out: {error}.")
                show(done, "videos")

    def _cut(self, video: Video, name: str) -> Iterator[NamedClip]:
        count = max(1, round(video.seconds / max(self.seconds, _SHORTEST_CUT)))
        edges = np.linspace(0, video.seconds, count + 1).tolist()
        clips = [str(ClipSpan(name, *ends)) for ends in itertools.pairwise(edges)] if count > 1 else [name]

        def read(clip: str) -> np.ndarray | UnreadableVideoError:
            span = ClipSpan.of(clip) if count > 1 else ClipSpan(clip)  # The times are rounded, as the name has them.
            try:
                return video.clip(span.start, span.end, self.frames, self.size)
            except UnreadableVideoError as error:
                return error

        for clip, frames in zip(clips, load_ahead(read, clips), strict=True):
            if isinstance(frames, UnreadableVideoError):
                log.warning(f"{clip} is left out: {frames}.")
            else:
                yield clip, frames


@contextlib.contextmanager
def opened_clip(clip: str | os.PathLike[str]) -> Iterator[tuple[Video, float, float]]:
    """Yield the video that VIDEO[#t=START,END] names, with its start and end. A failure to decode is a `UserError`."""
    name = str(Path(clip).expanduser())
    span = ClipSpan(name) if os.path.isfile(name) else ClipSpan.of(name)  # noqa: PTH113 - False for an impossible name
    if span.start is not None and span.end is not None and span.end < span.start:
        raise UserError(f"{name} ends before it starts. Write VIDEO#t=START,END.")
    try:
        video = Video.open(Path(span.video))
        yield video, *video.bounds(span.start, span.end)
    except UnreadableVideoError as error:
        raise UnreadableClipError(
            f"{clip} cannot be read: {error}. Give a whole video file, such as an MP4."
        ) from error


def find_videos(source: str) -> tuple[Path, list[str]]:
    """Return a folder, and the names in it of the video `source`, or of all videos below the folder `source`."""
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(f"{source} does not exist. Give a video, or a folder of videos.")
    if not path.is_dir():
        return path.parent, [path.name]
    names = pick_files(path, files_below(path), VIDEO_FILE, "videos")
    if not names:
        raise UserError(f"{source} holds no videos. Give a folder with files such as MP4s.")
    return path, names
