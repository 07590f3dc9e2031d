"""Columns of texts in an index. There may be tens of millions, so a column is never held in memory as a whole."""

import array
import itertools
import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from vlp_jax import files
from vlp_jax.data.cached import CachedArrays

_BLOCK = 10_000  # texts that are read at a time


class TextColumn:
    """A column in the making. Its texts wait in a temporary file in the cache folder."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._file = tempfile.TemporaryFile(dir=files.cache_dir("index"))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array.array("q", [0])
        for text in texts:
            self.append(text)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def append(self, text: str) -> None:
        self._starts.append(self._starts[-1] + self._file.write(text.encode(errors="replace")))

    def arrays(self, column: str) -> dict[str, np.ndarray]:
        """Return the arrays that an index keeps of this column: the bytes, and where each text starts."""
        self._file.flush()
        data = np.memmap(self._file, np.uint8, "r") if self._starts[-1] else np.zeros(0, np.uint8)
        return {column: np.asarray(data), f"{column}_starts": np.asarray(self._starts)}


def stored_texts(index: CachedArrays, column: str) -> Iterator[str]:
    """Yield the texts of one column of an index."""
    starts = index[f"{column}_starts"]
    for first in range(0, len(starts) - 1, _BLOCK):
        block = starts[first : first + _BLOCK + 1]
        data = index[column][block[0] : block[-1]].tobytes()
        for start, end in itertools.pairwise((block - block[0]).tolist()):
            yield data[start:end].decode()


def stored_text(index: CachedArrays, column: str, number: int) -> str:
    """Return one text of a column."""
    start, end = index[f"{column}_starts"][number : number + 2].tolist()
    return index[column][start:end].tobytes().decode()
