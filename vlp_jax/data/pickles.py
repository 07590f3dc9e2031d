"""Reads pickles and `torch.save` files (zip and legacy) without PyTorch and without running their code."""

import collections
import contextlib
import dataclasses
import functools
import io
import mmap
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

import ml_dtypes
import numpy as np

from vlp_jax.data import MAX_RECORD_BYTES, OVERSIZED
from vlp_jax.errors import UserError

TORCH_SIGNATURES = (b"PK", b"\x80")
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
# PyTorch's newer types have no storage class: a tensor names its type, and its storage is bytes.
_NEWER_DTYPES = (
    np.uint16, np.uint32, np.uint64, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz, ml_dtypes.float8_e8m0fnu,
)  # fmt: skip
DTYPES: dict[str, np.dtype] = {dtype.name: dtype for dtype in map(np.dtype, (*STORAGE_DTYPES.values(), *_NEWER_DTYPES))}
_OTHER_STORAGE_BYTES = {  # The size of an element. Such tensors are passed over.
    "ComplexDoubleStorage": 16, "ComplexFloatStorage": 8, "QInt32Storage": 4,
    "QInt8Storage": 1, "QUInt8Storage": 1, "QUInt4x2Storage": 1, "QUInt2x4Storage": 1,
}  # fmt: skip
# No name in a pickle is ever imported. A file with one of these is refused too, since it is unsafe to open elsewhere.
_HOSTILE = re.compile(
    r"(os|posix|nt|sys|subprocess|shutil|socket|runpy|importlib|pty|ctypes|webbrowser)\..*|_?io\.open"
    r"|(builtins|__builtin__)\.(eval|exec|compile|open|__import__)"
)
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# What parsing arbitrary bytes as a pickle or a zip file can raise.
_PARSE_ERRORS = (
    ArithmeticError, AssertionError, AttributeError, EOFError, LookupError, MemoryError, RuntimeError, TypeError,
    ValueError, pickle.UnpicklingError, struct.error, zipfile.BadZipFile, zlib.error,
)  # fmt: skip

_Bytes = bytes | memoryview


def read_torch_file(path: Path, *, weights: bool = False) -> Any:
    """Return the content of a `torch.save` file.

    Tensors become arrays, a Namespace a dict, and harmless objects such as a `torch.device` None. The arrays are
    mapped from the file, unless they are `weights`: those are read, and must meet a zip's checksums. Beside weights,
    an object of any other class becomes an `Unbuilt`.
    """
    with _open(path) as file, naming_damage(path):
        head = file.peek(2)
        if not head.startswith(TORCH_SIGNATURES):
            raise UserError(f"{path} is not a torch.save file. Check the path, or download it again.")
        read_container = _read_zip if head.startswith(b"PK") else _read_legacy
        content, read = read_container(file, path, weights)
        return _resolved(content, read)


def file_offset(array: np.ndarray) -> int | None:
    """Return where in its file an array from `read_torch_file` begins, or None if it is not mapped."""
    source = array.base.obj if isinstance(array.base, memoryview) else array.base
    if not isinstance(source, mmap.mmap):
        return None
    return array.ctypes.data - np.frombuffer(source, np.uint8).ctypes.data


def read_pickle(path: Path) -> Any:
    """Return the content of a plain pickle. Python 2's strings are taken as Latin-1."""
    with _open(path) as file, naming_damage(path):
        return _Unpickler(file, path).load()


def read_pickled_arrays(path: Path) -> Any:
    """Return a plain pickle of one example, with NumPy's arrays of numbers and PyTorch's tensors as arrays."""
    with _open(path) as file, naming_damage(path):
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise UserError(f"{path} is {OVERSIZED}. Write it again with fewer or smaller frames.")
        return _arrays(_Unpickler(file, path).load(), path)


@contextlib.contextmanager
def naming_damage(path: Path, *other_errors: type[Exception]) -> Iterator[None]:
    """Turn whatever parsing a damaged file raises into an error that names the file."""
    errors: tuple[type[Exception], ...] = (*_PARSE_ERRORS, *other_errors)
    try:
        yield
    except errors as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error


