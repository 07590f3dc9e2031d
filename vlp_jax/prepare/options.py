"""The options of `vlp-jax prepare`, with their defaults and ranges. Light to import, for the sake of `--help`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from vlp_jax.data.formats.fields import Columns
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


KINDS = ("captions", "posts", "clips", "idioms")


@dataclasses.dataclass
class Options:
    """Each field is the flag of the same name. docs/data.md explains them."""

    images: Path | None = None
    part: str = "0/1"
    kind: str | None = None
    no_images: bool = False
    image_column: str | None = None
    caption_column: str | None = None
    split_column: str | None = None
    ignore_column: Sequence[str] = ()
    encoding: str | None = None
    seed: int = SplitSettings.seed
    val_fraction: float = SplitSettings.val_fraction
    test_fraction: float = SplitSettings.test_fraction
    detector: str = DEFAULT_DETECTOR
    features: Path | None = None
    features_name: str | None = None
    size: int = RegionSettings.size
    conf_th: float = RegionSettings.conf_th
    min_bb: int | None = None
    max_bb: int | None = None
    videos: Path | None = None
    video_column: str | None = None
    frames: int = ClipSettings.frames
    frame_size: str = ClipSettings.frame_size
    clip_seconds: float | None = None
    min_words: int = ClipSettings.min_words
    split_by: str = ClipSettings.split_by
    contexts: Sequence[Path] = ()

    def __post_init__(self) -> None:
        """A program may give a path as text, and one value in place of a list."""
        for name in ("images", "features", "videos"):
            if folder := getattr(self, name):
                setattr(self, name, Path(folder).expanduser())
        for name in ("ignore_column", "contexts"):
            if isinstance(value := getattr(self, name), str | Path):
                setattr(self, name, [value])
        self.contexts, self.detector = [Path(file).expanduser() for file in self.contexts], str(self.detector)
        if self.kind not in (None, *KINDS):
            raise UserError(f"--kind is {self.kind}. Choose from: {', '.join(KINDS)}.")
        if self.split_by not in ("videos", "clips", "captions"):
            raise UserError(f"--split-by is {self.split_by}. Choose from: videos, clips, captions.")

    def columns(self) -> Columns:
        file = self.video_column or self.image_column
        return Columns(file, self.caption_column, self.split_column, tuple(self.ignore_column))

    def splitting(self) -> SplitSettings:
        return SplitSettings(self.seed, self.val_fraction, self.test_fraction)

    def cutting(self) -> ClipSettings:
        return ClipSettings(self.frames, self.frame_size, self.clip_seconds, self.min_words, self.split_by)

    def regions(self, kind: str) -> RegionSettings:
        from vlp_jax.data.posts.post import REGIONS

        fewest, most = RegionSettings.min_bb, RegionSettings.max_bb
        if kind == "posts":
            most = REGIONS if self.features else REGIONS - 1  # Our detector adds the whole image.
            fewest = most if self.max_bb is None else min(most, self.max_bb)
        min_bb = fewest if self.min_bb is None else self.min_bb
        return RegionSettings(self.size, self.conf_th, min_bb, most if self.max_bb is None else self.max_bb)

    def stated_kind(self) -> str | None:
        """Returns the kind of data, if an option says or implies it."""
        implied = {"idioms": self.contexts, "clips": self.videos or self.video_column, "posts": self.no_images}
        return self.kind or next((kind for kind, option in implied.items() if option), None)

    def check(self, kind: str) -> None:
        """Refuses options that would have no effect on that kind of data."""
        for_clips = self.videos or self.video_column or self.cutting() != ClipSettings()
        own_detector = (self.detector, self.size) != (DEFAULT_DETECTOR, RegionSettings.size)
        for_regions = (
            own_detector or self.regions("captions") != RegionSettings() or self.features or self.features_name
        )
        if kind == "idioms" and (for_clips or for_regions or self.images or self.no_images or self.image_column):
            raise UserError("A lexicon of idioms has no images or clips. Omit the options for those, or give --kind.")
        if kind == "idioms" and self.part != Options.part:
            raise UserError("A lexicon of idioms is prepared in one piece. Omit --part.")
        if kind != "idioms" and self.contexts:
            raise UserError(f"--contexts goes with a lexicon of idioms. Omit it, or --kind {kind}.")
        if kind == "clips" and (for_regions or self.no_images):
            raise UserError("Clips are kept as frames, so omit the options for regions. Their size is --frame-size.")
        if kind != "clips" and for_clips:
            raise UserError(
                "The source does not seem to be about videos. Omit the options for clips, or give --kind clips."
            )
        if self.features and own_detector:
            raise UserError("--detector and --size have no effect with --features, which runs no detector. Omit them.")
        if self.features_name and not self.features:
            raise UserError("--features-name labels the files of --features. Give that folder too, or omit the name.")
        if self.no_images and (self.images or self.features or kind != "posts"):
            raise UserError("--no-images does not go with --images, --features or --kind captions. Omit one of them.")
