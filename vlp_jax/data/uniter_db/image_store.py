"""Image stores: the regions of each image, and which of them are used.

The originals keep one detector's output in several variants. The folder `all` is *untrimmed*, and has every box.
`feat_th0.2_max100_min10` is *trimmed* to the confident boxes, whose numbers are in the file nbb_th0.2_max100_min10.json
beside it. `feat_numbb36` has a fixed number. Each may be compressed.
"""

import dataclasses
import enum
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays, in_sorted, stamp
from vlp_jax.data.regions import Regions, confident_count, width_and_classes
from vlp_jax.data.uniter_db.database import COPY_AGAIN, Database, RecordError, decode_arrays
from vlp_jax.data.uniter_db.text_store import read_counts
from vlp_jax.errors import UserError

FIXED_COUNT = -1  # the conf_th by which the originals ask for the same number of boxes from every image
COMPRESSED = "_compressed"
_BY_THRESHOLD = re.compile(r"(?:feat|nbb)_th(\d+(?:\.\d+)?)_max(\d+)_min(\d+)(?:_compressed|\.json)?")
_BY_COUNT = re.compile(r"feat_numbb(\d+)(?:_compressed)?")
_WORTH_A_MESSAGE = 5000  # records to read


@dataclasses.dataclass(frozen=True)
class BoxRule:
    """The rule for how many of an image's first boxes are kept: as many as are above `conf_th`, within the bounds.

    The defaults are the originals'.
    """

    conf_th: float = 0.2
    max_bb: int = 100
    min_bb: int = 10

    @classmethod
    def fixed(cls, count: int) -> Self:
        return cls(FIXED_COUNT, count, count)

    @classmethod
    def named_by(cls, name: str) -> Self | None:
        """Return the rule in the name of a store or of an nbb file, if it has one."""
        if match := _BY_THRESHOLD.fullmatch(name):
            return cls(float(match[1]), int(match[2]), int(match[3]))
        if match := _BY_COUNT.fullmatch(name):
            return cls.fixed(int(match[1]))
        return None

    @property
    def is_fixed(self) -> bool:
        return self.conf_th == FIXED_COUNT

    def __str__(self) -> str:
        if self.is_fixed:
            return f"the first {self.max_bb} boxes"
        return f"{self.min_bb} to {self.max_bb} boxes, above {self.conf_th}"


@dataclasses.dataclass(frozen=True)
class BoxOptions:
    """The originals' options for choosing an image store. What is None is left to the stores that are there."""

    conf_th: float | None = None
    min_bb: int | None = None
    max_bb: int | None = None
    num_bb: int | None = None
    compressed_db: bool | None = None

    def rule(self, usual: BoxRule) -> BoxRule:
        """Return `usual`, changed as these options ask. As in the originals, a threshold makes `num_bb` idle."""
        if self.conf_th == FIXED_COUNT or (self.conf_th is None and self.num_bb):
            return BoxRule.fixed(self.num_bb or (usual.max_bb if usual.is_fixed else 36))
        bounds = {key: getattr(self, key) for key in ("conf_th", "min_bb", "max_bb") if getattr(self, key) is not None}
        return dataclasses.replace(BoxRule() if bounds and usual.is_fixed else usual, **bounds)

    def allows(self, name: str) -> bool:
        """Return whether the store of that name can serve. An untrimmed one serves any rule."""
        if self.compressed_db not in (None, name.endswith(COMPRESSED)):
            return False
        stated = BoxRule.named_by(name)
        return stated is None or self.rule(stated) == stated

    def __str__(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in vars(self).items() if value is not None)


class StoreVariant(enum.IntEnum):
    """The variants of an image store, in order of preference.

    A fixed count comes last because it gives other regions, which must be asked for.
    """

    TRIMMED = enum.auto()
    UNTRIMMED = enum.auto()
    TRIMMED_WITHOUT_COUNTS = enum.auto()
    FIXED = enum.auto()


