"""Reads safetensors and `torch.save` files (zip and legacy) without PyTorch and without running their code."""

import collections
import dataclasses
import io
import pickle
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors

from vlp_jax.errors import UserError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES: dict[tuple[str, str], Any] = {  # (torch storage class, safetensors code)
    ("DoubleStorage", "F64"): np.float64,
    ("FloatStorage", "F32"): np.float32,
    ("HalfStorage", "F16"): np.float16,
    ("BFloat16Storage", "BF16"): ml_dtypes.bfloat16,
    ("LongStorage", "I64"): np.int64,
    ("IntStorage", "I32"): np.int32,
    ("ShortStorage", "I16"): np.int16,
    ("CharStorage", "I8"): np.int8,
    ("ByteStorage", "U8"): np.uint8,
    ("BoolStorage", "BOOL"): np.bool_,
}
_STORAGE_DTYPES = {storage: np.dtype(dtype) for (storage, _), dtype in _DTYPES.items()}
_SAFETENSORS_DTYPES = {code: np.dtype(dtype) for (_, code), dtype in _DTYPES.items()}
_WRAPPER_KEYS = ("model_dict", "state_dict", "model")
# What parsing arbitrary bytes as a pickle, a zip or a safetensors file can raise.
_PARSE_ERRORS = (
    ArithmeticError, AssertionError, AttributeError, EOFError, LookupError, MemoryError, NotImplementedError,
    TypeError, ValueError, pickle.UnpicklingError, safetensors.SafetensorError, struct.error, zipfile.BadZipFile,
    zlib.error,
)  # fmt: skip


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """The file's state dict, out of its wrapper if it has one, in the stored types."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
    try:
        if head[8:9] == b"{":
            return _read_safetensors(path)
        if head.startswith(b"PK"):
            return _read_zip(path)
        if head.startswith(b"\x80"):
            return _read_legacy(path)
    except _PARSE_ERRORS as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
    raise UserError(f"{path} is neither a safetensors nor a torch.save file. Check the path, or download it again.")


@dataclasses.dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """A view of a storage whose bytes are read later: in a legacy file they follow the pickle."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def array(self, data: bytes | memoryview) -> np.ndarray:
        size = self.storage.dtype.itemsize
        # The constructor checks that the view stays inside `data`.
        return np.ndarray(self.shape, self.storage.dtype, data, self.offset * size, [s * size for s in self.strides])


class _Inert:
    """Stands in for harmless objects that are saved beside weights, such as the training flags."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_INERT_GLOBALS = {
    "_codecs.encode", "argparse.Namespace", "torch.Size", "torch.device", "pathlib.PosixPath",
    "numpy.dtype", "numpy.ndarray", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct",
}  # fmt: skip


class _Unpickler(pickle._Unpickler):
    """Builds on the pure Python unpickler: in the C one, a damaged memo index can allocate gigabytes."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self._path = path
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name == "collections.OrderedDict":
            return collections.OrderedDict
        if full_name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _Tensor(storage, offset, shape, strides)
        if full_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return name
        if full_name in _INERT_GLOBALS:
            return _Inert
        raise UserError(
            f"{self._path} is a pickle that wants to run {full_name}; nothing was run. If you trust the file, load it "
            "in PyTorch and save the tensors alone, with torch.save(model.state_dict(), ...)."
        )

    def persistent_load(self, pid: Any) -> _Storage:
        _, storage_class, key, *_ = pid
        return self.storages.setdefault(key, _Storage(key, _STORAGE_DTYPES[storage_class]))


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    return {
        name: np.frombuffer(view["data"], _SAFETENSORS_DTYPES[view["dtype"]]).reshape(view["shape"])
        for name, view in safetensors.deserialize(path.read_bytes())
    }


def _read_zip(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if not pickles:
            raise UserError(f"{path} is a zip archive, but not one from torch.save. Unpack it and give the weights.")
        content = _Unpickler(io.BytesIO(archive.read(pickles[0])), path).load()
        folder = pickles[0].removesuffix("data.pkl")
        return _state_dict(content, lambda key: archive.read(f"{folder}data/{key}"), path)


def _read_legacy(path: Path) -> dict[str, np.ndarray]:
    """Five pickles (magic number, version, platform, content, storage keys), then each storage's length and bytes."""
    with path.open("rb") as file:
        if _Unpickler(file, path).load() != _LEGACY_MAGIC:
            raise UserError(f"{path} is a plain pickle, not a torch.save file. Give the file that holds the weights.")
        for _ in range(2):
            _Unpickler(file, path).load()
        unpickler = _Unpickler(file, path)
        content = unpickler.load()
        keys = _Unpickler(file, path).load()
        rest = memoryview(file.read())
    blobs = {}
    for key in keys:
        end = 8 + struct.unpack_from("<Q", rest)[0] * unpickler.storages[key].dtype.itemsize
        if end > len(rest):
            raise EOFError("it ends in the middle of a tensor")
        blobs[key], rest = rest[8:end], rest[end:]
    return _state_dict(content, blobs.__getitem__, path)


def _state_dict(content: Any, read: Callable[[str], bytes | memoryview], path: Path) -> dict[str, np.ndarray]:
    if isinstance(content, Mapping):
        content = next((content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)), content)
    items = content.items() if isinstance(content, Mapping) else ()
    tensors = {str(name): value.array(read(value.storage.key)) for name, value in items if isinstance(value, _Tensor)}
    if not tensors:
        raise UserError(
            f"{path} holds no named weights (a train_state file has only optimiser state). "
            "Give the model's file, such as model_step_N.pt."
        )
    return tensors
