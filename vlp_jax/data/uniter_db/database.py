"""One LMDB folder, opened read-only and without a lock file."""

import functools
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import lmdb

from vlp_jax.data.limits import MAX_RECORD_BYTES, OVERSIZED
from vlp_jax.errors import UserError

DATA = "data.mdb"
AGAIN = "Copy or download the store again."

T = TypeVar("T")

# lmdb refuses to open a file twice in one process, under whatever path, so all readers of a file share one handle.
_environments: dict[tuple[int, int], tuple[int, lmdb.Environment]] = {}
_opening = threading.Lock()


class RecordError(Exception):
    """Its message says what is wrong with a record, in a few words."""


def require_within_limit(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise RecordError(f"it is {OVERSIZED}")


class Database:
    """It opens its file on first use, in each process, so it can be sent to a worker."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / DATA
        if not self.file.is_file():
            raise UserError(f"{self.file} is missing. {AGAIN}")

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "file": self.file}

    @functools.cached_property
    def _environment(self) -> lmdb.Environment:
        status = self.file.stat()
        identity = status.st_dev, status.st_ino
        with _opening:
            if identity in _environments and _environments[identity][0] != status.st_size:
                _environments.pop(identity)[1].close()
            if identity not in _environments:
                _environments[identity] = status.st_size, _open(self.file, status.st_size)
            return _environments[identity][1]

    def keys(self) -> Iterator[bytes]:
        """In byte order. No value is read."""
        try:
            with self._environment.begin() as transaction:
                yield from transaction.cursor().iternext(values=False)
        except lmdb.Error as error:
            raise UserError(f"{self.file} is damaged ({error}). {AGAIN}") from error

    def read(self, key: bytes, decode: Callable[[memoryview], T]) -> T:
        """`decode` sees the mapped file itself, and must keep no reference to it."""
        try:
            with self._environment.begin(buffers=True) as transaction:
                if (record := transaction.get(key)) is None:
                    raise RecordError("it is missing")
                require_within_limit(len(record))
                return decode(memoryview(record))
        except (lmdb.Error, RecordError) as error:
            name = key.decode(errors="replace")
            raise UserError(f"{self.file}: the record {name} cannot be used ({error}). {AGAIN}") from error


def _open(file: Path, size: int) -> lmdb.Environment:
    if not size:
        raise UserError(f"{file} is empty. {AGAIN}")
    try:
        environment = lmdb.open(str(file.parent), readonly=True, lock=False, create=False)
    except lmdb.Error as error:
        raise UserError(f"{file} cannot be opened ({error}). Check its permissions. Otherwise: {AGAIN}") from error
    # Both figures come from the file's header. Touching a page past its end would kill the process with SIGBUS.
    needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if size < needed:
        environment.close()
        raise UserError(f"{file} is cut short: it has {size:,} of its {needed:,} bytes. {AGAIN}")
    return environment