class ImageStore:
    """One image store, read under one rule. Images are named by their keys, as bytes."""

    def __init__(self, folder: Path, rule: BoxRule) -> None:
        self.folder = folder
        self.rule = rule
        self._database = Database(folder)
        beside = (path for path in sorted(folder.parent.glob("nbb_*.json")) if BoxRule.named_by(path.name) == rule)
        self._counts_file = next(beside, None)
        self.variant = self._variant()

    @property
    def preference(self) -> tuple[StoreVariant, bool]:
        """The key by which stores that hold the same images are sorted, the best first."""
        return self.variant, self.folder.name.endswith(COMPRESSED)

    @property
    def stamp(self) -> object:
        """A value that changes when the store's files or its rule do."""
        counts_stamp = stamp(self._counts_file) if self._counts_file else None
        return stamp(self._database.file), counts_stamp, dataclasses.astuple(self.rule)

    def holds(self, names: np.ndarray) -> np.ndarray:
        return in_sorted(names, self._index["names"])

    def region_sizes(self) -> tuple[int, int]:
        """Return the width of the features and the number of classes, as the first image has them."""
        return width_and_classes(self.regions(self._index["names"][0], 1, class_probs=True))

    def regions(self, name: bytes, count: int, *, class_probs: bool) -> Regions:
        """Return the first `count` regions of an image, which must have so many."""
        regions = self._database.read(name, lambda record: _decode_regions(record, count, class_probs))
        if len(regions) != count:
            raise UserError(
                f"{self._counts_file or self.folder} gives {name.decode()} {count} regions, "
                f"but {self.folder} holds {len(regions)}. {COPY_AGAIN}"
            )
        return regions

    def region_counts(self, names: Sequence[bytes]) -> np.ndarray:
        """Return how many regions the rule keeps of each image: from the nbb file, or else by reading them."""
        if self.variant is StoreVariant.TRIMMED_WITHOUT_COUNTS:
            expected = f"nbb{self.folder.name.removeprefix('feat').removesuffix(COMPRESSED)}.json"
            raise UserError(f"{self.folder.with_name(expected)} is missing. Copy it there: {self.folder} needs it.")
        if self._counts_file is None:
            return self._count_by_reading(names)
        counts = read_counts(self._counts_file, least=1)
        try:
            return np.fromiter((counts[name.decode()] for name in names), np.int32)
        except KeyError as error:
            raise UserError(f"{self._counts_file} lacks the image {error.args[0]}. {COPY_AGAIN}") from error

    def _variant(self) -> StoreVariant:
        if BoxRule.named_by(self.folder.name) is None:
            return StoreVariant.UNTRIMMED
        if self.rule.is_fixed:
            return StoreVariant.FIXED
        return StoreVariant.TRIMMED if self._counts_file else StoreVariant.TRIMMED_WITHOUT_COUNTS

    @functools.cached_property
    def _index(self) -> CachedArrays:
        """The images' names, from the keys: the record `__keys__` and the nbb file may list more than was written."""
        keys = (key for key in self._database.keys() if key != b"__keys__")  # noqa: SIM118 - not a dict
        return CachedArrays("images", stamp(self._database.file), lambda: {"names": np.array(list(keys), "S")})

    def _count_by_reading(self, names: Sequence[bytes]) -> np.ndarray:
        if len(names) < _WORTH_A_MESSAGE:
            return np.array([self._database.read(name, self._count) for name in names], np.int32)
        log.info("%s has no nbb file, so %d images are read to count their regions, once.", self.folder, len(names))
        counts = np.zeros(len(names), np.int32)
        with console.progress("Counting", len(names)) as update:
            for number, name in enumerate(names):
                counts[number] = self._database.read(name, self._count)
                update(number + 1, "")
        return counts

    def _count(self, record: memoryview) -> int:
        name = "norm_bb" if self.rule.is_fixed else "conf"
        rows = decode_arrays(record, [name], rows=None).get(name)
        if rows is None or not len(rows):
            raise RecordError(f"it has no {name}")
        return max(1, confident_count(rows, self.rule.conf_th, self.rule.min_bb, self.rule.max_bb))


def _decode_regions(record: memoryview, count: int, class_probs: bool) -> Regions:
    required = ["features", "norm_bb"]
    arrays = decode_arrays(record, [*required, "soft_labels"] if class_probs else required, count)
    for name in required:
        if name not in arrays:
            raise RecordError(f"it has no {name}")
    features_RD, boxes_R6 = arrays["features"], arrays["norm_bb"]
    if boxes_R6.shape[1:] != (6,) or any(array.ndim != 2 or len(array) != len(boxes_R6) for array in arrays.values()):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise RecordError(f"its shapes do not fit: {shapes}")
    boxes_R6 = boxes_R6.astype(np.float32)
    return Regions(features_RD, boxes_R6[:, :4], arrays.get("soft_labels"), sizes_R2=boxes_R6[:, 4:])


def open_image_stores(folders: Sequence[Path], options: BoxOptions) -> list[ImageStore]:
    """Open those of the stores that the options allow.

    An untrimmed store follows the rule of the trimmed stores and nbb files around it, if they have just one.
    """
    names = [path.name for folder in folders for path in (folder, *folder.parent.glob("nbb_*.json"))]
    around = {rule for rule in map(BoxRule.named_by, names) if rule and not rule.is_fixed}
    usual = around.pop() if len(around) == 1 else BoxRule()
    allowed = [folder for folder in folders if options.allows(folder.name)]
    return [ImageStore(folder, BoxRule.named_by(folder.name) or options.rule(usual)) for folder in allowed]


def choose_image_stores(names: np.ndarray, candidates: Sequence[ImageStore]) -> tuple[list[ImageStore], list[str]]:
    """Return the preferred stores that hold images of these names, and a sentence for each doubt about that choice."""
    chosen: list[ImageStore] = []
    doubts = []
    owners = np.full(len(names), -1, np.int32)  # for each image, its store's place in `chosen`
    holdings = [(store, store.holds(names)) for store in candidates]
    for store, is_held in sorted(holdings, key=lambda holding: (holding[0].preference, -holding[1].sum())):
        is_contested = is_held & (owners >= 0)
        if is_contested.any():
            image = is_contested.argmax()
            name, rival = names[image], chosen[owners[image]]
            difference = _difference(rival, store, name)
            if difference:
                doubts.append(f"{rival.folder} and {store.folder} both hold {name.decode()}, with {difference}.")
            if difference or rival.rule != store.rule:
                continue
        is_new = is_held & (owners < 0)
        if is_new.any():
            owners[is_new] = len(chosen)
            chosen.append(store)
    return chosen, doubts


def _difference(store: ImageStore, other: ImageStore, name: bytes) -> str | None:
    """Say how two stores of an image differ, or return None if they are variants, which begin with the same region."""

    def first_features(of: ImageStore) -> np.ndarray:
        return of.regions(name, 1, class_probs=False).features_RD.astype(np.float16)

    if not np.array_equal(first_features(store), first_features(other), equal_nan=True):
        return "different features"
    return "different boxes kept" if store.variant == other.variant and store.rule != other.rule else None
