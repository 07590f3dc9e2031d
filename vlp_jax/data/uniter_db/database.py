"""Reading an LMDB folder, and decoding its records.

A caption's record is msgpack in an LZ4 frame. An image's is msgpack arrays or, in a compressed store, an npz archive.
For speed we read that archive ourselves: `np.load` would inflate every row, where we need only the first.
"""

import functools
import io
import math
import struct
import threading
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import msgpack
import numpy as np

from vlp_jax.data import MAX_RECORD_BYTES, OVERSIZED
from vlp_jax.errors import UserError

if TYPE_CHECKING:
    import lmdb

DATA_FILE = "data.mdb"
COPY_AGAIN = "Copy or download the store again."

# What the libraries raise on a damaged record.
_BAD_ARCHIVE = (OSError, SyntaxError, struct.error, tokenize.TokenError, zipfile.BadZipFile, zlib.error)
_DAMAGE = (EOFError, KeyError, RuntimeError, TypeError, ValueError, *_BAD_ARCHIVE)

# The parts of a zip archive, and of an npy file in it.
_END = struct.Struct("<4s6xH2I2x")  # a signature, and the directory's entries, size and offset
_ENTRY = struct.Struct("<4s6xH4x3I3H8xI")
_LOCAL_HEADER = struct.Struct("<4s22x2H")  # a signature, and the sizes of the name and the extra field that follow
_PREAMBLE = 12  # bytes of an npy file that tell its version and the size of its header
_ALWAYS_CHECKED = 4096  # bytes. Only what is read to its end can be held to its checksum.
_LONGEST_HEADER = 10_000  # as in NumPy

_Decoded = TypeVar("_Decoded")

# lmdb refuses to open a file twice in one process, under whatever path, so all readers of a file share one handle.
_environments: dict[tuple[int, int], tuple[int, "lmdb.Environment"]] = {}  # by device and inode: size, handle
_opening = threading.Lock()


class RecordError(Exception):
    """A fault in one record. The message says what is wrong with it, in a few words."""


class Database:
    """One LMDB folder, opened read-only and without a lock file.

    It opens its file on first use, in each process, so it can be sent to a worker.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = folder / DATA_FILE
        if not self.file.is_file():
            raise UserError(f"{self.file} is missing. {COPY_AGAIN}")

    def __getstate__(self) -> dict[str, Any]:
        return {"folder": self.folder, "file": self.file}

    @functools.cached_property
    def _environment(self) -> "lmdb.Environment":
        status = self.file.stat()
        identity = status.st_dev, status.st_ino
        with _opening:
            if identity in _environments and _environments[identity][0] != status.st_size:
                _environments.pop(identity)[1].close()
            if identity not in _environments:
                _environments[identity] = status.st_size, _open(self.file, status.st_size)
            return _environments[identity][1]

    def keys(self) -> Iterator[bytes]:
        """Yield the keys in byte order, without reading any value."""
        import lmdb

        try:
            with self._environment.begin() as transaction:
                yield from transaction.cursor().iternext(values=False)
        except lmdb.Error as error:
            raise UserError(f"{self.file} is damaged ({error}). {COPY_AGAIN}") from error

    def read(self, key: bytes, decode: Callable[[memoryview], _Decoded]) -> _Decoded:
        """Return one record, decoded. `decode` sees the mapped file itself, and must keep no reference to it."""
        import lmdb

        try:
            with self._environment.begin(buffers=True) as transaction:
                if (record := transaction.get(key)) is None:
                    raise RecordError("it is missing")
                _require_within_limit(len(record))
                return decode(memoryview(record))
        except (lmdb.Error, RecordError) as error:
            name = key.decode(errors="replace")
            raise UserError(f"{self.file}: the record {name} cannot be used ({error}). {COPY_AGAIN}") from error


def _open(file: Path, size: int) -> "lmdb.Environment":
    import lmdb

    if not size:
        raise UserError(f"{file} is empty. {COPY_AGAIN}")
    try:
        environment = lmdb.open(str(file.parent), readonly=True, lock=False, create=False)
    except lmdb.Error as error:
        raise UserError(f"{file} cannot be opened ({error}). Check its permissions. Otherwise: {COPY_AGAIN}") from error
    # Both figures come from the file's header. Touching a page past its end would kill the process with SIGBUS.
    needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if size < needed:
        environment.close()
        raise UserError(f"{file} is cut short: it has {size:,} of its {needed:,} bytes. {COPY_AGAIN}")
    return environment


def _require_within_limit(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise RecordError(f"it is {OVERSIZED}")


def decode_caption(record: memoryview) -> dict[str, Any]:
    """Return the fields of a caption's record, with its `input_ids` as an array."""
    try:
        fields = msgpack.unpackb(_decompress(record), strict_map_key=False, unicode_errors="replace")
        return fields | {"input_ids": np.fromiter(fields["input_ids"], np.int32)}
    except (*_DAMAGE, OverflowError) as error:
        raise RecordError(f"it is not an LZ4 frame of msgpack with input_ids: {error}") from error


