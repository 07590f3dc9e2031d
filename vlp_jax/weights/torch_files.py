"""Reads and writes the weights in safetensors and `torch.save` files, without PyTorch."""

import dataclasses
import json
import math
import pickle
import stat
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from vlp_jax.data import pickles
from vlp_jax.data.pickles import LEGACY_MAGIC, STORAGE_DTYPES
from vlp_jax.errors import UserError, some

_SAFETENSORS_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8", "BOOL": "bool",
}  # fmt: skip
MAPPED_BYTES = 64 << 20  # A tensor of this size, such as a large word table, stays in its safetensors file.
_WRAPPER_KEYS = ("model_dict", "state_dict", "model", "model_state_dict", "module")

# The header of a legacy `torch.save` file.
_PROTOCOL = 2
_VERSION = 1001
_PLATFORM = {"protocol_version": _VERSION, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
_STORAGES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Return a file's state dict in the stored types, out of its wrapper if it has one.

    Only large tensors stay mapped, so that of those only the rows which are used are ever read.
    """
    tensors = read_wrapped(path)[0]
    if not is_safetensors(path):
        return tensors
    return {name: tensor if tensor.nbytes >= MAPPED_BYTES else tensor.copy() for name, tensor in tensors.items()}


def read_wrapped(path: Path) -> tuple[dict[str, np.ndarray], str | None]:
    """Return a file's state dict, and the key under which the file has it, if any. A safetensors file is mapped."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
    if is_safetensors(path):
        return _read_safetensors(path), None
    if head.startswith(pickles.TORCH_SIGNATURES):
        return _state_dict(pickles.read_torch_file(path, weights=True), path)
    raise UserError(f"{path} is neither a safetensors nor a torch.save file. Check the path, or download it again.")


def is_safetensors(path: Path) -> bool:
    """Say whether a file begins as safetensors do: with eight bytes of length, and then JSON."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def write_safetensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str] | None = None) -> None:
    """Write a safetensors file as a stream. `safetensors.numpy.save` would hold the whole file twice over."""
    arrays = _contiguous(tensors)
    path.touch()
    usual_mode = stat.S_IMODE(path.stat().st_mode)
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(0, str(error), path.name) from error
    path.chmod(usual_mode)  # The library lets only the owner read its files.


def write_torch_file(path: Path, content: Any) -> None:
    """Write a `torch.save` file in the legacy container, which every release of PyTorch reads.

    Most of the originals pin a release that has no other. Arrays become tensors, and one array under several names is
    stored once, as a tied tensor is.
    """
    with path.open("wb") as file:
        for header in (LEGACY_MAGIC, _VERSION, _PLATFORM):
            pickle.dump(header, file, _PROTOCOL)
        pickler = _Pickler(file)
        pickler.dump(content)
        stored = dict(sorted(pickler.stored.values(), key=lambda pair: pair[0]))
        pickle.dump(list(stored), file, _PROTOCOL)
        for array in stored.values():
            file.write(struct.pack("<Q", array.size if array.dtype in _STORAGES else array.nbytes))
            file.write(array.tobytes())


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Return a file's tensors. They are mapped, so that only those which are used are ever read."""
    tensors: dict[str, np.ndarray] = {}
    with pickles.naming_damage(path, safetensors.SafetensorError), path.open("rb") as file:
        safetensors.safe_open(path, "numpy")  # The library checks the header against the file, but cannot map a tensor.
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        contents = np.asarray(np.memmap(file, np.uint8, "c"))
        for name, entry in sorted(header.items()):
            if entry["dtype"] not in _SAFETENSORS_DTYPES:
                raise UserError(f"{path}: {name} has the number type {entry['dtype']}. Save the model in a float type.")
            start, end = (data_start + offset for offset in entry["data_offsets"])
            dtype = pickles.DTYPES[_SAFETENSORS_DTYPES[entry["dtype"]]]
            tensors[name] = contents[start:end].view(dtype).reshape(entry["shape"])
    return tensors


def _state_dict(content: Any, path: Path) -> tuple[dict[str, np.ndarray], str | None]:
    """Return the tensors in a `torch.save` file's content, and the key that wraps them."""
    if isinstance(content, pickles.Unbuilt):
        raise pickles.refusal(path, content.name, weights=True)
    content = content if isinstance(content, Mapping) else {}
    wrapper = _wrapper(content, path)
    state = content[wrapper] if wrapper else content
    tensors = {str(name): value for name, value in state.items() if isinstance(value, np.ndarray)}
    for name, value in state.items():
        holds_weights = not tensors or name in _WRAPPER_KEYS or str(name).endswith((".weight", ".bias"))
        if isinstance(value, pickles.Unbuilt) and holds_weights:  # a whole module, or a quantised or sharded tensor
            raise pickles.refusal(path, value.name, weights=True)
    if not tensors:
        raise UserError(
            f"{path} holds no named weights (a train_state file has only optimiser state). "
            "Give the model's file, such as model_step_N.pt."
        )
    return tensors, wrapper


def _wrapper(content: Mapping[Any, Any], path: Path) -> str | None:
    """Return the key under which a checkpoint has its state dict: a usual one, or else the only one that fits."""
    for key in _WRAPPER_KEYS:
        if isinstance(content.get(key), Mapping) and any(isinstance(v, np.ndarray) for v in content[key].values()):
            return key
    if _is_state_dict(content):
        return None
    keys = [key for key, value in content.items() if isinstance(key, str) and _is_state_dict(value)]
    if len(keys) > 1:
        raise UserError(f"{path} holds several state dicts ({some(keys)}). Save the one that you want by itself.")
    return keys[0] if keys else None


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return any("." in str(name) and isinstance(tensor, np.ndarray) for name, tensor in value.items())


def _contiguous(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the tensors in row-major order, with one copy for all the names of a tied tensor."""
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    copies = {key: np.asarray(tensor, order="C") for key, tensor in distinct.items()}  # This keeps a scalar a scalar.
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


@dataclasses.dataclass(frozen=True)
class _Global:
    """A name in a module that need not be installed, or with `arguments` a call of it."""

    module: str
    name: str
    arguments: tuple[Any, ...] | None = None


@dataclasses.dataclass(frozen=True)
class _StorageReference:
    """The persistent id by which a pickled tensor refers to its bytes, which follow the pickle."""

    identity: tuple[Any, ...]


class _Pickler(pickle._Pickler):
    """A pickler that writes arrays as PyTorch's tensors.

    It builds on the pure Python pickler, since the C one refers only to what it can import.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, _PROTOCOL)
        self._file = file  # This protocol has no frames, so the base class holds nothing back.
        self.stored: dict[int, tuple[str, np.ndarray]] = {}

    def persistent_id(self, value: Any) -> Any:
        return value.identity if isinstance(value, _StorageReference) else None

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        value = self._tensor(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, _Global):
            return super().save(value, save_persistent_id)  # type: ignore[misc]
        self._file.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        if value.arguments is not None:
            self.save(value.arguments)
            self._file.write(pickle.REDUCE)

    def _tensor(self, array: np.ndarray) -> _Global:
        """Return the call by which PyTorch rebuilds this array, and note its bytes in `stored`."""
        key, _ = self.stored.setdefault(id(array), (str(len(self.stored)), array))
        strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
        view = (0, array.shape, strides, False, _Global("collections", "OrderedDict", ()))
        if array.dtype in _STORAGES:
            storage_class = _Global("torch", _STORAGES[array.dtype])
            storage = _StorageReference(("storage", storage_class, key, "cpu", array.size, None))
            return _Global("torch._utils", "_rebuild_tensor_v2", (storage, *view))
        storage = _StorageReference(("storage", _Global("torch", "ByteStorage"), key, "cpu", array.nbytes, None))
        return _Global("torch._utils", "_rebuild_tensor_v3", (storage, *view, _Global("torch", array.dtype.name)))
