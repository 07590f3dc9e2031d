"""An image store: region features in LMDB, by the image's name."""

import enum
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.data.index import Index, among, stamp
from vlp_jax.data.regions import Regions, confident_count
from vlp_jax.data.uniter_db.database import AGAIN, Database, RecordError
from vlp_jax.data.uniter_db.records import decode_arrays
from vlp_jax.data.uniter_db.text_store import read_counts
from vlp_jax.data.uniter_db.variants import COMPRESSED, Rule
from vlp_jax.errors import UserError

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
    def _index(self) -> Index:
        """From the keys themselves: the record `__keys__` and the nbb file may list more than was written."""
        keys = (key for key in self._database.keys() if key != b"__keys__")  # noqa: SIM118 - not a dict
        return Index("images", stamp(self._database.file), lambda: {"names": np.array(list(keys), "S")})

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
