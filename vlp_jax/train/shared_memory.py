"""Hands packs from workers to the trainer in blocks of shared memory, each of which is used again and again.

Grain makes a new block for every array. Faulting its pages in and freeing them costs more than loading the pack does.
"""

import contextlib
import dataclasses
import itertools
import os
import secrets
from collections.abc import Iterator, Sequence
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vlp_jax.data.layout import Pack
from vlp_jax.data.planning import round_up
from vlp_jax.errors import UserError

_FOLDER = Path("/dev/shm")  # where Linux keeps the blocks
_HEADER = 64  # bytes, the first of which is 1 from when a worker fills the block until the trainer has read it


@dataclasses.dataclass(frozen=True)
class Parcel:
    """Where a pack lies."""

    block: str
    structure: Any
    places: list[tuple[int, tuple[int, ...], np.dtype]]  # each array's offset, shape and type

    def arrays(self, block: SharedMemory) -> list[np.ndarray]:
        return [np.ndarray(shape, dtype, block.buf, offset) for offset, shape, dtype in self.places]


class Sender:
    """Each worker has a copy. It never waits: it makes a block whenever none of its own is free."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._blocks: list[SharedMemory] = []
        self._reserved: dict[str, int] = {}

    def send(self, pack: Pack) -> Parcel:
        arrays, structure = jax.tree.flatten(pack)
        *offsets, size = itertools.accumulate((round_up(array.nbytes, _HEADER) for array in arrays), initial=_HEADER)
        free = (block for block in self._blocks if block.size >= size and not _busy(block)[0])
        block = next(free, None) or self._new_block(size)
        self._reserve(block, size)
        _busy(block)[0] = 1
        parcel = Parcel(block.name, structure, [(at, a.shape, a.dtype) for at, a in zip(offsets, arrays, strict=True)])
        for shared, array in zip(parcel.arrays(block), arrays, strict=True):
            shared[...] = array
        return parcel

    def _new_block(self, size: int) -> SharedMemory:
        """A power of two suits other objectives' packs too, and pages that are never written take no memory."""
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                self._blocks.append(SharedMemory(f"{self._prefix}{number}", create=True, size=1 << size.bit_length()))
                break
        return self._blocks[-1]

    def _reserve(self, block: SharedMemory, size: int) -> None:
        """Writing to a page that the system has no room for would kill the worker without a word."""
        path = _FOLDER / block.name
        if size <= self._reserved.get(block.name, 0) or not path.exists():
            return
        try:
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise UserError(
                f"{_FOLDER} has no room for another pack of {size / 1e6:.1f} MB ({error.strerror}). Enlarge it (in "
                "Docker, with --shm-size), or lower config.data.workers; with 0 it is not needed."
            ) from error
        self._reserved[block.name] = size


class Receiver:
    def __init__(self) -> None:
        self._prefix = f"vlp_{secrets.token_hex(6)}_"
        self._blocks: dict[str, SharedMemory] = {}

    def sender(self) -> Sender:
        return Sender(self._prefix)

    @contextlib.contextmanager
    def opened(self, parcels: Sequence[Parcel]) -> Iterator[list[Pack]]:
        """Copy what is to be kept: afterwards the workers write over these packs."""
        self._blocks |= {name: SharedMemory(name) for name in {one.block for one in parcels} - self._blocks.keys()}
        blocks = [self._blocks[parcel.block] for parcel in parcels]
        yield [jax.tree.unflatten(one.structure, one.arrays(block)) for one, block in zip(parcels, blocks, strict=True)]
        for block in blocks:
            _busy(block)[0] = 0

    def remove_blocks(self) -> None:
        """Once the workers have ended. Blocks are numbered without gaps, so those that never arrived are found too."""
        with contextlib.suppress(FileNotFoundError):
            for number in itertools.count():
                SharedMemory(f"{self._prefix}{number}").unlink()


def _busy(block: SharedMemory) -> np.ndarray:
    return np.ndarray(1, np.uint8, block.buf)
