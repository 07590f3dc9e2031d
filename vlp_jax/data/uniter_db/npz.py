"""Arrays from an npz archive in memory. Through `zipfile`, a record takes a third longer than inflating it does."""

import functools
import io
import math
import struct
import zipfile
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from vlp_jax.data.uniter_db.database import require_within_limit

_END = struct.Struct("<4s6xH2I2x")  # a signature, and the directory's entries, size and offset
_ENTRY = struct.Struct("<4s6xH4x3I3H8xI")
_LOCAL_HEADER = struct.Struct("<4s22x2H")  # a signature, and the sizes of the name and the extra field that follow
_PREAMBLE = 12  # bytes of an npy file that tell its version and the size of its header
_ALWAYS_CHECKED = 4096  # bytes. Only what is read to its end can be held to its checksum.
_LONGEST_HEADER = 10_000  # as in NumPy


class _Member(NamedTuple):
    name: str
    method: int
    crc: int
    stored_size: int
    size: int
    offset: int


def read_arrays(record: memoryview, names: Sequence[str], rows: int | None) -> dict[str, np.ndarray]:
    """The first `rows` rows of those of `names` that it has."""
    listed = {member.name: member for member in _plain_directory(record) or _any_directory(record)}
    members = {name: listed[f"{name}.npy"] for name in names if f"{name}.npy" in listed}
    require_within_limit(sum(member.size for member in members.values()))
    return {name: _array(_reader(record, member), member, rows) for name, member in members.items()}


def _plain_directory(record: memoryview) -> list[_Member] | None:
    """None unless the archive is as NumPy writes one: without a comment or sizes of 64 bits."""
    signature, count, size, at = _END.unpack(record[-_END.size :])
    if signature != b"PK\x05\x06" or at + size + _END.size != len(record):
        return None
    members = []
    for _ in range(count):
        signature, method, crc, stored, size, named, extra, comment, offset = _ENTRY.unpack_from(record, at)
        if signature != b"PK\x01\x02" or extra or comment:
            return None
        at += _ENTRY.size + named
        members.append(_Member(str(record[at - named : at], "latin-1"), method, crc, stored, size, offset))
    return members if at + _END.size == len(record) else None


def _any_directory(record: memoryview) -> list[_Member]:
    listed = zipfile.ZipFile(io.BytesIO(record)).infolist()
    return [_Member(m.filename, m.compress_type, m.CRC, m.compress_size, m.file_size, m.header_offset) for m in listed]


def _reader(record: memoryview, member: _Member) -> Callable[[int], bytes]:
    """Gives the member's next so many bytes."""
    if member.method != zipfile.ZIP_DEFLATED:
        return zipfile.ZipFile(io.BytesIO(record)).open(member.name).read
    signature, *sizes = _LOCAL_HEADER.unpack_from(record, member.offset)
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"{member.name} is not where its directory says")
    inflater = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)
    rest: bytes | memoryview = record[member.offset + _LOCAL_HEADER.size + sum(sizes) :][: member.stored_size]

    def read(size: int) -> bytes:
        nonlocal rest
        if size <= 0:  # zlib takes 0 for no limit.
            return b""
        try:
            data, rest = inflater.decompress(rest, size), inflater.unconsumed_tail
        except isal_zlib.error as error:  # type: ignore[misc]  # Its stub declares an instance.
            raise zipfile.BadZipFile(f"{member.name} cannot be inflated: {error}") from error
        return data

    return read


def _array(read: Callable[[int], bytes], member: _Member, rows: int | None) -> np.ndarray:
    """Inflating is most of the cost of a compressed record, so this stops after the rows that are wanted."""
    header = read(_PREAMBLE)
    (size,) = struct.unpack_from("<H" if header[6] == 1 else "<I", header, 8)
    size += 10 if header[6] == 1 else 12
    header += read(min(size, _PREAMBLE + _LONGEST_HEADER) - _PREAMBLE)
    (shape, by_column, dtype), left = _parse_header(header), max(0, member.size - len(header))
    if not by_column and rows is not None and rows < shape[0] and member.size > _ALWAYS_CHECKED:
        data = read(min(left, rows * math.prod(shape[1:]) * dtype.itemsize))
        return np.frombuffer(data, dtype).reshape(rows, *shape[1:])
    if isal_zlib.crc32(data := read(left), isal_zlib.crc32(header)) != member.crc:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.name!r}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if by_column else "C")[:rows]


@functools.lru_cache(1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """NumPy compiles the text as Python, which is slow, and a store has only a few hundred different ones."""
    npy, file = np.lib.format, io.BytesIO(header)
    return (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