def refusal(path: Path, name: str, *, weights: bool) -> UserError:
    """Return the error for a file whose content only the function or class `name` could build."""
    if weights:
        remedy = "in PyTorch and save the tensors alone, with torch.save(model.state_dict(), ...)"
    else:
        remedy = "in Python and save it again with only dicts, lists, strings, numbers and tensors"
    return UserError(
        f"{path} is a pickle that wants to run {name}; nothing was run. If you trust the file, load it {remedy}."
    )


@dataclasses.dataclass(frozen=True)
class Unbuilt:
    """An object that a pickle holds and that was not built, such as a scheduler."""

    name: str  # The name of its class, or of the function that would build it.


@dataclasses.dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """A view of a storage whose bytes are read later: in a legacy file they follow the pickle."""

    storage: Any  # A `_Storage`, or in a plain pickle a `_Blob`.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype | None = None  # Set if it is not the storage's.

    def array(self, data: _Bytes) -> np.ndarray:
        dtype = self.storage.dtype if self.dtype is None else self.dtype
        size = dtype.itemsize
        # The constructor checks that the view stays inside `data`.
        return np.ndarray(self.shape, dtype, data, self.offset * size, [s * size for s in self.strides])


class _Inert:
    """A stand-in for a harmless object. It only keeps what that would have been made from."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Foreign:
    """A stand-in for any other class or function, and for what that would make. It keeps only a mapping's items."""

    name = ""
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Foreign":
        self = super().__new__(cls)
        self.items = {}
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Foreign":
        return type(self)()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def _ignore(self, content: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


def _foreign(name: str) -> type[_Foreign]:
    return type("Foreign", (_Foreign,), {"name": name})


class _Namespace(dict):
    def __setstate__(self, state: Any) -> None:
        self.update(state)


class _Scripted(_Namespace):
    """A module of a TorchScript archive, as its attributes."""


class _Array(_Inert):
    """A NumPy array. Up to protocol 4 its contents are its state, and from then on its arguments."""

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
    """Return the array of a pickled dtype and its bytes, or None unless it holds numbers or text."""
    kind = np.dtype(f"{dtype.state[1]}{dtype.args[0]}")  # the byte order, then a code such as f8
    raw = data.encode("latin1") if isinstance(data, str) else data
    return np.ndarray(shape, kind, raw, order=order) if kind.kind in "biufU" else None


def _scalar(dtype: _Inert, data: str | bytes) -> Any:
    array = _numbers(dtype, data, ())
    return None if array is None else array.item()


def _tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Any:
    if isinstance(storage, _Storage) and storage.dtype.kind == "S":
        return _foreign("torch._utils._rebuild_tensor_v2 for complex numbers")()
    return _Tensor(storage, offset, shape, strides)


def _typed_tensor(*arguments: Any) -> Any:
    storage, offset, shape, strides, _requires_grad, _hooks, dtype = arguments[:7]
    return _Tensor(storage, offset, shape, strides, dtype) if isinstance(dtype, np.dtype) else dtype()


# What stands in for each name that a pickle may use.
_ALLOWED: dict[str, Any] = {
    "collections.Counter": dict,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": collections.defaultdict,
    "argparse.Namespace": _Namespace,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _class, arguments, _state: rebuild(*arguments),
    "torch.storage.UntypedStorage": "ByteStorage",
    **{f"torch.{name}": name for name in _OTHER_STORAGE_BYTES},
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"{module}.{kind.__name__}": kind for module in ("builtins", "__builtin__") for kind in (int, float, set)},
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
    """An unpickler that imports nothing, and builds only stand-ins.

    It builds on the pure Python unpickler: in the C one, a damaged memo index can allocate gigabytes.
    """

    def __init__(self, file: IO[bytes], path: Path, weights: bool = False) -> None:
        super().__init__(file, encoding="latin1")
        self._path, self._weights = path, weights
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name in _ALLOWED:
            return _ALLOWED[full_name]
        if module.partition(".")[0] == "__torch__":
            return _Scripted
        if self._weights and not _HOSTILE.fullmatch(full_name):
            return _foreign(full_name)
        raise refusal(self._path, full_name, weights=self._weights)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # A legacy file keeps the source of each torch.nn.Module's class.
            return pid[1]
        _, storage_class, key, *_ = pid
        if storage_class in _OTHER_STORAGE_BYTES:
            dtype = np.dtype(f"S{_OTHER_STORAGE_BYTES[storage_class]}")
        else:
            dtype = STORAGE_DTYPES[storage_class]
        return self.storages.setdefault(key, _Storage(key, dtype))


def _open(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def _map(file: IO[bytes]) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _read_zip(file: IO[bytes], path: Path, weights: bool) -> tuple[Any, Callable[[str], _Bytes]]:
    """Return a zip container's content, and a function that reads a storage's bytes by its key."""
    archive = zipfile.ZipFile(file)
    mapped = _map(file)
    pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    if not pickles:
        raise UserError(
            f"{path} is a zip archive, but not one from torch.save. Unpack it and give {_content_name(weights)}."
        )

    folder = pickles[0].removesuffix("data.pkl")

    @functools.cache
    def read(name: str, checked: bool) -> _Bytes:
        member = archive.getinfo(folder + name)
        # After `torch.serialization.set_crc32_options(False)`, every checksum is written as 0.
        if (checked and member.CRC != 0) or member.compress_type != zipfile.ZIP_STORED:
            return archive.read(member)
        # A member's header has 30 bytes, of which the last four give the lengths of two fields that follow it.
        start = member.header_offset + 30 + sum(struct.unpack_from("<HH", mapped, member.header_offset + 26))
        data = mapped[start : start + member.file_size]
        return bytes(data) if checked else data

    if f"{folder}byteorder" in archive.namelist() and read("byteorder", checked=True) == b"big":
        raise UserError(f"{path} was saved on a big-endian machine. Load it in PyTorch here, and save it again.")
    content = _Unpickler(io.BytesIO(read("data.pkl", checked=True)), path, weights).load()
    return content, lambda key: read(f"data/{key}", checked=weights)


def _read_legacy(file: IO[bytes], path: Path, weights: bool) -> tuple[Any, Callable[[str], _Bytes]]:
    """Return a legacy container's content, and a function that reads a storage's bytes by its key.

    It has five pickles (magic number, version, platform, content, storage keys), then each storage's length and bytes.
    """
    unpickler = functools.partial(_Unpickler, file, path, weights)
    if unpickler().load() != LEGACY_MAGIC:
        raise UserError(
            f"{path} is a plain pickle, not a torch.save file. Give the file that holds {_content_name(weights)}."
        )
    for _ in range(2):
        unpickler().load()
    main = unpickler()
    content = main.load()
    keys = unpickler().load()
    rest = memoryview(file.read()) if weights else _map(file)[file.tell() :]
    blobs = {}
    for key in keys:
        end = 8 + struct.unpack_from("<Q", rest)[0] * main.storages[key].dtype.itemsize
        if end > len(rest):
            raise EOFError("it ends in the middle of a tensor")
        blobs[key] = rest[8:end]
        rest = rest[end:]
    return content, blobs.__getitem__


def _content_name(weights: bool) -> str:
    return "the weights" if weights else "the data"


def _resolved(value: Any, read: Callable[[str], _Bytes]) -> Any:
    """Replace the stand-ins in a `torch.save` file's content with arrays and plain values."""
    if isinstance(value, _Tensor):
        return value.array(read(value.storage.key))
    if isinstance(value, _Foreign):
        return _resolved(value.items, read) if value.items else Unbuilt(value.name)
    if isinstance(value, _Scripted):
        return {name: _resolved(tensor, read) for name, tensor in _tensors_below(value, "")}
    if isinstance(value, dict):
        return {key: _resolved(item, read) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_resolved(item, read) for item in value)
    return None if isinstance(value, _Inert) else value


def _tensors_below(module: _Scripted, prefix: str) -> Iterator[tuple[str, _Tensor]]:
    for name, value in module.items():
        if isinstance(value, _Scripted):
            yield from _tensors_below(value, f"{prefix}{name}.")
        elif isinstance(value, _Tensor):
            yield f"{prefix}{name}", value


def _arrays(value: Any, path: Path) -> Any:
    """Replace the stand-ins in a plain pickle's content with arrays and plain values."""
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
