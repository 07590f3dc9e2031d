"""A caller's inputs in batches of few shapes.

JAX compiles a program for each shape. Training fixes its shapes from the data, but a caller's inputs may have any
size, so every predictor rounds lengths and counts up with `Buckets`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.packing import PackShape, Rows
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError
from vlp_jax.regiontext.packs import View
from vlp_jax.regiontext.tasks import PairTask

_SHARED_ROW = 128  # slots
_PACK_SLOTS = 1024


class Buckets:
    """The few sizes that one dimension of a batch may have, so that most calls compile nothing."""

    def __init__(self, *sizes: int, largest: int) -> None:
        self._sizes = [*(size for size in sizes if size < largest), largest]

    @classmethod
    def doubling(cls, smallest: int = 1, *, largest: int = 2**30) -> Self:
        """Return buckets of which each is twice the one before."""
        return cls(*(smallest << power for power in range(largest.bit_length())), largest=largest)

    def fit(self, size: int) -> int:
        """Return the smallest bucket that holds `size`, or else the largest: more examples take several batches."""
        return next((bucket for bucket in self._sizes if bucket >= size), self._sizes[-1])

    def group(self, sizes: Iterable[int]) -> list[np.ndarray]:
        """Return the numbers of the examples in each bucket, so that one long example need not slow the others."""
        bucket_N = np.array([self.fit(size) for size in sizes])
        return [np.flatnonzero(bucket_N == bucket) for bucket in np.unique(bucket_N)]

    def up_to(self, size: int) -> list[int]:
        """Return the buckets that `fit` can give for `size` or less."""
        return [bucket for bucket in self._sizes if bucket <= self.fit(size)]


_ROW_LENGTHS = Buckets.doubling(16)


def bucketed_shape(task: PairTask) -> PackShape:
    """Return the shape for a caller's task: room for a single example, and otherwise a full pack."""
    sequences = task.choose(np.zeros(1, int), np.random.default_rng(0))[0].size  # of an example
    longest = {name: _ROW_LENGTHS.fit(length) for name, length in task.longest().items()}
    length = max(longest[stream] for stream in task.view.streams)
    rows = _rows(length, sequences, single=len(task) == 1)
    padded = {name: longest[name] for name in ("tokens", "region_count") if task.view.padded}
    return _shape(task.view, rows, sequences, padded)


def bucketed_shapes(view: View, longest: int, *, single: bool) -> list[PackShape]:
    """Return all that `bucketed_shape` can give, for an unpadded view whose pairs have up to `longest` slots."""
    choices = [_rows(length, 1, single=single) for length in _ROW_LENGTHS.up_to(longest)]
    return [_shape(view, rows, 1, {}) for rows in dict.fromkeys(choices)]


def _rows(length: int, sequences: int, *, single: bool) -> Rows:
    """Return the rows of a pack. Short examples share a row, so a full pack needs no shape for each length."""
    if single:
        return Rows(sequences, length)
    length = max(length, _SHARED_ROW)
    return Rows(sequences * max(1, _PACK_SLOTS // (sequences * length)), length)


def _shape(view: View, rows: Rows, sequences: int, padded: dict[str, int]) -> PackShape:
    return PackShape(rows.slots // (8 * sequences), dict.fromkeys(view.streams, rows), longest=padded)


@dataclasses.dataclass(frozen=True)
class TaggedRegions(Regions):
    """An image's regions with the word pieces of its tags, as a data set keeps them."""

    tag_pieces: Sequence[int] = ()

    @classmethod
    def of(cls, regions: Regions, tag_pieces: Iterable[int]) -> Self:
        return cls(regions.features_RD, regions.boxes_R4, sizes_R2=regions.sizes_R2, tag_pieces=list(tag_pieces))


class InMemoryPairs(Pairs):
    """A caller's texts and images as a split, in which caption i goes with image i. Either list may be empty."""

    fingerprint = ""

    def __init__(self, pieces: Sequence[Sequence[int]] = (), regions: Sequence[Regions] = ()) -> None:
        self._pieces = pieces
        self._regions = regions

    @classmethod
    def broadcast(cls, pieces: Sequence[Sequence[int]], regions: Sequence[Regions]) -> Self:
        """Pair each text with the image at its place. A list of one goes with all of the other list."""
        if len(pieces) == 1:
            pieces = [pieces[0]] * len(regions)
        elif len(regions) == 1:
            regions = [regions[0]] * len(pieces)
        elif len(pieces) != len(regions):
            raise UserError(f"There are {len(pieces)} texts and {len(regions)} images. Give as many of each, or one.")
        return cls(pieces, regions)

    @functools.cached_property
    def caption_images(self) -> np.ndarray:
        return np.arange(len(self._pieces))

    @functools.cached_property
    def caption_lengths(self) -> np.ndarray:
        return np.array([len(pieces) for pieces in self._pieces], int)

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        return np.array([len(regions) for regions in self._regions], int)

    @functools.cached_property
    def tag_lengths(self) -> np.ndarray:
        return np.array([len(self.tags(image)) for image in range(len(self._regions))], int)

    def tags(self, image: int) -> np.ndarray:
        regions = self._regions[image]
        return np.array(regions.tag_pieces if isinstance(regions, TaggedRegions) else (), np.int32)

    def pieces(self, caption: int) -> np.ndarray:
        return np.array(self._pieces[caption], np.int32)

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._regions[image]

    def image_names(self) -> list[str]:
        return [str(number) for number in range(len(self._regions))]

    def captions(self) -> Iterator[tuple[str, str]]:
        return ((str(number), " ".join(map(str, pieces))) for number, pieces in enumerate(self._pieces))
