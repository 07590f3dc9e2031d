"""Texts and images that a caller hands over, as a task whose packs come in few shapes."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.planning import PackShape, Rows
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError
from vlp_jax.inference.predictor import power_of_two
from vlp_jax.regiontext.tasks import PairTask

_SHORTEST_ROW, _PACK_SLOTS = 16, 1024


@dataclasses.dataclass(frozen=True)
class StoredRegions(Regions):
    """With the word pieces of the image's tags, as a data set keeps them."""

    tag_pieces: Sequence[int] = ()

    @classmethod
    def of(cls, regions: Regions, tag_pieces: Iterable[int]) -> "StoredRegions":
        return cls(regions.features_RD, regions.boxes_R4, sizes_R2=regions.sizes_R2, tag_pieces=list(tag_pieces))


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

    @functools.cached_property
    def tag_lengths(self) -> np.ndarray:
        return np.array([len(self.tags(image)) for image in range(len(self._regions))], int)

    def tags(self, image: int) -> np.ndarray:
        regions = self._regions[image]
        return np.array(regions.tag_pieces if isinstance(regions, StoredRegions) else (), np.int32)

    def pieces(self, caption: int) -> np.ndarray:
        return np.array(self._pieces[caption], np.int32)

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        return self._regions[image]

    def image_names(self) -> list[str]:
        return [str(number) for number in range(len(self._regions))]

    def captions(self) -> Iterator[tuple[str, str]]:
        return ((str(number), " ".join(map(str, pieces))) for number, pieces in enumerate(self._pieces))


def paired(pieces: Sequence[Sequence[int]], regions: Sequence[Regions]) -> GivenPairs:
    """A list of one goes with all of the other list."""
    if len(pieces) != len(regions) and 1 not in (len(pieces), len(regions)):
        raise UserError(f"There are {len(pieces)} texts and {len(regions)} images. Give as many of each, or one.")
    return GivenPairs(
        [*pieces] * (len(regions) if len(pieces) == 1 else 1), [*regions] * (len(pieces) if len(regions) == 1 else 1)
    )


def with_usual_shape(task: PairTask) -> PairTask:
    """A row is a power of two long, and there is one or a full pack of them, so most calls compile nothing."""
    (stream,) = task.view.streams
    length = max(_SHORTEST_ROW, power_of_two(task.longest()[stream]))
    rows = Rows(1 if len(task) == 1 else max(1, _PACK_SLOTS // length), length)
    task.shape = PackShape(rows.slots // 8, {stream: rows})
    return task
