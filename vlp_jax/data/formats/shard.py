"""The contract of a shard: one file of published data, which holds many pictures with their texts."""

import abc
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlp_jax.data.cached import CachedArrays, stamp
from vlp_jax.data.formats.embedded import EmbeddedFile, checksum
from vlp_jax.data.formats.fields import Columns, FormatError
from vlp_jax.errors import UserError, first_line


class Sample(NamedTuple):
    """One row of a shard."""

    place: str  # in the shard, for messages
    fields: dict[str, Any]  # all but the pictures
    pictures: dict[str, int | None]  # the number in the shard of the picture in each field, if it has one
    fault: FormatError | None = None


class Shard(abc.ABC):
    """A Parquet or tar file. It is read through once, and the cache folder then keeps a table of its pictures."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.path = path
        self.columns = columns
        self.stamp = stamp(path)

    @abc.abstractmethod
    def has_pictures(self, at_least: int = 1) -> bool:
        """Tell whether the file holds so many pictures, without reading all of it."""

    @abc.abstractmethod
    def unread_pictures(self) -> list[str]:
        """Return what --image-column would call the further pictures of a sample, which are not read."""

    @abc.abstractmethod
    def samples(self) -> Iterator[Sample]:
        """Yield the rows in order."""

    @abc.abstractmethod
    def file_name(self, name: str) -> str:
        """Return the part of a picture's name that its publisher gave it, which may be empty."""

    @abc.abstractmethod
    def _scan(self) -> dict[str, np.ndarray]:
        """Return the pictures' `names` and `digests`, and whatever arrays tell where they are."""

    @abc.abstractmethod
    def _read_picture(self, number: int) -> bytes:
        """Return a picture's bytes. Threads call this."""

    @functools.cached_property
    def table(self) -> dict[str, np.ndarray]:
        """What `_scan` returns. It is copied into memory, since a process may not keep thousands of files mapped."""
        inputs = self.stamp, self.columns.image, self.columns.second_image, self.columns.ignored
        return CachedArrays("shard-table", inputs, self._scan).copy()

    def picture_names(self) -> list[str]:
        """Return the name of each picture within this shard."""
        return [name.decode() for name in self.table["names"]]

    def digest(self, number: int) -> str:
        return self.table["digests"][number].decode()

    def picture(self, number: int) -> EmbeddedFile:
        return EmbeddedFile(self.digest(number), functools.partial(self._checked_picture, number))

    def _checked_picture(self, number: int) -> bytes:
        """Read a picture. A fault here is the shard's or the disk's, and must not pass for a damaged picture."""
        try:
            data = self._read_picture(number)
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be read: {error.strerror or error}. "
                "Check its disk, and the free space in the cache folder, which VLP_JAX_CACHE names."
            ) from error
        if checksum(data) != self.digest(number):
            raise UserError(f"{self.path} has changed while it was read. Once it is whole, run the command again.")
        return data

    @staticmethod
    def damaged(path: Path, error: Exception) -> UserError:
        """Return the message for a file that its library cannot read."""
        return UserError(
            f"{path} is cut off or damaged ({first_line(error)}). "
            "Download it again (in a clone, with git lfs pull), or move it away."
        )
