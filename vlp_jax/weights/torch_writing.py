"""Writes safetensors and `torch.save` files, without PyTorch."""

import dataclasses
import math
import pickle
import stat
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy

from vlp_jax.data.pickles import LEGACY_MAGIC, STORAGE_DTYPES

_PROTOCOL, _VERSION = 2, 1001
_PLATFORM = {"protocol_version": _VERSION, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
_STORAGES = {dtype: name for name, dtype in STORAGE_DTYPES.items()}


def write_safetensors(path: Path, tensors: Mapping[str, Any], metadata: dict[str, str] | None = None) -> None:
    """Streams them, where `safetensors.numpy.save` would hold the whole file twice over."""
    arrays = _dense(tensors)
    path.touch()
    usual = stat.S_IMODE(path.stat().st_mode)
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(0, str(error), path.name) from error
    path.chmod(usual)  # The library lets only the owner read its files.


def write_saved(path: Path, content: Any) -> None:
    """In the legacy container, which every release of PyTorch reads: most of the originals pin one that has no other.

    Arrays become tensors. One array under several names is stored once, as a tied tensor is.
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


def _dense(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """In row-major order, with one copy for all the names of a tied tensor."""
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
class _Storage:
    identity: tuple[Any, ...]


class _Pickler(pickle._Pickler):
    """Builds on the pure Python pickler, since the C one refers only to what it can import."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, _PROTOCOL)
        self._file = file  # This protocol has no frames, so the base class holds nothing back.
        self.stored: dict[int, tuple[str, np.ndarray]] = {}

    def persistent_id(self, value: Any) -> Any:
        return value.identity if isinstance(value, _Storage) else None

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        value = self._tensor(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, _Global):
            return super().save(value, save_persistent_id)  # type: ignore[misc]
        self._file.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        if value.arguments is not None:
            self.save(value.arguments)
            self._file.write(pickle.REDUCE)

    def _tensor(self, array: np.ndarray) -> _Global:
        key, _ = self.stored.setdefault(id(array), (str(len(self.stored)), array))
        strides = tuple(math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim))
        view = (0, array.shape, strides, False, _Global("collections", "OrderedDict", ()))
        if array.dtype in _STORAGES:
            storage = _Storage(("storage", _Global("torch", _STORAGES[array.dtype]), key, "cpu", array.size, None))
            return _Global("torch._utils", "_rebuild_tensor_v2", (storage, *view))
        storage = _Storage(("storage", _Global("torch", "ByteStorage"), key, "cpu", array.nbytes, None))
        return _Global("torch._utils", "_rebuild_tensor_v3", (storage, *view, _Global("torch", array.dtype.name)))
