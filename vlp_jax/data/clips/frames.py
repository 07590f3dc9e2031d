"""A video clip as a few frames, and the description of how those were taken."""

import dataclasses
import re

import msgpack
import numpy as np
from PIL import Image

from vlp_jax.data.regions import FeatureInfo

FRAME_FEATURES = "video frames"  # The `FeatureInfo.kind` of frames.
USUAL_FRAMES, USUAL_SIZE, USUAL_SECONDS = 16, (160, 256), 16.0  # CLIP4MC's
_FRAGMENT = re.compile(r"(.+)#t=(\d+(?:\.\d+)?),(\d+(?:\.\d+)?)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Frames:
    """A few evenly spaced frames of a clip. They are the payload of a stored clip."""

    pixels_THWC: np.ndarray  # uint8 RGB
    seconds: float
    entity_size: float | None = None  # the largest share of a frame that the thing which the text names covers

    def __len__(self) -> int:
        return len(self.pixels_THWC)

    def encode(self) -> bytes:
        """Return the record that a data set stores, which `decode_pixels` reads."""
        return msgpack.packb({"shape": self.pixels_THWC.shape, "pixels": self.pixels_THWC.tobytes()})


@dataclasses.dataclass(frozen=True)
class ClipSpan:
    """A video, or a stretch of it in seconds. As text it is a media fragment: cows.mp4#t=12,28.5."""

    video: str
    start: float | None = None
    end: float | None = None

    def __str__(self) -> str:
        if self.start is None or self.end is None:
            return self.video
        start, end = (f"{seconds:.3f}".rstrip("0").rstrip(".") for seconds in (self.start, self.end))
        return f"{self.video}#t={start},{end}"

    @classmethod
    def of(cls, name: str) -> "ClipSpan":
        """Parse a clip's name."""
        match = _FRAGMENT.fullmatch(name)
        return cls(match[1], float(match[2]), float(match[3])) if match else cls(name)


def decode_pixels(record: bytes) -> np.ndarray:
    """Return the pixels of encoded `Frames`."""
    fields = msgpack.unpackb(record)
    return np.frombuffer(fields["pixels"], np.uint8).reshape(fields["shape"])


def frame_info(frames: int, size: tuple[int, int]) -> FeatureInfo:
    """Describe clips of so many frames, of the height and width `size`."""
    return FeatureInfo(FRAME_FEATURES, 0, 0, {"frames": frames, "height": size[0], "width": size[1]})


def stretch_frames(pixels_THWC: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return uint8 frames at the height and width `size`."""
    if pixels_THWC.shape[1:3] == size:
        return pixels_THWC
    pictures = (Image.fromarray(frame).resize(size[::-1], Image.Resampling.BICUBIC) for frame in pixels_THWC)
    return np.stack([np.asarray(picture) for picture in pictures])


def spread_frames(available: int, count: int) -> np.ndarray:
    """Return the frame in the middle of each of `count` equal parts. Too few frames are repeated."""
    return (2 * np.arange(count) + 1) * available // (2 * count)
