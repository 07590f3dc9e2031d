"""Synthetic clips for the demo: a coloured square that moves. A clip and its reverse have the very same frames."""

from collections.abc import Iterator

import numpy as np

from vlp_jax.data.clips.clip_set import stored_clip
from vlp_jax.data.clips.frames import Frames, frame_info
from vlp_jax.data.demo import COLOURS
from vlp_jax.data.store import StoredExample

CLIPS = "demo:clips"  # the value of data.path that asks for this data

_ROUNDS = {"train": 60, "val": 1, "test": 1}  # A round has every caption once.
_SIZES = {"small": 6, "large": 10}
_WAYS = (("right", "left"), ("down", "up"))
_SIDE, _FRAMES, _STRIDE = 24, 4, 4
FEATURES = frame_info(_FRAMES, (_SIDE, _SIDE))


def invent_splits() -> dict[str, list[StoredExample]]:
    """Return the examples of each split, which are the same every time."""
    splits = {}
    for number, (split, rounds) in enumerate(_ROUNDS.items()):
        rng = np.random.default_rng(number)
        clips = enumerate(clip for _ in range(rounds) for clip in _round(rng))
        splits[split] = [stored_clip(f"{split}-{i}", frames, {f"{split}-{i}": text}) for i, (frames, text) in clips]
    return splits


def _round(rng: np.random.Generator) -> Iterator[tuple[Frames, str]]:
    """Yield a clip and its caption for every colour, size and direction."""
    for colour, rgb in COLOURS.items():
        for size, side in _SIZES.items():
            for vertical, ways in enumerate(_WAYS):
                pixels_THWC = _moving_right(rgb, side, rng)
                if vertical:
                    pixels_THWC = pixels_THWC.swapaxes(1, 2)
                for way, played in zip(ways, (pixels_THWC, pixels_THWC[::-1]), strict=True):
                    yield Frames(played, 1.0, (side / _SIDE) ** 2), f"a {size} {colour} square moves {way}"


def _moving_right(rgb: tuple[int, int, int], side: int, rng: np.random.Generator) -> np.ndarray:
    pixels_THWC = rng.integers(0, 40, (_FRAMES, _SIDE, _SIDE, 3), np.uint8)
    centred = (_SIDE - side - np.array([0, _STRIDE * (_FRAMES - 1)])) // 2
    top, left = centred + rng.integers(-1, 2, 2)
    for frame, x in zip(pixels_THWC, range(left, _SIDE, _STRIDE), strict=False):
        frame[top : top + side, x : x + side] = rgb
    return pixels_THWC