def decode_arrays(record: memoryview, names: Sequence[str], rows: int | None) -> dict[str, np.ndarray]:
    """Return the first `rows` rows of those of the arrays `names` that an image's record has."""
    try:
        if record[:2] == b"PK":  # The record itself tells whether it is compressed.
            return _read_npz(record, names, rows)
        fields = msgpack.unpackb(record)
        return {name: _unpack(fields[name])[:rows] for name in names if name in fields}
    except (*_DAMAGE, IndexError) as error:
        raise RecordError(f"it is neither msgpack arrays nor an npz archive: {error}") from error


def _decompress(record: memoryview) -> bytes:
    import lz4.frame

    if 255 * len(record) <= MAX_RECORD_BYTES:  # LZ4 packs no tighter.
        return lz4.frame.decompress(record)
    data = lz4.frame.LZ4FrameDecompressor().decompress(record, MAX_RECORD_BYTES + 1)
    _require_within_limit(len(data))
    return data


def _unpack(field: dict[bytes, Any]) -> np.ndarray:
    """Return an array that msgpack-numpy wrote."""
    return np.frombuffer(field[b"data"], field[b"type"]).reshape(field[b"shape"])


class _Member(NamedTuple):
    """One file in a zip archive."""

    name: str
    method: int
    crc: int
    stored_size: int
    size: int
    offset: int


def _read_npz(record: memoryview, names: Sequence[str], rows: int | None) -> dict[str, np.ndarray]:
    listed = {member.name: member for member in _plain_directory(record) or _any_directory(record)}
    members = {name: listed[f"{name}.npy"] for name in names if f"{name}.npy" in listed}
    _require_within_limit(sum(member.size for member in members.values()))
    return {name: _array(_reader(record, member), member, rows) for name, member in members.items()}


def _plain_directory(record: memoryview) -> list[_Member] | None:
    """List an archive quickly if it is as NumPy writes it, without a comment or sizes of 64 bits."""
    signature, count, size, at = _END.unpack(record[-_END.size :])
    if signature != b"PK\x05\x06" or at + size + _END.size != len(record):
        return None
    members = []
    for _ in range(count):
        signature, method, crc, stored, size, name_size, extra, comment, offset = _ENTRY.unpack_from(record, at)
        if signature != b"PK\x01\x02" or extra or comment:
            return None
        at += _ENTRY.size + name_size
        members.append(_Member(str(record[at - name_size : at], "latin-1"), method, crc, stored, size, offset))
    return members if at + _END.size == len(record) else None


def _any_directory(record: memoryview) -> list[_Member]:
    listed = zipfile.ZipFile(io.BytesIO(record)).infolist()
    return [_Member(m.filename, m.compress_type, m.CRC, m.compress_size, m.file_size, m.header_offset) for m in listed]


def _reader(record: memoryview, member: _Member) -> Callable[[int], bytes]:
    """Return a function that gives the member's next so many bytes."""
    from isal import isal_zlib

    if member.method != zipfile.ZIP_DEFLATED:
        return zipfile.ZipFile(io.BytesIO(record)).open(member.name).read
    signature, *sizes = _LOCAL_HEADER.unpack_from(record, member.offset)
    if signature != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"{member.name} is not where its directory says")
    inflater = isal_zlib.decompressobj(-isal_zlib.MAX_WBITS)
    start = member.offset + _LOCAL_HEADER.size + sum(sizes)
    rest: bytes | memoryview = record[start : start + member.stored_size]

    def read(size: int) -> bytes:
        nonlocal rest
        if size <= 0:  # zlib takes 0 for no limit.
            return b""
        try:
            data = inflater.decompress(rest, size)
        except isal_zlib.error as error:  # type: ignore[misc]  # Its stub declares an instance.
            raise zipfile.BadZipFile(f"{member.name} cannot be inflated: {error}") from error
        rest = inflater.unconsumed_tail
        return data

    return read


def _array(read: Callable[[int], bytes], member: _Member, rows: int | None) -> np.ndarray:
    """Read an npy file. Inflating is most of the cost of a compressed record, so this stops after `rows` rows."""
    from isal import isal_zlib

    header = read(_PREAMBLE)
    size_format = "<H" if header[6] == 1 else "<I"  # The format's version decides how the header's size is written.
    (text_size,) = struct.unpack_from(size_format, header, 8)
    header_size = 8 + struct.calcsize(size_format) + text_size
    header += read(min(header_size, _PREAMBLE + _LONGEST_HEADER) - _PREAMBLE)
    shape, by_column, dtype = _parse_header(header)
    left = max(0, member.size - len(header))
    if not by_column and rows is not None and rows < shape[0] and member.size > _ALWAYS_CHECKED:
        data = read(min(left, rows * math.prod(shape[1:]) * dtype.itemsize))
        return np.frombuffer(data, dtype).reshape(rows, *shape[1:])
    data = read(left)
    if isal_zlib.crc32(data, isal_zlib.crc32(header)) != member.crc:
        raise zipfile.BadZipFile(f"Bad CRC-32 for file {member.name!r}")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if by_column else "C")[:rows]


@functools.lru_cache(1024)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return an npy file's shape, whether it is in column order, and its type.

    NumPy compiles the text as Python, which is slow, and a store has only a few hundred different ones.
    """
    file = io.BytesIO(header)
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)
