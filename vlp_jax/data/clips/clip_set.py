"""What every data set of clips offers, and how a prepared one stores them."""

import abc
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.clips.frames import Frames, decode_pixels, spread_frames
from vlp_jax.data.store import Dataset, Split, StoredExample, require_known_split
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError

_TEXTS_AT_ONCE = 8192


class Clips(abc.ABC):
    """The clips and captions of one split, each numbered from 0. It is pickled to worker processes."""

    fingerprint: str
    _index: CachedArrays

    def __len__(self) -> int:
        return len(self.entity_sizes)

    @property
    def caption_clips(self) -> np.ndarray:
        """The number of each caption's clip, ascending."""
        return self._index["caption_clips"]

    @property
    def entity_sizes(self) -> np.ndarray:
        """Each clip's `Frames.entity_size`, or NaN where that is not known."""
        return self._index["entity_sizes"]

    @property
    @abc.abstractmethod
    def seconds(self) -> float:
        """The length of a typical clip."""

    @abc.abstractmethod
    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> CachedArrays:
        """Return the captions' tokens as "ids", which has a row for each caption and is as wide as the longest."""

    @abc.abstractmethod
    def frames(self, clip: int, count: int) -> np.ndarray:
        """Return evenly spaced frames of a clip, as uint8 RGB of the shape [count, height, width, 3]."""

    @abc.abstractmethod
    def names(self) -> Iterator[str]: ...

    @abc.abstractmethod
    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        """Yield the captions. Those that are stored as tokens need the tokeniser."""


class ClipSet(abc.ABC):
    """A data set of clips, however it is stored."""

    root: Path
    splits: list[str]
    size: tuple[int, int]  # a frame's height and width
    frames: int  # that a model should read, unless it is told otherwise
    videos: Path | None = None  # the folder of the video files, if it is known
    has_texts: bool = True  # False if the captions are stored as CLIP's tokens

    def split(self, name: str) -> Clips:
        require_known_split(self.root, name, self.splits)
        return self._split(name)

    def require_size(self, size: tuple[int, int], reader: str) -> None:
        """Refuse frames of another size than the one that the model `reader` takes."""
        if self.size != size:
            raise UserError(
                f"{self.root} has frames of {self.size[0]} x {self.size[1]}, but {reader} reads {size[0]} x {size[1]}. "
                f"Prepare the clips with --frame-size {size[0]}x{size[1]}."
            )

    @abc.abstractmethod
    def _split(self, name: str) -> Clips: ...


def stored_clip(name: str, frames: Frames, captions: Mapping[str, str]) -> StoredExample:
    """Return what a data set keeps of a clip. The first of its details is the format's place for posts."""
    return StoredExample(name, frames, captions, details=[(), frames.seconds, frames.entity_size])


class PreparedClipSet(ClipSet):
    """A data set of clips that `vlp-jax prepare` wrote."""

    def __init__(self, dataset: Dataset) -> None:
        settings = dataset.features.settings
        self._dataset = dataset
        self.root = dataset.root
        self.splits = list(dataset.splits)
        self.videos = dataset.pictures
        self.size = (settings["height"], settings["width"])
        self.frames = settings["frames"]

    def _split(self, name: str) -> Clips:
        return _PreparedClips(self._dataset.split(name))


class _PreparedClips(Clips):
    def __init__(self, split: Split) -> None:
        self._split = split
        self.fingerprint = split.fingerprint
        self._index = CachedArrays("clips", self.fingerprint, self._build_index)

    @property
    def seconds(self) -> float:
        return round(float(np.median(self._index["seconds"])), 3)

    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> CachedArrays:
        if tokenizer is None:
            raise UserError("The model comes without a tokeniser. Name CLIP's with --config.tokenizer.")

        def encoded() -> dict[str, np.ndarray]:
            ids_NL = np.zeros((self._split.caption_count, positions), np.int32)
            texts = self.texts(tokenizer)
            row = itertools.count()
            while batch := list(itertools.islice(texts, _TEXTS_AT_ONCE)):
                for ids in tokenizer.encode(batch, positions):
                    ids_NL[next(row), : len(ids)] = ids
            return {"ids": ids_NL[:, : ids_NL.argmax(1).max() + 1]}  # The token that ends a text has the highest id.

        return CachedArrays("clip-tokens", (self.fingerprint, tokenizer.fingerprint, positions), encoded)

    def frames(self, clip: int, count: int) -> np.ndarray:
        pixels_THWC = decode_pixels(self._split.payload(clip))
        return pixels_THWC[spread_frames(len(pixels_THWC), count)]

    def names(self) -> Iterator[str]:
        return (listing.name for listing in self._split.listings())

    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        return (text for _, text in self._split.captions())

    def _build_index(self) -> dict[str, np.ndarray]:
        rows = []
        for listing in self._split.listings():
            _, length, entity_size = listing.details
            rows.append((len(listing.captions), length, entity_size))
        counts, seconds, sizes = np.array(rows, np.float32).T
        clips = np.repeat(np.arange(len(rows), dtype=np.int32), counts.astype(int))
        return {"caption_clips": clips, "seconds": seconds, "entity_sizes": sizes}
