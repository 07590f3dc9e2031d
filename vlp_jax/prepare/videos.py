"""Reads video files of any format as upright RGB frames at given times.

Times count from the first frame. A video that names no colour matrix is read as BT.709 if one side has at least 1280
pixels or both have more than 576, and otherwise as BT.601.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from vlp_jax import extras

MAX_PIXELS = 8192 * 4320
_CUT_OFF = 0.9  # A file that holds less than this share of the length that it states is not whole.
_UNTAGGED = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED
_SEEK_FROM = 2.0  # seconds; up to here, decoding from the start is as quick


class UnreadableVideoError(Exception):
    """A file that is no usable video. Its message is the reason, in a few words."""


def require_av() -> ModuleType:
    """Return PyAV, or say which extra brings it."""
    return extras.require("av", "video", "Reading videos")


@dataclasses.dataclass(frozen=True)
class Video:
    """A video file of a known length.

    Times are in seconds from the first frame. They follow the frames' own stamps, so the rate may vary.
    """

    path: Path
    seconds: float
    _origin: float  # the first frame's stamp, in seconds
    _rate: float | None  # of a stream that has no stamps

    @classmethod
    def open(cls, path: Path) -> "Video":
        """Measure a video by its packets, without decoding them. Headers often misstate the length, or lack it."""
        with _opened(path) as (container, stream):
            packets = [(p.pts, p.duration or 0) for p in container.demux(stream) if p.size and not p.is_discard]
            if not packets:
                raise UnreadableVideoError("it has no frames")
            rate = float(stream.guessed_rate or stream.average_rate or 25)
            unit = float(stream.time_base or 0)
            if not unit or any(stamp is None for stamp, _ in packets):
                return cls(path, len(packets) / rate, 0.0, rate)
            origin = min(packets)[0] * unit
            last_stamp, last_duration = max(packets)
            seconds = last_stamp * unit + (last_duration * unit or 1 / rate) - origin
            stated = _stated_seconds(container, stream)
            if stated and seconds < min(_CUT_OFF * stated, stated - 0.5):
                raise UnreadableVideoError(f"cut off after {seconds:.1f} of {stated:.1f} s")
            return cls(path, seconds, origin, None)

    def clip(self, start: float | None, end: float | None, count: int, size: tuple[int, int]) -> np.ndarray:
        """Return the frame on show in the middle of each of `count` equal parts. A short video repeats its frames."""
        start, end = self.bounds(start, end)
        times = start + (np.arange(count) + 0.5) * (end - start) / count
        return np.stack(list(self.frames(times, size)))

    def bounds(self, start: float | None, end: float | None) -> tuple[float, float]:
        """Return the start and end of a stretch, within the video. None stands for the video's own."""
        if start and start >= self.seconds:
            raise UnreadableVideoError(f"it starts after the video's end, at {self.seconds:.1f} s")
        return start or 0.0, self.seconds if end is None else min(end, self.seconds)

    def frames(self, times: np.ndarray, size: tuple[int, int]) -> Iterator[np.ndarray]:
        """Yield the frame on show at each of the ascending `times`, stretched to the height and width `size`."""
        done = 0
        shown, shown_at = None, 0.0
        for at, frame in self._decoded(float(times[0])):
            while shown is not None and times[done] < at - 1e-6:
                yield _pixels(shown, shown_at, size)
                done += 1
                if done == len(times):
                    return
            shown, shown_at = frame, at
        if shown is None or times[-1] - shown_at > max(1.0, (1 - _CUT_OFF) * self.seconds) + _duration(shown):
            raise UnreadableVideoError(f"damaged: no frame can be decoded after {shown_at:.1f} s")
        yield from itertools.repeat(_pixels(shown, shown_at, size), len(times) - done)

    def _decoded(self, start: float) -> Iterator[tuple[float, Any]]:
        """Yield the frames with their times, from one at or before `start`."""
        if start > _SEEK_FROM and self._rate is None:
            with _opened(self.path) as (container, stream):
                with contextlib.suppress(require_av().FFmpegError):
                    container.seek(int((self._origin + start) / stream.time_base), stream=stream)
                frames = self._timed(container.decode(stream))
                first = next(frames, None)
                if first and first[0] <= start:  # Some formats seek past the place.
                    yield first
                    yield from frames
                    return
        with _opened(self.path) as (container, stream):
            yield from self._timed(container.decode(stream))

    def _timed(self, frames: Iterable[Any]) -> Iterator[tuple[float, Any]]:
        at = 0.0
        for number, frame in enumerate(frames):
            if self._rate:
                at = number / self._rate
            elif frame.time is not None:
                at = frame.time - self._origin
            yield at, frame


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """Open a file's container and its best video stream."""
    av = require_av()
    if not path.is_file():
        raise UnreadableVideoError("file not found")
    try:
        # Before release 19, PyAV refuses tags that are not UTF-8 unless it is given this, which later ones lack.
        tags = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
        # A playlist may name other sources, and of those only files may be opened.
        with av.open(str(path.resolve()), options={"protocol_whitelist": "file"}, **tags) as container:
            stream = container.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise UnreadableVideoError("it has no picture that FFmpeg can decode")
            if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                raise UnreadableVideoError(f"more than {MAX_PIXELS:,} pixels in a frame")
            yield container, stream
    except av.FFmpegError as error:
        raise UnreadableVideoError(f"damaged, or not a video ({error.strerror})") from error


def _stated_seconds(container: Any, stream: Any) -> float:
    """Return the length that the headers state, or 0. A container's is that of its longest stream, maybe the sound."""
    if stream.duration:
        return float(stream.duration * stream.time_base)
    start = (container.start_time or 0) / 1e6
    end = re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))  # Matroska's
    if end:
        return 3600 * int(end[1]) + 60 * int(end[2]) + float(end[3]) - start
    return (container.duration or 0) / 1e6 - start if len(container.streams) == 1 else 0.0


def _duration(frame: Any) -> float:
    return float(frame.duration * frame.time_base) if frame.duration and frame.time_base else 0.0


def _assumed_colours(frame: Any) -> str | None:
    """Return BT.709 for an HD frame that names no colour matrix, as players assume. FFmpeg would take BT.601."""
    shorter, longer = sorted((frame.width, frame.height))
    return "ITU709" if frame.colorspace == _UNTAGGED and (longer >= 1280 or shorter > 576) else None


def _pixels(frame: Any, at: float, size: tuple[int, int]) -> np.ndarray:
    """Return a decoded frame upright, as RGB of the height and width `size`."""
    if frame.is_corrupt:
        raise UnreadableVideoError(f"damaged at {at:.1f} s")
    matrix = frame.side_data.get("DISPLAYMATRIX")  # It shows the pixel (x, y) at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    transposed = abs(b) > abs(a)
    height, width = size[::-1] if transposed else size
    flags = require_av().video.reformatter.Interpolation
    exact = flags.BICUBIC | flags.ACCURATE_RND | flags.FULL_CHR_H_INT  # The quick way is two grey levels too dark.
    pixels_HWC = frame.to_ndarray(
        width=width, height=height, format="rgb24", interpolation=exact, src_colorspace=_assumed_colours(frame)
    )
    if transposed:
        pixels_HWC = pixels_HWC.swapaxes(0, 1)
    down, across = (b, c) if transposed else (d, a)
    return pixels_HWC[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
