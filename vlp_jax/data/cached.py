"""Arrays that are worked out once from files that we may not write beside, and mapped from the cache folder."""

import hashlib
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files, outputs
from vlp_jax.errors import UserError


class CachedArrays:
    """An index: named arrays that are built once, and then mapped from the cache folder.

    `inputs` is everything that decides what `build` returns. A pickled copy holds no array, so a worker maps its own.
    """

    def __init__(self, kind: str, inputs: object, build: Callable[[], Mapping[str, np.ndarray]]) -> None:
        self.name = f"{kind}-1-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}"
        self._folder = files.cache_dir("index") / self.name
        self._arrays: dict[str, np.ndarray] = {}
        if not self._folder.exists():
            with files.locked(Path(f"{self._folder}.lock")):
                self._write(build)

    def _write(self, build: Callable[[], Mapping[str, np.ndarray]]) -> None:
        if self._folder.exists():  # Another process wrote it while this one waited for the lock.
            return
        try:
            with outputs.staged(self._folder) as draft:
                draft.mkdir()
                for name, array in build().items():
                    self._save(draft / f"{name}.npy", array)
        except OSError:
            if not self._folder.exists():  # Where locks do not reach across machines, another may have been quicker.
                raise

    def _save(self, path: Path, array: np.ndarray) -> None:
        try:
            with path.open("wb") as file:
                # Given a real file, NumPy writes through C's buffers, and loses the cause of a failure.
                np.save(types.SimpleNamespace(write=file.write), array)
        except OSError as error:
            raise UserError(
                f"Cannot write to the cache folder {self._folder.parent}: {error.strerror}. "
                "Free some space there, or set VLP_JAX_CACHE to another folder."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arrays": {}}

    def copy(self) -> dict[str, np.ndarray]:
        """Return all arrays in memory, so that no file stays mapped."""
        return {path.stem: np.array(self[path.stem]) for path in self._folder.glob("*.npy")}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            try:
                self._arrays[name] = np.asarray(np.load(self._folder / f"{name}.npy", mmap_mode="r"))
            except (EOFError, ValueError, FileNotFoundError) as error:
                raise UserError(
                    f"The cached index {self._folder} is damaged ({name}.npy). Delete that folder: it is built again."
                ) from error
        return self._arrays[name]


def stamp(path: Path) -> tuple[str, int, int]:
    """Return a value that changes when the file does, without reading it."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def byte_strings(names: Iterable[str]) -> np.ndarray:
    """Return names as an array that an index can hold."""
    return np.array([name.encode(errors="replace") for name in names], "S")


def in_sorted(names: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Return which of `names` are in the sorted array. `np.isin` would sort it again."""
    if not len(ordered):
        return np.zeros(len(names), bool)
    return ordered[np.searchsorted(ordered, names).clip(max=len(ordered) - 1)] == names


def evenly_spaced(total: int, most: int = 16) -> list[int]:
    """Return evenly spaced numbers below `total`, for spot checks."""
    return np.linspace(0, total - 1, min(total, most)).astype(int).tolist()


def digest(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Return the SHA-256 of some arrays, in the form that an index can hold; `.item()` gives its text."""
    checksum = hashlib.sha256()
    for array in arrays:
        checksum.update(repr(array.shape).encode())
        checksum.update(np.ascontiguousarray(array).data)
    return np.array([checksum.hexdigest()])
