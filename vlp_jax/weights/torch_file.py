"""Reads the weights in safetensors and `torch.save` files, without PyTorch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from vlp_jax.data import pickles
from vlp_jax.errors import UserError

_SAFETENSORS_DTYPES = {
    code: pickles.STORAGE_DTYPES[f"{storage}Storage"]
    for code, storage in {
        "F64": "Double", "F32": "Float", "F16": "Half", "BF16": "BFloat16",
        "I64": "Long", "I32": "Int", "I16": "Short", "I8": "Char", "U8": "Byte", "BOOL": "Bool",
    }.items()
}  # fmt: skip
_WRAPPER_KEYS = ("model_dict", "state_dict", "model")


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
    with pickles.naming_damage(path, safetensors.SafetensorError):
        return {
            name: np.frombuffer(view["data"], _SAFETENSORS_DTYPES[view["dtype"]]).reshape(view["shape"])
            for name, view in safetensors.deserialize(path.read_bytes())
        }


def _state_dict(content: Any, path: Path) -> tuple[dict[str, np.ndarray], str | None]:
    content = content if isinstance(content, Mapping) else {}
    wrapper = next((key for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)), None)
    items = (content[wrapper] if wrapper else content).items()
    tensors = {str(name): value for name, value in items if isinstance(value, np.ndarray)}
    if not tensors:
        raise UserError(
            f"{path} holds no named weights (a train_state file has only optimiser state). "
            "Give the model's file, such as model_step_N.pt."
        )
    return tensors, wrapper
