"""What the name of an image store's folder says, and which of an image's boxes are used."""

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
from vlp_jax.data.cached import CachedArrays, among, stamp
from vlp_jax.data.regions import Regions, confident_count
from vlp_jax.data.uniter_db.database import AGAIN, Database, RecordError, decode_arrays
from vlp_jax.data.uniter_db.text_store import read_counts
from vlp_jax.errors import UserError

FIXED_COUNT = -1  # the conf_th by which the originals ask for the same number of boxes from every image
COMPRESSED = "_compressed"
_BY_THRESHOLD = re.compile(r"(?:feat|nbb)_th(\d+(?:\.\d+)?)_max(\d+)_min(\d+)(?:_compressed|\.json)?")
_BY_COUNT = re.compile(r"feat_numbb(\d+)(?:_compressed)?")


@dataclasses.dataclass(frozen=True)
class Rule:
    """The first boxes are kept: as many as are above `conf_th`, within the bounds. The defaults are the originals'."""

    conf_th: float = 0.2
    max_bb: int = 100
    min_bb: int = 10

    @classmethod
    def fixed(cls, count: int) -> Self:
        return cls(FIXED_COUNT, count, count)

    @classmethod
    def named_by(cls, name: str) -> Self | None:
        """The rule in the name of a store or of an nbb file."""
        if match := _BY_THRESHOLD.fullmatch(name):
            return cls(float(match[1]), int(match[2]), int(match[3]))
        return cls.fixed(int(match[1])) if (match := _BY_COUNT.fullmatch(name)) else None

    @property
    def is_fixed(self) -> bool:
        return self.conf_th == FIXED_COUNT

    def __str__(self) -> str:
        if self.is_fixed:
            return f"the first {self.max_bb} boxes"
        return f"{self.min_bb} to {self.max_bb} boxes, above {self.conf_th}"


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The originals' options of these names. What is None is left to the stores that are there."""

    conf_th: float | None = None
    min_bb: int | None = None
    max_bb: int | None = None
    num_bb: int | None = None
    compressed_db: bool | None = None

    def rule(self, usual: Rule) -> Rule:
        """`usual`, changed as far as these options ask. As in the originals, a threshold makes `num_bb` idle."""
        bounds = {key: value for key in ("conf_th", "min_bb", "max_bb") if (value := getattr(self, key)) is not None}
        if self.conf_th == FIXED_COUNT or (self.conf_th is None and self.num_bb):
            return Rule.fixed(self.num_bb or (usual.max_bb if usual.is_fixed else 36))
        return dataclasses.replace(Rule() if bounds and usual.is_fixed else usual, **bounds)

    def allows(self, name: str) -> bool:
        """Whether the store of that name can serve. An untrimmed one serves any rule."""
        stated = Rule.named_by(name)
        return self.compressed_db in (None, name.endswith(COMPRESSED)) and (not stated or self.rule(stated) == stated)

    def __str__(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in vars(self).items() if value is not None)


_WORTH_A_MESSAGE = 5000  # records to read


class Form(enum.IntEnum):
    """In order of preference. A fixed count comes last because it gives other regions, which must be asked for."""

    TRIMMED = enum.auto()
    UNTRIMMED = enum.auto()
    TRIMMED_WITHOUT_COUNTS = enum.auto()
    FIXED = enum.auto()


