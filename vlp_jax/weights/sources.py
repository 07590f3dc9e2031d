"""Finds the weights, config and tokeniser that a file, folder or hub name stands for."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files, hub
from vlp_jax.errors import UserError, some
from vlp_jax.weights.torch_file import read_wrapped

_WEIGHT_FILES = (
    *("model.safetensors", "pytorch_model.bin", "model.pt"),
    *("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
)
_RENAMES = ((r"^module\.", ""), (r"\.gamma$", ".weight"), (r"\.beta$", ".bias"))


@dataclasses.dataclass(frozen=True)
class Source:
    origin: str  # for messages
    tensors: dict[str, np.ndarray]
    config: dict[str, Any]  # Hugging Face's config.json or UNITER's log/model.json; empty if there is none
    find: Callable[[str], Path | None]  # another file of the same model, by name
    file: Path = Path()  # of the tensors
    wrapper: str | None = None  # the key under which the file has them
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)  # the file's own name for each of `tensors`


def file_finder(source: str) -> Callable[[str], Path | None]:
    """Looks for files by name in a folder, beside a file, or in a hub model."""
    path = Path(source).expanduser()
    if not path.exists():
        if not hub.is_name(source):
            raise UserError(f"{source} does not exist. Give a file, a folder or a Hugging Face model name.")
        return lambda name: hub.fetch(source, name)
    folder = path if path.is_dir() else path.parent
    return lambda name: folder / name if (folder / name).is_file() else None


def open_source(source: str) -> Source:
    find = file_finder(source)
    path = Path(source).expanduser()
    weights = path if path.is_file() else next(filter(None, map(find, _WEIGHT_FILES)), None) or _search_folder(path)
    config = find("config.json")
    run_config = weights.resolve().parent.parent / "log" / "model.json"
    if config is None and run_config.is_file():
        config = run_config
    stored, wrapper = read_wrapped(weights)
    spellings = {modern_name(name): name for name in stored}
    tensors = {name: stored[spelt] for name, spelt in spellings.items()}
    origin = str(weights) if path.exists() else source
    return Source(origin, tensors, files.read_options(config) if config else {}, find, weights, wrapper, spellings)


def _search_folder(folder: Path) -> Path:
    """The last step or epoch of an original's run folder, or a folder's only weights file."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a file or folder here, and the hub has no weights of that name. Check it.")
    saves = [*folder.glob("ckpt/model_step_*.pt"), *folder.glob("model_step_*.pt")]
    steps = {int(number): path for path in saves if (number := path.stem.rpartition("_")[2]).isdecimal()}
    steps |= {int(p.suffix[1:]): p for p in folder.glob("pytorch_model.bin.*") if p.suffix[1:].isdecimal()}
    if steps:
        return steps[max(steps)]
    found = sorted(path for path in folder.glob("*") if path.suffix in (".safetensors", ".pt", ".pth", ".bin"))
    if len(found) == 1:
        return found[0]
    problem = f"several weights files ({some([path.name for path in found])})" if found else "no weights file"
    raise UserError(f"{folder} has {problem}. Give the path of the file itself.")


def modern_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
