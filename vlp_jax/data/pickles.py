"""Reads pickles and `torch.save` files (zip and legacy) without PyTorch and without running their code."""

import collections
import contextlib
import dataclasses
import functools
import io
import mmap
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

import ml_dtypes
import numpy as np

from vlp_jax.data.limits import MAX_RECORD_BYTES, OVERSIZED
from vlp_jax.errors import UserError

SAVED_SIGNATURES = (b"PK", b"\x80")
STORAGE_DTYPES: dict[str, np.dtype] = {
    "DoubleStorage": np.dtype(np.float64),
    "FloatStorage": np.dtype(np.float32),
    "HalfStorage": np.dtype(np.float16),
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "LongStorage": np.dtype(np.int64),
    "IntStorage": np.dtype(np.int32),
    "ShortStorage": np.dtype(np.int16),
    "CharStorage": np.dtype(np.int8),
    "ByteStorage": np.dtype(np.uint8),
    "BoolStorage": np.dtype(np.bool_),
}
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# What parsing arbitrary bytes as a pickle or a zip file can raise.
_PARSE_ERRORS = (
    ArithmeticError, AssertionError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError, TypeError,
    ValueError, pickle.UnpicklingError, struct.error, zipfile.BadZipFile, zlib.error,
)  # fmt: skip

_Bytes = bytes | memoryview


def read_saved(path: Path, *, weights: bool = False) -> Any:
    """Tensors become arrays, a Namespace a dict, and harmless objects such as a `torch.device` None.

    The arrays are mapped from the file, unless they are `weights`: those are read, and meet a zip's checksums.
    """
    with _open(path) as file, naming_damage(path):
        head = file.peek(2)
        if not head.startswith(SAVED_SIGNATURES):
            raise UserError(f"{path} is not a torch.save file. Check the path, or download it again.")
        content, read = (_read_zip if head.startswith(b"PK") else _read_legacy)(file, path, weights)
        return _plain(content, read)


def file_offset(array: np.ndarray) -> int | None:
    """Where in its file an array from `read_saved` begins, or None if it is not mapped."""
    source = array.base.obj if isinstance(array.base, memoryview) else array.base
    return array.ctypes.data - np.frombuffer(source, np.uint8).ctypes.data if isinstance(source, mmap.mmap) else None


def read_pickle(path: Path) -> Any:
    """Python 2's strings are taken as Latin-1."""
    with _open(path) as file, naming_damage(path):
        return _Unpickler(file, path).load()


def read_pickled_arrays(path: Path) -> Any:
    """A plain pickle of one example, in which NumPy's arrays of numbers and PyTorch's tensors become arrays."""
    with _open(path) as file, naming_damage(path):
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise UserError(f"{path} is {OVERSIZED}. Write it again with fewer or smaller frames.")
        return _arrays(_Unpickler(file, path).load(), path)


