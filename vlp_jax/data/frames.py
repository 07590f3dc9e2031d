"""A video clip as a few frames, and the description of how those were taken."""

import dataclasses
import re

import numpy as np

from vlp_jax.data.regions import FeatureInfo

KIND = "video frames"
USUAL_FRAMES, USUAL_SIZE, USUAL_SECONDS = 16, (160, 256), 16.0  # CLIP4MC's
_FRAGMENT = re.compile(r"(.+)#t=(\d+(?:\.\d+)?),(\d+(?:\.\d+)?)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Frames:
    pixels_THWC: np.ndarray  # uint8 RGB
    seconds: float
    entity_size: float | None = None  # the largest share of a frame that the thing which the text names covers

    def __len__(self) -> int:
        return len(self.pixels_THWC)


@dataclasses.dataclass(frozen=True)
class ClipSpan:
    """A video, or a stretch of it in seconds. As text it is a media fragment: cows.mp4#t=12,28.5."""

    video: str
    start: float | None = None
    end: float | None = None

    def __str__(self) -> str:
        if self.start is None or self.end is None:
            return self.video
        return f"{self.video}#t=" + ",".join(f"{t:.3f}".rstrip("0").rstrip(".") for t in (self.start, self.end))

    @classmethod
    def of(cls, name: str) -> "ClipSpan":
        found = _FRAGMENT.fullmatch(name)
        return cls(found[1], float(found[2]), float(found[3])) if found else cls(name)


def frame_info(frames: int, size: tuple[int, int]) -> FeatureInfo:
    return FeatureInfo(KIND, 0, 0, {"frames": frames, "height": size[0], "width": size[1]})


def spread_frames(available: int, wanted: int) -> np.ndarray:
    """The frame in the middle of each of `wanted` equal parts. Too few frames are repeated."""
    return (2 * np.arange(wanted) + 1) * available // (2 * wanted)
