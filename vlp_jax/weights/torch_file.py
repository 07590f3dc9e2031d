"""Reads the weights in safetensors and `torch.save` files, without PyTorch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from vlp_jax.data import pickles
from vlp_jax.errors import UserError, some

_SAFETENSORS_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8", "BOOL": "bool",
}  # fmt: skip
_WRAPPER_KEYS = ("model_dict", "state_dict", "model", "model_state_dict", "module")


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """The file's state dict, out of its wrapper if it has one, in the stored types."""
    return read_wrapped(path)[0]


def read_wrapped(path: Path) -> tuple[dict[str, np.ndarray], str | None]:
    """The state dict, and the key under which the file has it, if any."""
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
    if head[8:9] == b"{":
        return _read_safetensors(path), None
    if head.startswith(pickles.SAVED_SIGNATURES):
        return _state_dict(pickles.read_saved(path, weights=True), path)
    raise UserError(f"{path} is neither a safetensors nor a torch.save file. Check the path, or download it again.")


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    tensors = {}
    with pickles.naming_damage(path, safetensors.SafetensorError):
        for name, view in safetensors.deserialize(path.read_bytes()):
            if view["dtype"] not in _SAFETENSORS_DTYPES:
                raise UserError(f"{path}: {name} has the number type {view['dtype']}. Save the model in a float type.")
            dtype = pickles.DTYPES[_SAFETENSORS_DTYPES[view["dtype"]]]
            tensors[name] = np.frombuffer(view["data"], dtype).reshape(view["shape"])
    return tensors


def _state_dict(content: Any, path: Path) -> tuple[dict[str, np.ndarray], str | None]:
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
    """Returns the key under which a checkpoint has its state dict: a usual one, or else the only one that fits."""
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
