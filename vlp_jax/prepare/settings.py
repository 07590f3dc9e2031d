"""The options of `vlp-jax prepare`, with their defaults and ranges. Light to import, for the sake of `--help`."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

from vlp_jax.data.limits import MAX_FRAMES, MAX_RECORD_BYTES, MAX_REGIONS, OVERSIZED
from vlp_jax.errors import UserError

DEFAULT_DETECTOR = "facebook/detr-resnet-50"


@dataclasses.dataclass(frozen=True)
class RegionSettings:
    size: int = 384  # of an image's longer side, in pixels
    conf_th: float = 0.2
    min_bb: int = 10  # The whole image is a region too, and counts towards neither bound.
    max_bb: int = 100

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> Self:
        """Those that a data set or model recorded, with the defaults for the rest."""
        return cls(**{field.name: recorded[field.name] for field in dataclasses.fields(cls) if field.name in recorded})

    def __post_init__(self) -> None:
        if not 32 <= self.size <= 1344:
            raise UserError(f"--size is {self.size}. Give a number of pixels from 32 to 1344.")
        if not 0 <= self.conf_th <= 1:
            raise UserError(f"--conf-th is {self.conf_th}. Give a probability from 0 to 1.")
        if not 0 <= self.min_bb <= self.max_bb <= MAX_REGIONS:
            raise UserError(
                f"--min-bb is {self.min_bb} and --max-bb is {self.max_bb}. Give 0 <= min-bb <= max-bb <= {MAX_REGIONS}."
            )


@dataclasses.dataclass(frozen=True)
class Part:
    """One machine's share of the shards."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not found or int(found[1]) >= int(found[2]):
            raise UserError(f"--part is {text}. Give I/N with I from 0 to N-1, as in 0/8 for the first of eight.")
        return cls(int(found[1]), int(found[2]))


WHOLE = Part(0, 1)


@dataclasses.dataclass(frozen=True)
class SplitSettings:
    seed: int = 0
    val_fraction: float = 0.1
    test_fraction: float = 0.1

    def __post_init__(self) -> None:
        if not (self.val_fraction >= 0 and self.test_fraction >= 0 and self.val_fraction + self.test_fraction < 1):
            raise UserError(
                f"--val-fraction is {self.val_fraction} and --test-fraction is {self.test_fraction}. "
                "Give fractions such as 0.1 that leave some images for training."
            )


@dataclasses.dataclass(frozen=True)
class ClipSettings:
    frames: int = 16
    frame_size: str = "160x256"
    clip_seconds: float | None = None
    min_words: int = 0
    split_by: str = "videos"

    def __post_init__(self) -> None:
        if not 1 <= self.frames <= MAX_FRAMES:
            raise UserError(f"--frames is {self.frames}. Give 1 to {MAX_FRAMES}.")
        if not all(8 <= side <= 1024 for side in self.size):
            raise UserError(f"--frame-size is {self.frame_size}. Give HEIGHTxWIDTH, each 8 to 1024, such as 160x256.")
        if self.clip_bytes > MAX_RECORD_BYTES:
            raise UserError(
                f"{self.frames} frames of {self.frame_size} are {OVERSIZED}. Lower --frames or --frame-size."
            )
        if self.clip_seconds is not None and not 0.01 <= self.clip_seconds <= 3600:
            raise UserError(f"--clip-seconds is {self.clip_seconds}. Give 0.01 to 3600.")
        if not 0 <= self.min_words <= 200:
            raise UserError(f"--min-words is {self.min_words}. Give 0 to 200.")

    @property
    def clip_bytes(self) -> int:
        return 3 * self.frames * self.size[0] * self.size[1]

    @property
    def size(self) -> tuple[int, int]:
        found = re.fullmatch(r"\s*(\d{1,5})(?:\s*[xX,]\s*(\d{1,5}))?\s*", self.frame_size)
        return (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
