"""One split's captions and images, with the lengths that planning needs."""

import abc
import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from vlp_jax import files
from vlp_jax.data.regions import Regions
from vlp_jax.data.store import Split
from vlp_jax.data.tokenizer import WordPiece

_COLUMNS = {"pieces": np.int32, "piece_starts": np.int64, "caption_images": np.int32, "region_counts": np.int32}


class Pairs(abc.ABC):
    """Captions and images are numbered from 0. A pickled copy carries neither the arrays nor an open file."""

    fingerprint: str  # changes when the data does, and not when it is moved

    @property
    @abc.abstractmethod
    def caption_images(self) -> np.ndarray:
        """The number of each caption's image."""

    @property
    @abc.abstractmethod
    def caption_lengths(self) -> np.ndarray:
        """In word pieces, without [CLS] and [SEP]."""

    @property
    @abc.abstractmethod
    def region_counts(self) -> np.ndarray:
        """For each image, the length of what `regions` returns."""

    @abc.abstractmethod
    def pieces(self, caption: int) -> np.ndarray: ...

    @abc.abstractmethod
    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        """Without `class_probs`, a reader may leave those out if that saves work."""

    @abc.abstractmethod
    def image_names(self) -> list[str]: ...

    @abc.abstractmethod
    def captions(self) -> Iterator[tuple[str, str]]:
        """Each caption's id and text, in order."""


class PreparedPairs(Pairs):
    """Captions are tokenised once per tokeniser, into a memory-mapped index in the cache folder."""

    def __init__(self, split: Split, tokenizer: WordPiece, max_regions: int) -> None:
        self._split, self._max_regions = split, max_regions
        self.fingerprint = split.fingerprint
        self._index = files.cache_dir("index") / f"pairs-1-{split.fingerprint[:24]}-{tokenizer.fingerprint[:24]}"
        with filelock.FileLock(f"{self._index}.lock"):
            if not self._index.exists():
                _build_index(split, tokenizer, self._index)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the arrays behind: a worker maps the index itself."""
        return {name: getattr(self, name) for name in ("_split", "_max_regions", "_index", "fingerprint")}

    @functools.cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        return {name: _map(self._index / name, dtype) for name, dtype in _COLUMNS.items()}

    @property
    def caption_images(self) -> np.ndarray:
        return self._columns["caption_images"]

    @functools.cached_property
    def caption_lengths(self) -> np.ndarray:
        return np.diff(self._columns["piece_starts"]).astype(np.int32)

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        return np.minimum(self._columns["region_counts"], self._max_regions)

    def pieces(self, caption: int) -> np.ndarray:
        start, end = self._columns["piece_starts"][caption : caption + 2]
        return self._columns["pieces"][start:end]

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._split.regions(image).first(self._max_regions)

    def image_names(self) -> list[str]:
        return [listing.name for listings in self._split.listings() for listing in listings]

    def captions(self) -> Iterator[tuple[str, str]]:
        return self._split.captions()


def _map(path: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.zeros(0, dtype)


def _build_index(split: Split, tokenizer: WordPiece, target: Path) -> None:
    encode = tokenizer.encoder()
    with files.staged(target) as draft, contextlib.ExitStack() as stack:
        draft.mkdir()
        columns = {name: stack.enter_context((draft / name).open("wb")) for name in _COLUMNS}

        def append(name: str, values: Any) -> None:
            columns[name].write(np.asarray(values, _COLUMNS[name]).tobytes())

        append("piece_starts", [0])
        images = pieces = 0
        for listings in split.listings():
            encoded = encode([text for listing in listings for text in listing.captions.values()])
            lengths = [len(caption) for caption in encoded]
            append("pieces", list(itertools.chain.from_iterable(encoded)))
            append("piece_starts", pieces + np.cumsum(lengths))
            append("caption_images", images + np.repeat(np.arange(len(listings)), [len(x.captions) for x in listings]))
            append("region_counts", [listing.region_count for listing in listings])
            images, pieces = images + len(listings), pieces + sum(lengths)
