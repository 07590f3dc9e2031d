"""The options of `vlp-jax prepare`, with their defaults and ranges. Light to import, for the sake of `--help`."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.data import MAX_FRAMES, MAX_RECORD_BYTES, MAX_REGIONS, OVERSIZED
from vlp_jax.data.formats.fields import Columns
from vlp_jax.data.kinds import KINDS, data_kinds, kind_named
from vlp_jax.errors import UserError

if TYPE_CHECKING:
    from vlp_jax.data.data_kind import DataKind, OptionGroup

DETR = "facebook/detr-resnet-50"
NO_DETECTOR = "none"
BOX_OPTIONS = "--size, --conf-th, --min-bb and --max-bb"
SPLIT_BY = ("videos", "clips", "captions")


@dataclasses.dataclass(frozen=True)
class GridSettings:
    """How a CLIP or SigLIP divides a picture."""

    grid: int = 3  # The cells on each side. The whole picture is a region too.
    size: ClassVar[None] = None  # A picture is read at its full size, and then fitted as the model expects.

    def __post_init__(self) -> None:
        if not 0 <= self.grid <= 16:
            raise UserError(f"--grid is {self.grid}. Give 1 to 16 cells a side, or 0 for the whole picture alone.")


@dataclasses.dataclass(frozen=True)
class RegionSettings:
    """The size at which a DETR looks at a picture, and how many of a detector's boxes are kept."""

    size: int = 384  # of an image's longer side, in pixels
    conf_th: float = 0.2
    min_bb: int = 10  # The whole image is a region too, and counts towards neither bound.
    max_bb: int = 100

    @classmethod
    def of(cls, recorded: Mapping[str, Any]) -> Self:
        """Return the settings that a data set or model recorded, with the defaults for the rest."""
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
        """Parse the value of `--part`."""
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UserError(f"--part is {text}. Give I/N with I from 0 to N-1, as in 0/8 for the first of eight.")
        return cls(int(match[1]), int(match[2]))


WHOLE = Part(0, 1)


@dataclasses.dataclass(frozen=True)
class SplitSettings:
    """How the splits that a source lacks are drawn."""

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
    """How clips are cut from videos, and what is held out of them."""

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
        """A frame's height and width, or zeros if `frame_size` cannot be read."""
        match = re.fullmatch(r"\s*(\d{1,5})(?:\s*[xX,]\s*(\d{1,5}))?\s*", self.frame_size)
        return (int(match[1]), int(match[2] or match[1])) if match else (0, 0)