@contextlib.contextmanager
def naming_damage(path: Path, *other_errors: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (*_PARSE_ERRORS, *other_errors)
    try:
        yield
    except errors as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error


@dataclasses.dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """A view of a storage whose bytes are read later: in a legacy file they follow the pickle."""

    storage: Any  # a `_Storage`, or in a plain pickle a `_Blob`
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def array(self, data: _Bytes) -> np.ndarray:
        size = self.storage.dtype.itemsize
        # The constructor checks that the view stays inside `data`.
        return np.ndarray(self.shape, self.storage.dtype, data, self.offset * size, [s * size for s in self.strides])


class _Inert:
    """Stands in for a harmless object, and only keeps what it would have been made from."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Namespace(dict):
    def __setstate__(self, state: Any) -> None:
        self.update(state)


class _Scripted(_Namespace):
    """A module of a TorchScript archive, as its attributes."""


class _Array(_Inert):
    """NumPy's. Up to protocol 4 its contents are its state, and from then on its arguments."""

    def array(self) -> np.ndarray | None:
        if hasattr(self, "state"):
            _, shape, dtype, fortran, data = self.state
            return _numbers(dtype, data, shape, "F" if fortran else "C")
        data, dtype, shape, order, *axes = self.args
        array = _numbers(dtype, data, shape, "F" if order == "F" else "C")
        return array.transpose(axes[0]) if array is not None and axes and axes[0] else array


class _Blob(_Inert):
    """The storage of a tensor in a plain pickle: a whole legacy `torch.save` stream."""


def _numbers(dtype: _Inert, data: Any, shape: tuple[int, ...], order: Literal["C", "F"] = "C") -> np.ndarray | None:
    kind = np.dtype(f"{dtype.state[1]}{dtype.args[0]}")  # the byte order, then a code such as f8
    raw = data.encode("latin1") if isinstance(data, str) else data
    return np.ndarray(shape, kind, raw, order=order) if kind.kind in "biufU" else None


def _scalar(dtype: _Inert, data: str | bytes) -> Any:
    array = _numbers(dtype, data, ())
    return None if array is None else array.item()


_ALLOWED: dict[str, Any] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": collections.defaultdict,
    "argparse.Namespace": _Namespace,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
    "torch._utils._rebuild_tensor": lambda *view: _Tensor(*view),
    "torch._utils._rebuild_tensor_v2": lambda *view: _Tensor(*view[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    **{f"{module}.{kind.__name__}": kind for module in ("builtins", "__builtin__") for kind in (int, float)},
    "__builtin__.long": int,
    **{f"{module}.{name}": name for module in ("torch", "torch.cuda") for name in STORAGE_DTYPES},
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _Array for core in ("core", "_core")},
    "torch.storage._load_from_bytes": _Blob,
    **{f"torch.jit._pickle.{name}": _Inert for name in ("build_intlist", "build_doublelist", "restore_type_tag")},
    **dict.fromkeys(("torch.Size", "torch.device", "pathlib.PosixPath", "numpy.dtype", "numpy.ndarray"), _Inert),
}


class _Unpickler(pickle._Unpickler):
    """Builds on the pure Python unpickler: in the C one, a damaged memo index can allocate gigabytes."""

    def __init__(self, file: IO[bytes], path: Path, weights: bool = False) -> None:
        super().__init__(file, encoding="latin1")
        self._path, self._weights = path, weights
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (full_name := f"{module}.{name}") in _ALLOWED:
            return _ALLOWED[full_name]
        if module.partition(".")[0] == "__torch__":
            return _Scripted
        remedy = (
            "in PyTorch and save the tensors alone, with torch.save(model.state_dict(), ...)"
            if self._weights
            else "in Python and save it again with only dicts, lists, strings, numbers and tensors"
        )
        raise UserError(
            f"{self._path} is a pickle that wants to run {full_name}; nothing was run. "
            f"If you trust the file, load it {remedy}."
        )

    def persistent_load(self, pid: Any) -> _Storage:
        _, storage_class, key, *_ = pid
        return self.storages.setdefault(key, _Storage(key, STORAGE_DTYPES[storage_class]))


def _open(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _map(file: IO[bytes]) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _read_zip(file: IO[bytes], path: Path, weights: bool) -> tuple[Any, Callable[[str], _Bytes]]:
    archive, mapped = zipfile.ZipFile(file), _map(file)
    pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    if not pickles:
        raise UserError(f"{path} is a zip archive, but not one from torch.save. Unpack it and give {_wanted(weights)}.")

    @functools.cache
    def read(key: str) -> _Bytes:
        member = archive.getinfo(f"{pickles[0].removesuffix('data.pkl')}data/{key}")
        if weights or member.compress_type != zipfile.ZIP_STORED:
            return archive.read(member)
        # A member's header has 30 bytes, of which the last four give the lengths of two fields that follow it.
        start = member.header_offset + 30 + sum(struct.unpack_from("<HH", mapped, member.header_offset + 26))
        return mapped[start : start + member.file_size]

    return _Unpickler(io.BytesIO(archive.read(pickles[0])), path, weights).load(), read


def _read_legacy(file: IO[bytes], path: Path, weights: bool) -> tuple[Any, Callable[[str], _Bytes]]:
    """Five pickles (magic number, version, platform, content, storage keys), then each storage's length and bytes."""
    unpickler = functools.partial(_Unpickler, file, path, weights)
    if unpickler().load() != LEGACY_MAGIC:
        raise UserError(
            f"{path} is a plain pickle, not a torch.save file. Give the file that holds {_wanted(weights)}."
        )
    for _ in range(2):
        unpickler().load()
    main = unpickler()
    content, keys = main.load(), unpickler().load()
    rest, blobs = memoryview(file.read()) if weights else _map(file)[file.tell() :], {}
    for key in keys:
        end = 8 + struct.unpack_from("<Q", rest)[0] * main.storages[key].dtype.itemsize
        if end > len(rest):
            raise EOFError("it ends in the middle of a tensor")
        blobs[key], rest = rest[8:end], rest[end:]
    return content, blobs.__getitem__


def _wanted(weights: bool) -> str:
    return "the weights" if weights else "the data"


def _plain(value: Any, read: Callable[[str], _Bytes]) -> Any:
    if isinstance(value, _Tensor):
        return value.array(read(value.storage.key))
    if isinstance(value, _Scripted):
        return {name: _plain(tensor, read) for name, tensor in _tensors_below(value, "")}
    if isinstance(value, dict):
        return {key: _plain(item, read) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, read) for item in value)
    return None if isinstance(value, _Inert) else value


def _tensors_below(module: _Scripted, prefix: str) -> Iterator[tuple[str, _Tensor]]:
    for name, value in module.items():
        if isinstance(value, _Scripted):
            yield from _tensors_below(value, f"{prefix}{name}.")
        elif isinstance(value, _Tensor):
            yield f"{prefix}{name}", value


def _arrays(value: Any, path: Path) -> Any:
    if isinstance(value, _Tensor):
        storage, read = _read_legacy(io.BytesIO(value.storage.args[0]), path, weights=True)
        return dataclasses.replace(value, storage=storage).array(read(storage.key))
    if isinstance(value, _Array):
        return value.array()
    if isinstance(value, dict):
        return {key: _arrays(item, path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_arrays(item, path) for item in value)
    return None if isinstance(value, _Inert) else value
