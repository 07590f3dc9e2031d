"""Tables that are too large for the memory and slow to compute, kept in the cache folder and read a row at a time."""

import contextlib
import hashlib
import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from vlp_jax import console, files
from vlp_jax.errors import UserError
from vlp_jax.iterators import batched

_ELSEWHERE = "Free some space there, or set VLP_JAX_CACHE to a folder on another disk"


class CachedRows:
    """A table of `count` rows of one shape, in a file without a header.

    `inputs` is everything that decides the rows. A table is filled once, and an interrupted filling goes on where it
    stopped. Rows are read and not mapped, so that a process's memory does not grow with the table.
    """

    def __init__(self, kind: str, inputs: object, count: int, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self._count = count
        self._shape = shape
        self._dtype = np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self._dtype.itemsize
        key = hashlib.sha256(repr((inputs, count, shape, self._dtype.name)).encode()).hexdigest()[:32]
        self.path = files.cache_dir(kind) / f"{key}.rows"
        self._draft = self.path.with_suffix(".partial")

    def __len__(self) -> int:
        return self._count

    @property
    def missing_bytes(self) -> int:
        """How much is still to be written."""
        return 0 if self._is_whole() else self._count * self._row_bytes - _size(self._draft)

    def fill(self, rows_from: Callable[[int], Iterable[np.ndarray]], batch: int) -> None:
        """Write what is missing. `rows_from(first)` yields batches of the rows from that number on.

        `first` is a multiple of `batch`, so that a row is computed in the same batch with or without an interruption.
        """
        with files.locked(self.path.with_suffix(".lock")):
            if self._is_whole():
                return
            first = _size(self._draft) // self._row_bytes // batch * batch
            with self._explained(), self._draft.open("ab") as file:
                file.truncate(first * self._row_bytes)
                for rows in rows_from(first):
                    file.write(rows.astype(self._dtype).tobytes())
            files.flush(self._draft)
            self._draft.replace(self.path)

    def fill_by_row(
        self, rows_from: Callable[[int], Iterable[np.ndarray]], batch: int, activity: str, noun: str
    ) -> None:
        """Do as `fill` does, from a function that yields single rows, and show the progress."""

        def batches_from(first: int) -> Iterator[np.ndarray]:
            with console.counting(activity, len(self), noun, first) as tick:
                for rows in batched(rows_from(first), batch):
                    yield np.stack(rows)
                    tick(len(rows))

        self.fill(batches_from, batch)

    def read(self, numbers: np.ndarray, capacity: int) -> np.ndarray:
        """Return these rows, followed by rows of zeros up to `capacity`."""
        rows_NB = np.zeros((capacity, self._row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                for row_B, number in zip(rows_NB, numbers.tolist(), strict=False):
                    file.seek(number * self._row_bytes)
                    if file.readinto(row_B.data) != self._row_bytes:
                        raise EOFError
        except (FileNotFoundError, EOFError) as error:
            raise UserError(
                f"{self.path} was deleted or cut short. Run the command again, which rebuilds it."
            ) from error
        return rows_NB.view(self._dtype).reshape(capacity, *self._shape)

    def _is_whole(self) -> bool:
        return _size(self.path) == self._count * self._row_bytes

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write to the cache folder {self.path.parent}: {error.strerror}. {_ELSEWHERE}."
            ) from error


def require_room(tables: Iterable[CachedRows], otherwise: str) -> int:
    """Return how many bytes the tables still need, and refuse a disk without that room. `otherwise` is a remedy."""
    tables = list(tables)
    needed = sum(table.missing_bytes for table in tables)
    folder = tables[0].path.parent
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The cache needs {needed / 1e9:,.1f} GB in {folder}, which has {free / 1e9:,.1f} free. "
            f"{_ELSEWHERE}. {otherwise}"
        )
    return needed


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
