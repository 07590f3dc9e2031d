"""The encodings of the stores' values. None of them needs pickle."""

import struct
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import lz4.frame
import msgpack
import numpy as np

from vlp_jax.data.limits import MAX_RECORD_BYTES
from vlp_jax.data.uniter_db import npz
from vlp_jax.data.uniter_db.database import RecordError, require_within_limit

_BAD_ARCHIVE = (OSError, SyntaxError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error)
_DAMAGE = (EOFError, KeyError, RuntimeError, TypeError, ValueError, *_BAD_ARCHIVE)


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
            return npz.read_arrays(record, names, rows)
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
