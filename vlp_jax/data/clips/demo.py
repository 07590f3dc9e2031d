"""Synthetic clips for the demo: a coloured square that moves. A clip and its reverse have the very same frames."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vlp_jax.data.demo import COLOURS, made_once
from vlp_jax.data.frames import Frames, frame_info
from vlp_jax.data.store import CaptionedImage, DatasetWriter

CLIPS = "demo:clips"  # the value of data.path that asks for this data

_ROUNDS = {"train": 60, "val": 1, "test": 1}  # A round has every caption once.
_SIZES = {"small": 6, "large": 10}
_WAYS = (("right", "left"), ("down", "up"))
_SIDE, _FRAMES, _STRIDE = 24, 4, 4


def clips_dataset() -> Path:
    return made_once("clips-1", _write)


def _write(out: Path) -> None:
    writer = DatasetWriter(out, frame_info(_FRAMES, (_SIDE, _SIDE)), CLIPS)
    for number, (split, rounds) in enumerate(_ROUNDS.items()):
        rng = np.random.default_rng(number)
        drawn = enumerate(clip for _ in range(rounds) for clip in _round(rng))
        clips = [CaptionedImage(f"{split}-{i}", one, {f"{split}-{i}": text}) for i, (one, text) in drawn]
        writer.write_shard(split, 0, clips)
    writer.finish(dict.fromkeys(_ROUNDS, 1))


def _round(rng: np.random.Generator) -> Iterator[tuple[Frames, str]]:
    for colour, rgb in COLOURS.items():
        for size, side in _SIZES.items():
            for vertical, ways in enumerate(_WAYS):
                pixels_THWC = rng.integers(0, 40, (_FRAMES, _SIDE, _SIDE, 3), np.uint8)
                centred = (_SIDE - side - np.array([0, _STRIDE * (_FRAMES - 1)])) // 2
                top, left = centred + rng.integers(-1, 2, 2)
                for frame, x in zip(pixels_THWC, range(left, _SIDE, _STRIDE), strict=False):
                    frame[top : top + side, x : x + side] = rgb
                pixels_THWC = pixels_THWC.swapaxes(1, 2) if vertical else pixels_THWC
                for way, played in zip(ways, (pixels_THWC, pixels_THWC[::-1]), strict=True):
                    yield Frames(played, 1.0, (side / _SIDE) ** 2), f"a {size} {colour} square moves {way}"
