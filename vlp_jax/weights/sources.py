"""Finds the weights, config and tokeniser that a file, folder or hub name stands for."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files, hub
from vlp_jax.errors import UserError, some
from vlp_jax.weights.torch_files import read_tensors, read_wrapped

_INDEX = ".index.json"  # ends the name of the file that lists a model's shards
_WEIGHT_FILES = (
    *("model.safetensors", f"model.safetensors{_INDEX}", "pytorch_model.bin", f"pytorch_model.bin{_INDEX}", "model.pt"),
    *("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
)
_IN_TOKENIZER_JSON = ("vocab.txt", "vocab.json", "merges.txt")
_RENAMES = (
    (r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.", ""),  # torch.compile's, and other wrappers'
    (r"^(module\.)+", ""),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
)

Finder = Callable[[str], Path | None]


@dataclasses.dataclass(frozen=True)
class TorchCheckpoint:
    origin: str  # for messages
    tensors: dict[str, np.ndarray]
    config: dict[str, Any]  # Hugging Face's config.json or UNITER's log/model.json; empty if there is none
    find: Finder  # another file of the same model, by name
    shards: tuple[Path, ...] = ()  # the files of the tensors; most models have one
    wrapper: str | None = None  # the key under which the file has them
    spellings: dict[str, str] = dataclasses.field(default_factory=dict)  # the file's own name for each of `tensors`


def file_finder(source: str) -> Finder:
    """Returns a function that looks for files by name in a folder, beside a file, or in a hub model."""
    path = Path(source).expanduser()
    if not path.exists():
        return functools.partial(_find_on_hub, _repository(source))
    folder = path if path.is_dir() else path.parent
    return lambda name: folder / name if (folder / name).is_file() else None


def open_source(source: str) -> TorchCheckpoint:
    """Reads the weights and the config of a file, a folder or a hub model."""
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
    config = find("config.json")
    run_config = weights.resolve().parent.parent / "log" / "model.json"
    if config is None and run_config.is_file():
        config = run_config

    if weights.name.endswith(_INDEX):
        stored, shards = _read_shards(weights, find)
        wrapper = None
    else:
        stored, wrapper = read_wrapped(weights)
        shards = (weights,)
    spellings = {modern_name(name): name for name in stored}
    tensors = {name: stored[spelt] for name, spelt in spellings.items()}
    return TorchCheckpoint(
        origin, tensors, files.read_options(config) if config else {}, find, shards, wrapper, spellings
    )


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
    return next(filter(None, map(find, _WEIGHT_FILES)), None)


def _read_shards(index: Path, find: Finder) -> tuple[dict[str, np.ndarray], tuple[Path, ...]]:
    """Returns the tensors that an index lists, and their files."""
    places = files.read_json_object(index).get("weight_map")
    if not places or not isinstance(places, dict) or not all(map(_is_file_name, places.values())):
        raise UserError(f"{index} has no weight_map from tensors to the files beside it. Download it again.")
    tensors: dict[str, np.ndarray] = {}
    shards = []
    for filename in sorted(set(places.values())):
        shard = find(filename)
        if shard is None:
            raise UserError(f"{index} lists {filename}, which is missing. Copy or download all of the model's files.")
        held = read_tensors(shard)
        listed = [name for name, place in places.items() if place == filename]
        if missing := [name for name in listed if name not in held]:
            raise UserError(f"{shard} lacks {some(missing)}, which {index.name} lists. Download both again.")
        tensors |= {name: held[name] for name in listed}
        shards.append(shard)
    return tensors, tuple(shards)


def _is_file_name(name: Any) -> bool:
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name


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
    """Returns a tensor's name without the prefixes of wrappers, and in today's spelling."""
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name
