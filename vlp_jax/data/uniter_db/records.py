"""The encodings of the stores' values. None of them needs pickle."""

import functools
import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from typing import IO, Any

import lz4.frame
import msgpack
import numpy as np

from vlp_jax.data.limits import MAX_RECORD_BYTES
from vlp_jax.data.uniter_db.database import RecordError, require_within_limit

_DAMAGE = (EOFError, KeyError, RuntimeError, TypeError, ValueError, zipfile.BadZipFile, zlib.error)


def decode_caption(record: memoryview) -> dict[str, Any]:
    """A msgpack map in an LZ4 frame. Its `input_ids` come back as an array."""
    try:
        fields = msgpack.unpackb(_decompress(record), strict_map_key=False, unicode_errors="replace")
        return fields | {"input_ids": np.fromiter(fields["input_ids"], np.int32)}
    except (*_DAMAGE, OverflowError) as error:
        raise RecordError(f"it is not an LZ4 frame of msgpack with input_ids: {error}") from error


def decode_arrays(record: memoryview, names: Sequence[str], rows: int | None) -> dict[str, np.ndarray]:
    """The first `rows` rows of those of `names` that an image has. The record itself tells if it is compressed."""
    try:
        if record[:2] == b"PK":
            with zipfile.ZipFile(io.BytesIO(record)) as archive:
                present = [name for name in names if f"{name}.npy" in archive.namelist()]
                require_within_limit(sum(archive.getinfo(f"{name}.npy").file_size for name in present))
                return {name: _inflate(archive.open(f"{name}.npy"), rows) for name in present}
        fields = msgpack.unpackb(record)
        return {name: _unpack(fields[name])[:rows] for name in names if name in fields}
    except (*_DAMAGE, IndexError) as error:
        raise RecordError(f"it is neither msgpack arrays nor an npz archive: {error}") from error


def _decompress(record: memoryview) -> bytes:
    if 255 * len(record) <= MAX_RECORD_BYTES:  # LZ4 packs no tighter.
        return lz4.frame.decompress(record)
    data = lz4.frame.LZ4FrameDecompressor().decompress(record, MAX_RECORD_BYTES + 1)
    require_within_limit(len(data))
    return data


def _unpack(field: dict[bytes, Any]) -> np.ndarray:
    """The layout of msgpack-numpy."""
    return np.frombuffer(field[b"data"], field[b"type"]).reshape(field[b"shape"])


def _inflate(member: IO[bytes], rows: int | None) -> np.ndarray:
    """Inflating is most of the cost of a compressed record, so this stops after the rows that are wanted."""
    with member:
        size = member.read(2 if np.lib.format.read_magic(member) == (1, 0) else 4)
        shape, by_column, dtype = _parse_header(size, member.read(int.from_bytes(size, "little")))
        if by_column or rows is None or rows >= shape[0]:
            return np.frombuffer(member.read(), dtype).reshape(shape, order="F" if by_column else "C")[:rows]
        return np.frombuffer(member.read(rows * math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(rows, *shape[1:])


@functools.lru_cache(1024)
def _parse_header(size: bytes, text: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """NumPy compiles the text as Python, which is slow, and a store has only a few hundred different ones."""
    read = np.lib.format.read_array_header_1_0 if len(size) == 2 else np.lib.format.read_array_header_2_0
    return read(io.BytesIO(size + text))
