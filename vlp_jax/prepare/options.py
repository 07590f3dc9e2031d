"""The options of `vlp-jax prepare` and of `vlp_jax.prepare`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from vlp_jax.data.annotations.fields import Columns
from vlp_jax.errors import UserError
from vlp_jax.prepare.settings import DEFAULT_DETECTOR, ClipSettings, RegionSettings, SplitSettings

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