class ImageStore:
    def __init__(self, folder: Path, rule: Rule) -> None:
        self.folder, self.rule = folder, rule
        self._database = Database(folder)
        beside = (path for path in sorted(folder.parent.glob("nbb_*.json")) if Rule.named_by(path.name) == rule)
        self._counts_file = next(beside, None)
        self.form = self._form()

    @property
    def preference(self) -> tuple[Form, bool]:
        """Lower is better."""
        return self.form, self.folder.name.endswith(COMPRESSED)

    @property
    def stamp(self) -> object:
        return stamp(self._database.file), self._counts_file and stamp(self._counts_file), self.rule

    def holds(self, names: np.ndarray) -> np.ndarray:
        return among(names, self._index["names"])

    def sample(self) -> Regions:
        """One region, which shows the width and the number of classes."""
        return self.regions(self._index["names"][0], 1, class_probs=True)

    def regions(self, name: bytes, count: int, class_probs: bool) -> Regions:
        regions = self._database.read(name, lambda record: _decode_regions(record, count, class_probs))
        if len(regions) != count:
            raise UserError(
                f"{self._counts_file or self.folder} gives {name.decode()} {count} regions, "
                f"but {self.folder} holds {len(regions)}. {AGAIN}"
            )
        return regions

    def region_counts(self, names: Sequence[bytes]) -> np.ndarray:
        if self.form is Form.TRIMMED_WITHOUT_COUNTS:
            expected = f"nbb{self.folder.name.removeprefix('feat').removesuffix(COMPRESSED)}.json"
            raise UserError(f"{self.folder.with_name(expected)} is missing. Copy it there: {self.folder} needs it.")
        if self._counts_file is None:
            return self._count_by_reading(names)
        counts = read_counts(self._counts_file, least=1)
        try:
            return np.fromiter((counts[name.decode()] for name in names), np.int32)
        except KeyError as error:
            raise UserError(f"{self._counts_file} lacks the image {error.args[0]}. {AGAIN}") from error

    def _form(self) -> Form:
        if Rule.named_by(self.folder.name) is None:
            return Form.UNTRIMMED
        if self.rule.is_fixed:
            return Form.FIXED
        return Form.TRIMMED if self._counts_file else Form.TRIMMED_WITHOUT_COUNTS

    @functools.cached_property
    def _index(self) -> CachedArrays:
        """From the keys themselves: the record `__keys__` and the nbb file may list more than was written."""
        keys = (key for key in self._database.keys() if key != b"__keys__")  # noqa: SIM118 - not a dict
        return CachedArrays("images", stamp(self._database.file), lambda: {"names": np.array(list(keys), "S")})

    def _count_by_reading(self, names: Sequence[bytes]) -> np.ndarray:
        counts = (self._database.read(name, self._count) for name in names)
        if len(names) < _WORTH_A_MESSAGE:
            return np.fromiter(counts, np.int32)
        log.info("%s has no nbb file, so %d images are read to count their regions, once.", self.folder, len(names))
        found = np.zeros(len(names), np.int32)
        with console.progress("Counting", len(names)) as update:
            for number, count in enumerate(counts):
                found[number] = count
                update(number + 1, "")
        return found

    def _count(self, record: memoryview) -> int:
        name = "norm_bb" if self.rule.is_fixed else "conf"
        rows = decode_arrays(record, [name], None).get(name)
        if rows is None or not len(rows):
            raise RecordError(f"it has no {name}")
        return max(1, confident_count(rows, self.rule.conf_th, self.rule.min_bb, self.rule.max_bb))


def _decode_regions(record: memoryview, count: int, class_probs: bool) -> Regions:
    arrays = decode_arrays(record, ["features", "norm_bb", *(["soft_labels"] if class_probs else [])], count)
    if lacking := [name for name in ("features", "norm_bb") if name not in arrays]:
        raise RecordError(f"it has no {lacking[0]}")
    features_RD, boxes_R6 = arrays["features"], arrays["norm_bb"]
    if boxes_R6.shape[1:] != (6,) or any(a.ndim != 2 or len(a) != len(boxes_R6) for a in arrays.values()):
        raise RecordError(f"its shapes do not fit: {', '.join(f'{n} {list(a.shape)}' for n, a in arrays.items())}")
    boxes_R6 = boxes_R6.astype(np.float32)
    return Regions(features_RD, boxes_R6[:, :4], arrays.get("soft_labels"), sizes_R2=boxes_R6[:, 4:])
