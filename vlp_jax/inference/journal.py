"""The journal of an index: work that is finished but not yet in the index, so that a rerun need not repeat it.

It is an SQLite file, to which each result is committed as it comes. So it is whole after a kill or on a full disk.
"""

import contextlib
import errno
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from vlp_jax import outputs
from vlp_jax.errors import UserError
from vlp_jax.inference.sources import Encoding
from vlp_jax.inference.storage import LOCK, Item

_FILE = "journal.sqlite"
# With exclusive locking, the write-ahead log needs no shared memory, which network file systems lack.
_SET_UP = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS model (id TEXT, name BLOB);
CREATE TABLE IF NOT EXISTS items (key BLOB PRIMARY KEY, item BLOB);
CREATE TABLE IF NOT EXISTS encodings (key TEXT PRIMARY KEY, vector BLOB, regions BLOB);
"""


def journal_folder(index: Path) -> Path:
    """Return the journal's place: INDEX.journal, or inside the index's folder if that exists."""
    return outputs.work_folder(index, ".journal")


def unfinished_model(index: Path) -> str | None:
    """Return the name of the model with which an interrupted command began this index, if one did."""
    file = journal_folder(index) / _FILE
    if not file.exists():
        return None
    try:
        with contextlib.closing(sqlite3.connect(_address(file), uri=True)) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            row = connection.execute("SELECT name FROM model").fetchone()
    except sqlite3.Error:  # `Journal` says what is wrong with it.
        return None
    return row[0].decode() if row else None


def _address(file: Path) -> str:
    return f"{file.absolute().as_uri()}?vfs=unix-none"  # Not every file system has locks.


class Journal:
    """The items that one model has examined, and their encodings. Its file appears with the first of them.

    Only the holder of the index's lock may open it.
    """

    def __init__(self, folder: Path, model_id: str, model_name: str) -> None:
        self._folder = folder
        self._model = model_id, model_name.encode(errors="backslashreplace")
        self._connection: sqlite3.Connection | None = None
        if (folder / _FILE).exists():
            self._require_same_model()
        self.resumed = self.count()  # how many encodings an earlier command has left
        self.added = 0

    def count(self) -> int:
        """Return the number of encodings."""
        row = self._find("SELECT count(*) FROM encodings")
        return row[0] if row else 0

    def item(self, name: str, stamp: str) -> Item | None:
        """Return the item of that name, if it has been examined and not touched since."""
        row = self._find("SELECT item FROM items WHERE key = ?", msgpack.packb([name, stamp]))
        return Item(*msgpack.unpackb(row[0], use_list=False)) if row else None

    def add_item(self, item: Item) -> None:
        self._add("REPLACE INTO items VALUES (?, ?)", msgpack.packb([item.name, item.stamp]), msgpack.packb(item))

    def has(self, key: str) -> bool:
        return self._find("SELECT 1 FROM encodings WHERE key = ?", key) is not None

    def vector(self, key: str) -> np.ndarray:
        return np.frombuffer(self._find("SELECT vector FROM encodings WHERE key = ?", key)[0], "<f4")

    def regions(self, key: str) -> bytes:
        return self._find("SELECT regions FROM encodings WHERE key = ?", key)[0]

    def add(self, key: str, encoding: Encoding) -> None:
        vector = np.asarray(encoding.vector_D, "<f4").tobytes()
        self._add("REPLACE INTO encodings VALUES (?, ?, ?)", key, vector, encoding.regions)
        self.added += 1

    def add_all(self, other: "Journal") -> None:
        """Take over the items and the encodings of another journal of the same model."""
        if not other._connection:
            return
        with other._naming_faults():
            for row in other._connection.execute("SELECT key, item FROM items"):
                self._add("REPLACE INTO items VALUES (?, ?)", *row)
            for row in other._connection.execute("SELECT key, vector, regions FROM encodings"):
                self._add("REPLACE INTO encodings VALUES (?, ?, ?)", *row)
        self.resumed = self.count()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def delete(self) -> None:
        """Remove the journal's files, and its folder unless something else has been put there."""
        self.close()
        for name in (f"{_FILE}-wal", f"{_FILE}-journal", _FILE, LOCK):
            (self._folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _require_same_model(self) -> None:
        """Refuse the encodings of another model. If it has made none, start afresh."""
        self._connect()
        model_id, name = self._find("SELECT id, name FROM model") or (None, b"")
        if model_id == self._model[0]:
            return
        if self.count():
            self.close()
            raise UserError(
                f"{self._folder} holds unfinished work of another model, or of other weights ({name.decode()}). "
                "Repeat the earlier command to finish it, or delete that folder."
            )
        self._add("DELETE FROM items")
        self._add("DELETE FROM model")
        self._add("INSERT INTO model VALUES (?, ?)", *self._model)

    def _connect(self) -> sqlite3.Connection:
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._naming_faults():
            self._connection = sqlite3.connect(_address(self._folder / _FILE), uri=True, isolation_level=None)
            self._connection.executescript(_SET_UP)
        return self._connection

    def _find(self, query: str, *values: object) -> Any:
        if not self._connection:
            return None
        with self._naming_faults():
            return self._connection.execute(query, values).fetchone()

    def _add(self, statement: str, *values: object) -> None:
        with self._naming_faults():
            connection = self._connection
            if not connection:
                connection = self._connect()
                connection.execute("INSERT INTO model VALUES (?, ?)", self._model)
            connection.execute(statement, values)

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:  # such as a full disk
            raise OSError(errno.EIO, str(error).capitalize(), str(self._folder)) from error
        except sqlite3.DatabaseError as error:
            raise UserError(f"The unfinished work in {self._folder} is damaged ({error}). Delete it.") from error