@dataclasses.dataclass
class Options:
    """All options of `vlp-jax prepare`. Each field is the flag of the same name. docs/data.md explains them."""

    images: Path | None = None
    part: str = "0/1"
    kind: str | None = None
    no_images: bool = False
    image_column: str | None = None
    caption_column: str | None = None
    split_column: str | None = None
    answer_column: str | None = None
    label_column: str | None = None
    second_image_column: str | None = None
    ignore_column: Sequence[str] = ()
    encoding: str | None = None
    seed: int = SplitSettings.seed
    val_fraction: float = SplitSettings.val_fraction
    test_fraction: float = SplitSettings.test_fraction
    detector: str | None = None
    like: str | None = None
    grid: int | None = None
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
        """Accept a path as text, and one value in place of a list, as a program may give them."""
        for name in ("images", "features", "videos"):
            if folder := getattr(self, name):
                setattr(self, name, Path(folder).expanduser())
        for name in ("ignore_column", "contexts"):
            if isinstance(value := getattr(self, name), str | Path):
                setattr(self, name, [value])
        self.contexts = [Path(file).expanduser() for file in self.contexts]
        self.detector = str(self.detector) if self.detector else None
        self.like = str(self.like) if self.like else None
        if self.detector and self.detector.lower() == NO_DETECTOR:
            self.detector = NO_DETECTOR
        if self.kind not in (None, *KINDS):
            raise UserError(f"--kind is {self.kind}. Choose from: {', '.join(KINDS)}.")
        if self.split_by not in SPLIT_BY:
            raise UserError(f"--split-by is {self.split_by}. Choose from: {', '.join(SPLIT_BY)}.")

    def columns(self) -> Columns:
        return Columns(
            image=self.video_column or self.image_column,
            caption=self.caption_column,
            split=self.split_column,
            ignored=tuple(self.ignore_column),
            second_image=self.second_image_column,
            answer=self.answer_column,
            label=self.label_column,
        )

    def split_settings(self) -> SplitSettings:
        return SplitSettings(self.seed, self.val_fraction, self.test_fraction)

    def clip_settings(self) -> ClipSettings:
        return ClipSettings(self.frames, self.frame_size, self.clip_seconds, self.min_words, self.split_by)

    def detector_name(self) -> str:
        """Return the detector: the one that is named, or else DETR if its options are given, or else SigLIP 2."""
        return self.detector or (DETR if self.sets_boxes() else DEFAULT_MODEL)

    def sets_boxes(self) -> bool:
        """Return whether an option is given that a grid has no use for."""
        return self.size != RegionSettings.size or self._chooses_boxes()

    def grid_settings(self) -> GridSettings:
        return GridSettings() if self.grid is None else GridSettings(self.grid)

    def region_settings(self, region_count: int | None) -> RegionSettings:
        """Return the settings for regions. Unless the options say otherwise, a `region_count` is both bounds."""
        min_bb, max_bb = RegionSettings.min_bb, RegionSettings.max_bb
        if region_count is not None:
            max_bb = region_count if self.features else region_count - 1  # Our detector adds the whole image.
            min_bb = max_bb if self.max_bb is None else min(max_bb, self.max_bb)
        return RegionSettings(
            self.size,
            self.conf_th,
            min_bb if self.min_bb is None else self.min_bb,
            max_bb if self.max_bb is None else self.max_bb,
        )

    def check_regions(self, region_count: int | None) -> None:
        """Refuse a setting for regions that is out of range, so that no source need be read first."""
        self.region_settings(region_count)
        self.grid_settings()

    def stated_kind(self) -> "DataKind | None":
        """Return the kind of data, if an option says or implies it. Of several implied ones, the last wins."""
        if self.kind:
            return kind_named(self.kind)
        implied = [kind for kind in data_kinds() if any(getattr(self, option) for option in kind.implied_by)]
        return implied[-1] if implied else None

    def check(self, kind: "DataKind") -> None:
        """Refuse options that would have no effect on that kind of data, or with each other."""
        for group in self._groups_in_use():
            if group not in kind.option_groups:
                raise UserError(kind.refusal(group))
        if self.features and self._sets_detector():
            raise UserError(
                "--like, --grid, --detector and --size have no effect with --features, which runs no detector. "
                "Omit them."
            )
        if self.detector == NO_DETECTOR and (self.sets_boxes() or self.grid is not None):
            raise UserError(f"--grid, {BOX_OPTIONS} have no effect with --detector none. Omit them.")
        if self.like and (self.detector or self.sets_boxes() or self.grid is not None):
            raise UserError(f"--like decides the detector and its settings. Omit --detector, --grid, {BOX_OPTIONS}.")
        if self.grid is not None and self.sets_boxes():
            raise UserError(f"--grid is for a CLIP or SigLIP, and {BOX_OPTIONS} for a DETR. Omit one or the others.")
        if self.answer_column and self.label_column:
            raise UserError("--answer-column is for questions, and --label-column for classes. Omit one of them.")
        if self.features_name and not self.features:
            raise UserError("--features-name labels the files of --features. Give that folder too, or omit the name.")
        if self.no_images and (self.images or self.features):
            raise UserError(kind.refusal("no_images"))

    def _groups_in_use(self) -> "list[OptionGroup]":
        """Return the groups of which some option differs from its default."""
        in_use: dict[OptionGroup, object] = {
            "contexts": self.contexts,
            "clips": self.videos or self.video_column or self.clip_settings() != ClipSettings(),
            "regions": self._sets_detector() or self._chooses_boxes() or self.features or self.features_name,
            "no_detector": self.detector == NO_DETECTOR,
            "images": self.images or self.image_column,
            "no_images": self.no_images,
            "answers": self.answer_column or self.label_column or self.second_image_column,
            "part": self.part != Options.part,
        }
        return [group for group, used in in_use.items() if used]

    def _chooses_boxes(self) -> bool:
        return (
            self.conf_th != RegionSettings.conf_th
            or self.min_bb not in (None, RegionSettings.min_bb)
            or self.max_bb not in (None, RegionSettings.max_bb)
        )

    def _sets_detector(self) -> bool:
        return bool(self.detector or self.like) or self.grid is not None or self.size != RegionSettings.size
