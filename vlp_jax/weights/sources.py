"""Opens the PyTorch checkpoint that a file, a folder or a hub name stands for."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from vlp_jax import files, hub
from vlp_jax.errors import UserError, some
from vlp_jax.hub import Finder
from vlp_jax.weights.torch_files import read_wrapped

SAFETENSORS = "model.safetensors"
TORCH_FILE = "pytorch_model.bin"
CONFIG = "config.json"
_INDEX = ".index.json"  # This ends the name of the file that lists a model's shards.
_WEIGHT_FILES = (
    SAFETENSORS, SAFETENSORS + _INDEX, TORCH_FILE, TORCH_FILE + _INDEX, "model.pt",
    "open_clip_model.safetensors", "open_clip_pytorch_model.bin",
)  # fmt: skip
_IN_TOKENIZER_JSON = ("vocab.txt", "vocab.json", "merges.txt")
_RENAMES = (
    (r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.", ""),  # torch.compile's, and other wrappers'
    (r"^(module\.)+", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
)


@dataclasses.dataclass(frozen=True)
class TorchCheckpoint:
    """A PyTorch model as its files have it, and the means to read its sizes off its tensors."""

    origin: str  # What messages call it.
    tensors: dict[str, np.ndarray]  # By `modern_name`.
    config: dict[str, Any]  # Its config.json or its run's log/model.json. It is empty if there is neither.
    find: Finder  # Finds another file of the same model.
    shards: tuple[Path, ...] = ()  # The files of the tensors. Most models have one.
    wrapper: str | None = None  # The key under which the file has the tensors.
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)  # The file's own name for each tensor.

    def has(self, *prefixes: str) -> bool:
        """Say whether any tensor's name begins with one of the prefixes."""
        return any(name.startswith(prefixes) for name in self.tensors)

    def matrix_shape(self, name: str) -> tuple[int, int]:
        """Return a tensor's rows and columns. Refuse a tensor that is missing, or is no matrix."""
        if name not in self.tensors:
            raise UserError(f"{self.origin} lacks {name}. Check that it is a whole model, and of the kind expected.")
        shape = self.tensors[name].shape
        if len(shape) != 2 or 0 in shape:
            raise UserError(f"{self.origin}: {name} has shape {list(shape)}, not a matrix's. Use another copy.")
        return shape[0], shape[1]

    def count_layers(self, module_list: str) -> int:
        """Return the length of a list of modules such as "encoder.layer", counting those that have no tensors."""
        numbered = re.compile(re.escape(module_list) + r"\.(\d{1,3})\.")
        numbers = [int(match[1]) for match in map(numbered.match, self.tensors) if match]
        return 1 + max(numbers, default=-1)


def open_checkpoint(source: str) -> TorchCheckpoint:
    """Read the weights and the config of a file, a folder or a hub model."""
    path = Path(source).expanduser()
    if path.exists():
        find = file_finder(source)
        weights = path if path.is_file() else _first_weights(find) or _search_folder(path)
        origin = str(weights)
    else:
        repository = _repository(source)
        find = functools.partial(_find_on_hub, repository)
        weights = _first_weights(repository.cached) or _first_weights(find) or _search_folder(path)
        origin = source
    config_file = _config_file(weights, find)

    if weights.name.endswith(_INDEX):
        stored, shards = _read_shards(weights, find)
        wrapper = None
    else:
        stored, wrapper = read_wrapped(weights)
        shards = (weights,)
    spellings = {modern_name(name): name for name in stored}
    tensors = {name: stored[spelling] for name, spelling in spellings.items()}
    config = files.read_options(config_file) if config_file else {}
    return TorchCheckpoint(origin, tensors, config, find, shards, wrapper, spellings)


def file_finder(source: str) -> Finder:
    """Return a function that looks for files by name in a folder, beside a file, or in a hub model."""
    path = Path(source).expanduser()
    if not path.exists():
        return functools.partial(_find_on_hub, _repository(source))
    folder = path if path.is_dir() else path.parent
    return lambda name: folder / name if (folder / name).is_file() else None


def modern_name(name: str) -> str:
    """Return a tensor's name without the prefixes of wrappers, and in today's spelling."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def invalid_field(error: pydantic.ValidationError) -> str:
    """Return the dotted name of the first field of a config or record that failed validation."""
    return ".".join(map(str, error.errors()[0]["loc"]))


def _config_file(weights: Path, find: Finder) -> Path | None:
    run_config = weights.resolve().parent.parent / "log" / "model.json"
    return find(CONFIG) or (run_config if run_config.is_file() else None)


def _repository(source: str) -> hub.Repository:
    if not hub.is_name(source):
        raise UserError(f"{source} does not exist. Give a file, a folder or a Hugging Face model name.")
    return hub.Repository(source)


def _find_on_hub(repository: hub.Repository, name: str) -> Path | None:
    try:
        return repository.fetch(name)
    except hub.UnreachableError:
        if name in _IN_TOKENIZER_JSON and repository.cached("tokenizer.json"):
            return None  # The caller goes on to tokenizer.json, which holds the same vocabulary.
        raise


def _first_weights(find: Finder) -> Path | None:
    return next((path for path in map(find, _WEIGHT_FILES) if path), None)


def _read_shards(index: Path, find: Finder) -> tuple[dict[str, np.ndarray], tuple[Path, ...]]:
    """Return the tensors that an index lists, and their files."""
    places = files.read_json_object(index).get("weight_map")
    if not places or not isinstance(places, dict) or not all(map(_is_file_name, places.values())):
        raise UserError(f"{index} has no weight_map from tensors to the files beside it. Download it again.")
    tensors: dict[str, np.ndarray] = {}
    shards = []
    for filename in sorted(set(places.values())):
        shard = find(filename)
        if shard is None:
            raise UserError(f"{index} lists {filename}, which is missing. Copy or download all of the model's files.")
        shard_tensors, _ = read_wrapped(shard)
        listed = [name for name, place in places.items() if place == filename]
        if missing := [name for name in listed if name not in shard_tensors]:
            raise UserError(f"{shard} lacks {some(missing)}, which {index.name} lists. Download both again.")
        tensors |= {name: shard_tensors[name] for name in listed}
        shards.append(shard)
    return tensors, tuple(shards)


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name


def _search_folder(folder: Path) -> Path:
    """Return the last step or epoch of an original's run folder, or else a folder's only weights file."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a file or folder here, and the hub has no weights of that name. Check it.")
    step_files = [*folder.glob("ckpt/model_step_*.pt"), *folder.glob("model_step_*.pt")]
    saves = {path.stem.rpartition("_")[2]: path for path in step_files}
    saves |= {path.suffix[1:]: path for path in folder.glob(f"{TORCH_FILE}.*")}
    numbers = [number for number in saves if number.isdecimal()]
    if numbers:
        return saves[max(numbers, key=int)]
    candidates = sorted(path for path in folder.glob("*") if path.suffix in (".safetensors", ".pt", ".pth", ".bin"))
    if len(candidates) == 1:
        return candidates[0]
    problem = f"several weights files ({some([path.name for path in candidates])})" if candidates else "no weights file"
    raise UserError(f"{folder} has {problem}. Give the path of the file itself.")
