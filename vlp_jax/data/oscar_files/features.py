"""What the two kinds of feature file have in common."""

import abc
import functools
import os
from pathlib import Path

import numpy as np

from vlp_jax.data.index import Index, stamp
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError

GEOMETRY = 6  # A stored row ends with x1, y1, x2, y2, width and height.


class FeatureFile(abc.ABC):
    """Images are numbered from 0 in the file's order. The index is built on first use, and has `keys` and `counts`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def index(self) -> Index:
        return Index("oscar-features", stamp(self.path), self._build_index)

    @property
    @abc.abstractmethod
    def stored_width(self) -> int:
        """With the geometry."""

    def image_keys(self) -> list[str]:
        return [key.decode() for key in self.index["keys"].tolist()]

    def regions(self, image: int, most: int) -> Regions:
        count = min(most, int(self.index["counts"][image]))
        stored_RF = self._read(image, count) if count else np.zeros((0, self.stored_width), np.float32)
        if not np.isfinite(stored_RF).all():
            raise UserError(f"{self._place(image)}: the features include NaN or infinity. Extract them again.")
        return Regions(stored_RF[:, :-GEOMETRY], stored_RF[:, -GEOMETRY:-2], sizes_R2=stored_RF[:, -2:])

    def _bytes(self, start: int, size: int) -> bytes:
        """Opens the file each time, which costs little beside the read and leaves nothing to keep from a pickle."""
        with self.path.open("rb", buffering=0) as file:
            data = os.pread(file.fileno(), size, start)
        if len(data) < size:
            raise UserError(f"{self.path} has become shorter since it was opened. Restore it, and start again.")
        return data

    @abc.abstractmethod
    def _build_index(self) -> dict[str, np.ndarray]: ...

    @abc.abstractmethod
    def _read(self, image: int, count: int) -> np.ndarray:
        """The first `count` stored rows, as float32."""

    @abc.abstractmethod
    def _place(self, image: int) -> str:
        """For messages."""
