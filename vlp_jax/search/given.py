"""Texts and images that a caller hands over, as a task whose packs come in few shapes."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from vlp_jax.data.pairs import Pairs
from vlp_jax.data.planning import PackShape, Rows
from vlp_jax.data.regions import Regions
from vlp_jax.imagetext.tasks import PairTask

_SHORTEST_ROW, _PACK_SLOTS = 16, 1024


class GivenPairs(Pairs):
    """Caption i goes with image i. Either list may be empty."""

    fingerprint = ""

    def __init__(self, pieces: Sequence[Sequence[int]] = (), regions: Sequence[Regions] = ()) -> None:
        self._pieces, self._regions = pieces, regions

    @functools.cached_property
    def caption_images(self) -> np.ndarray:
        return np.arange(len(self._pieces))

    @functools.cached_property
    def caption_lengths(self) -> np.ndarray:
        return np.array([len(pieces) for pieces in self._pieces], int)

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        return np.array([len(regions) for regions in self._regions], int)

    def pieces(self, caption: int) -> np.ndarray:
        return np.array(self._pieces[caption], np.int32)

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._regions[image]

    def image_names(self) -> list[str]:
        return [str(number) for number in range(len(self._regions))]

    def captions(self) -> Iterator[tuple[str, str]]:
        return ((str(number), " ".join(map(str, pieces))) for number, pieces in enumerate(self._pieces))


def with_usual_shape(task: PairTask) -> PairTask:
    """A row is a power of two long, and there is one or a full pack of them, so most calls compile nothing."""
    (stream,) = task.view.streams
    length = max(_SHORTEST_ROW, 1 << (task.longest()[stream] - 1).bit_length())
    rows = Rows(1 if len(task) == 1 else max(1, _PACK_SLOTS // length), length)
    task.shape = PackShape(rows.slots // 8, {stream: rows})
    return task
