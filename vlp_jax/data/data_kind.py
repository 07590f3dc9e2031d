"""What a kind of data, such as captions or clips, tells the rest of the program.

A kind is a folder in `data/` and a row in `kinds.py`. In the folder, `kind.py` defines its `KIND`, `reading.py` reads
users' files, `demo.py` invents examples, and `opening.py` opens what `data.path` names for a recipe.
"""

import abc
import io
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from PIL import Image

from vlp_jax import files
from vlp_jax.data import demo
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.fields import Columns
from vlp_jax.data.formats.opening import open_source
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.regions import NO_REGIONS, FeatureInfo, Regions
from vlp_jax.data.store import Dataset, DatasetWriter, Payload, Split, StoredExample

# The options of `vlp-jax prepare` that only some kinds take. `prepare/options.py` says which flags are in each group.
OptionGroup = Literal["contexts", "clips", "regions", "no_detector", "images", "no_images", "answers", "part"]


class DataKind(abc.ABC):
    """A kind of data: how it is read from users' files, prepared, stored, opened and shown.

    The defaults suit examples that are one picture or clip with some captions.
    """

    name: str  # The value of `--kind`.
    contents: str  # What its data sets hold, in messages: "video clips".
    noun: str  # What the size of a split counts: "clip".
    text_noun: str = "caption"
    shared_by_copies: str = "their contents"  # In the warning that splits overlap.
    made_from: Literal["pictures", "videos", "a lexicon"]
    option_groups: tuple[OptionGroup, ...]  # Those that it takes.
    implied_by: tuple[str, ...] = ()  # The options that make `--kind` needless.
    version: int  # Of its data sets' format. No two kinds share one.
    version_without_regions: int | None = None  # That of `--detector none`, if it takes the option.
    keeps_pictures: bool = False  # Whether `prepare` stores the pictures themselves, if it finds them.
    needs_payload: bool = True  # Whether an example is left out if its picture or video cannot be read.
    config: str  # The config that trains on it.
    demo: str  # The value of `data.path` that names its synthetic data.
    demo_folder: str  # In the cache. Its number must rise whenever the synthetic data changes.

    # Reading users' files.

    def recognises(self, path: Path, encoding: str | None) -> bool:
        """Return whether `path` is known to be of this kind before any record is read."""
        return False

    def open_source(self, path: Path, columns: Columns, encoding: str | None, media: Path | None) -> RecordSource:
        """Return the records of a file or folder. `media` is the folder of its pictures or videos, if one is given."""
        return open_source(path, columns, encoding, media)

    # Preparing.

    def refusal(self, group: OptionGroup) -> str:
        """Return the message that refuses options which are not among this kind's `option_groups`."""
        messages = {
            "contexts": f"--contexts goes with a lexicon of idioms. Omit it, or --kind {self.name}.",
            "clips": "The source does not seem to be about videos. Omit the options for clips, or give --kind clips.",
            "no_detector": f"--detector none is for captions, not {self.name}. Omit it, or give --kind captions.",
            "answers": "--answer-column, --label-column and --second-image-column are for questions. "
            f"Omit them, or --kind {self.name}.",
            "no_images": "--no-images does not go with --images, --features or --kind captions. Omit one of them.",
        }
        return messages.get(group, f"The options for {group} have no effect on {self.name}. Omit them.")

    def as_read(self, roles: Collection[str]) -> Self:
        """Return this kind with the `noun` that suits a source whose fields have these roles."""
        return self

    def count(self, entries: Sequence[ImageEntry]) -> int:
        """Return how many of this kind's `noun` the entries hold."""
        return len(entries)

    def config_for(self, dataset: Dataset, entries: Iterable[ImageEntry]) -> str:
        """Return the config to train with first on the data set that was made of these entries."""
        return self.config

    def training_flags(self, dataset: Dataset) -> list[str]:
        """Return the flags with which that config suits the data set."""
        return []

    # Storing and opening.

    def example(self, entry: ImageEntry, payload: Payload | None) -> StoredExample:
        """Return what the store keeps of an entry and its regions or frames."""
        return StoredExample(entry.name, payload, entry.captions)

    def version_for(self, features: FeatureInfo) -> int:
        """Return the format version of a data set with these features."""
        if features == NO_REGIONS and self.version_without_regions:
            return self.version_without_regions
        return self.version

    def write(
        self, out: Path, features: FeatureInfo, splits: Mapping[str, Sequence[StoredExample]], job: str = ""
    ) -> Dataset:
        """Write a data set that fits the memory, with one shard for each split."""
        has_pictures = any(example.picture for examples in splits.values() for example in examples)
        writer = DatasetWriter(out, features, job, self.version_for(features), keep_pictures=has_pictures)
        for split, examples in splits.items():
            writer.write_shard(split, 0, examples)
        writer.finish(dict.fromkeys(splits, 1))
        return Dataset(out)

    def demo_folders(self) -> dict[str, str]:
        """Return each value of `data.path` that names synthetic data of this kind, with its folder in the cache."""
        return {self.demo: self.demo_folder}

    @abc.abstractmethod
    def write_demo(self, out: Path, path: str) -> None:
        """Write the synthetic data set that `path` names."""

    def locate(self, path: str) -> Path:
        """Return the file or folder that `data.path` names. A synthetic data set is written on first use."""
        if path not in self.demo_folders():
            return Path(path).expanduser()
        out = files.cache_dir("demo") / self.demo_folders()[path]
        with files.locked(Path(f"{out}.lock")):
            if not out.exists():
                self.write_demo(out, path)
        return out

    def holds(self, dataset: Dataset) -> bool:
        """Return whether a prepared data set is of this kind."""
        return dataset.version in (self.version, self.version_without_regions)

    def has_labels(self, dataset: Dataset) -> bool:
        """Return whether the texts of a prepared data set have answers or class labels."""
        return False

    def labels(self, split: Split) -> Iterator[Label]:
        """Yield the label of each text in a split. A text that has none has no scores."""
        return itertools.repeat(Label(None), split.caption_count)

    # Showing.

    def row_fields(self, entry: ImageEntry, number: int) -> dict[str, Any]:
        """Return what a dry run's row for the entry's text `number` has besides its name, text and split."""
        return {}

    def row_line(self, row: Mapping[str, Any]) -> str:
        """Return such a row as a dry run prints it."""
        return f"{row['name']}: {row['text'][:100]}"

    def split_line(self, split: Split) -> str:
        """Return the sizes of a written split as `prepare` prints them."""
        return f"{len(split):7d} {self.noun}s {split.caption_count:8d} {self.text_noun}s"

    def stores_pictures(self, dataset: Dataset) -> bool:
        """Return whether `stills` can show the data set's examples without their source files."""
        return False

    def shown_examples(self, split: Split) -> dict[str, int]:
        """Return the number of each example that `stills` can show, by its name."""
        listings = enumerate(split.listings())
        if split.pictures_fingerprint:
            digests = list(split.picture_digests())
            return {listing.name: number for number, listing in listings if digests[number]}
        return {listing.name: number for number, listing in listings if listing.payload_length}

    def stills(self, split: Split, number: int, size: int) -> list[Image.Image]:
        """Return four frames of a stored example, or its picture with at most `size` pixels on a side."""
        return []


class RegionKind(DataKind):
    """A kind whose examples are pictures with texts. A feature extractor turns each picture into regions."""

    made_from = "pictures"
    option_groups: tuple[OptionGroup, ...] = ("regions", "images", "part")
    region_count: int | None = None  # Of every picture by default, if its models read a fixed number.

    @abc.abstractmethod
    def read(self, source: RecordSource, images: Path | None) -> Annotations:
        """Return the source's pictures with their texts. `images` is the pictures' folder, if one is given."""

    def copy_keys(self, entry: ImageEntry) -> list[Hashable]:
        """Return what, besides an equal picture, makes two entries copies that must stay in one split."""
        return []

    def stores_pictures(self, dataset: Dataset) -> bool:
        return dataset.keeps_pictures or dataset.features == demo.FEATURES

    def stills(self, split: Split, number: int, size: int) -> list[Image.Image]:
        if not split.pictures_fingerprint:
            return [demo.redraw(Regions.decode(split.payload(number)), size)]
        with Image.open(io.BytesIO(split.picture(number))) as stored:
            picture = Image.alpha_composite(Image.new("RGBA", stored.size, "white"), stored.convert("RGBA"))
        picture.thumbnail((size, size))
        return [picture.convert("RGB")]
