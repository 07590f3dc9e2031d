"""How videos and arrays of frames become the clips that a model reads."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from vlp_jax.data.clips.frames import ClipSpan, spread_frames, stretch_frames
from vlp_jax.errors import UserError
from vlp_jax.prepare.videos import UnreadableVideoError, Video

Clip = str | os.PathLike | np.ndarray  # A path may end in #t=START,END.

_SHORTEST_CUT = 0.5  # seconds


class UnreadableClipError(UserError):
    """A video cannot be decoded. Its `__cause__` says why, for callers that go on without it."""


@dataclasses.dataclass(frozen=True)
class ClipReader:
    """A reader of clips as one model's input: uint8 RGB in the shape [frames, height, width, 3]."""

    frames: int
    size: tuple[int, int]  # height and width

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
        return stretch_frames(frames, self.size)


def cut_video(path: Path, seconds: float) -> list[str]:
    """Return the fragments, such as "#t=0,8", of a video's equal clips of about `seconds`. A short one stays whole."""
    length = Video.open(path).seconds
    count = round(length / max(seconds, _SHORTEST_CUT))
    if count <= 1:
        return [""]
    edges = np.linspace(0, length, count + 1).tolist()
    return [str(ClipSpan("", *ends)) for ends in itertools.pairwise(edges)]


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
