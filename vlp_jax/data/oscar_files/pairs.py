"""One split of any of Oscar's layouts: its texts are kept in an index, and its features are read in place."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from vlp_jax.data.cached import CachedArrays, digest, evenly_spaced, stamp
from vlp_jax.data.captions.pairs import TextPairs
from vlp_jax.data.oscar_files.columns import TextColumn, stored_texts
from vlp_jax.data.oscar_files.features import FeatureFile
from vlp_jax.data.regions import Regions
from vlp_jax.data.tokenizers.base import TextTokenizer


@dataclasses.dataclass(frozen=True)
class SplitContents:
    """All that a split's files of text say. The first three fields go by image, and the next three by caption."""

    names: TextColumn | Iterable[str]
    tags: TextColumn | Iterable[str]
    feature_rows: Sequence[int] | np.ndarray  # each image's number in the feature file
    caption_ids: TextColumn | Iterable[str]
    captions: TextColumn | Iterable[str]
    caption_images: Sequence[int] | np.ndarray
    more: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # what only one layout has, for its index


class SplitFiles(abc.ABC):
    """The files of one split, in any layout."""

    features: FeatureFile
    text_files: list[Path]  # all the files that `read` depends on, besides the features
    options: object = None  # all else that it depends on

    @abc.abstractmethod
    def read(self) -> SplitContents:
        """Read the files of text, and check them against each other and against the features' keys."""

    @abc.abstractmethod
    def check_ends(self) -> None:
        """Refuse a file of texts that was cut off, if that is quick to tell."""

    def pairs(self, tokenizer: TextTokenizer, max_regions: int) -> "OscarPairs":
        """Return the split as training reads it."""
        return OscarPairs(self, tokenizer, max_regions)

    def index(self) -> CachedArrays:
        """Return the split's contents as arrays, which are built once."""
        inputs = self.features.index.name, [stamp(path) for path in self.text_files], self.options
        return CachedArrays("oscar-split", inputs, self._build_index)

    def _build_index(self) -> dict[str, np.ndarray]:
        contents = self.read()
        rows = np.array(contents.feature_rows, np.int32)
        arrays = {
            "caption_images": np.array(contents.caption_images, np.int32),
            "region_counts": self.features.index["counts"][rows],
        }
        for name in ("names", "tags", "caption_ids", "captions"):
            texts = getattr(contents, name)
            column = texts if isinstance(texts, TextColumn) else TextColumn(texts)
            arrays |= column.arrays(name)
        arrays |= contents.more
        samples = [self.features.regions(int(rows[image]), most=1).features_RD for image in evenly_spaced(len(rows))]
        return arrays | {"feature_rows": rows, "digest": digest([*arrays.values(), *samples])}


class OscarPairs(TextPairs):
    """One split of Oscar's files, as training reads it."""

    def __init__(self, split: SplitFiles, tokenizer: TextTokenizer, max_regions: int) -> None:
        self._features = split.features
        super().__init__(split.index(), tokenizer, max_regions)
        self.fingerprint = self._index["digest"].item()
        self._spot_check()

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._features.regions(int(self._index["feature_rows"][image]), self._max_regions)

    def image_names(self) -> list[str]:
        return list(stored_texts(self._index, "names"))

    def captions(self) -> Iterator[tuple[str, str]]:
        return zip(stored_texts(self._index, "caption_ids"), stored_texts(self._index, "captions"), strict=True)

    def _tag_texts(self) -> Iterable[str]:
        return stored_texts(self._index, "tags")
