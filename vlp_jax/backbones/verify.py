"""`convert --verify`: checks a converted model against its source, with PyTorch and `transformers` as the judges."""

import importlib
import pickle
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.weights.family import SAVED, Backbone, ModelFamily, family_named
from vlp_jax.weights.folder import Model
from vlp_jax.weights.origin import with_floats
from vlp_jax.weights.sources import TorchCheckpoint, modern_name, open_source
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.torch_files import write_saved

TOLERANCE = 1e-4  # of an output's largest value
_REMEDY = "Nothing was written. Check --kind, --heads and the model's config; without --verify, it converts as it is."


def require_bench() -> None:
    for package in ("torch", "transformers"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise UserError(
                f"--verify needs the bench extra, and {package} cannot be imported. Run `make baselines` and use "
                ".venv-baselines/bin/vlp-jax, or install vlp-jax[bench] in another environment than the cuda extra. "
                "Or convert without --verify."
            ) from error


def verify(name: str, model: Model, families: Sequence[ModelFamily]) -> None:
    assert model.origin
    source, family = open_source(name), family_named(model.card.kind, families)
    theirs = _as_torch_reads(source)
    _check_round_trip(source.origin, model.origin.tensors(model.weights), theirs)

    modern = {modern_name(key): tensor for key, tensor in theirs.items()}
    config = with_floats(model.origin.record.config)
    if config.get("model_type") != model.card.kind:  # Only a plain BERT, BART or CLIP has a config for transformers.
        config = {}
    for trunk in family.backbones(family.config_of(model.card)):
        _check_trunk(source.origin, trunk, model.weights, modern, config)


def _as_torch_reads(source: TorchCheckpoint) -> dict[str, np.ndarray]:
    import safetensors.torch

    state: dict[str, Any] = {}
    try:
        for shard in source.shards:
            with shard.open("rb") as file:
                is_safetensors = file.read(9)[8:] == b"{"
            state |= safetensors.torch.load_file(shard) if is_safetensors else _load(shard)
    except (pickle.UnpicklingError, RuntimeError):
        log.info("  verify: PyTorch would have to run this file's code to open it, so our reading of it is taken")
        return {source.spellings[key]: tensor.astype(np.float32) for key, tensor in source.tensors.items()}
    return _arrays(state[source.wrapper] if source.wrapper else state)


def _load(path: Path) -> Any:
    import torch

    with warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def _arrays(state: Mapping[Any, Any]) -> dict[str, np.ndarray]:
    import torch

    return {str(key): value.detach().float().numpy() for key, value in state.items() if torch.is_tensor(value)}


def _check_round_trip(place: str, exported: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_saved(Path(folder) / SAVED, exported)
        ours = _arrays(_load(Path(folder) / SAVED))
    same = {key for key in ours.keys() & theirs.keys() if np.array_equal(ours[key], theirs[key], equal_nan=True)}
    if unlike := sorted((ours.keys() | theirs.keys()) - same):
        raise UserError(f"Exporting {place} again does not give back {some(unlike)}. {_REMEDY}")
    log.info(f"  verify: exported again and opened by torch.load, all {len(same)} tensors equal the file's")


def _check_trunk(
    place: str, trunk: Backbone, weights: Weights, theirs: Mapping[str, np.ndarray], config: Mapping[str, Any]
) -> None:
    pass

    from vlp_jax.backbones.counterparts import built_from, differences

    title = f"{trunk.within.replace('/', ' ')}{trunk.family.name.upper()}"
    try:
        counterpart = built_from(trunk, theirs, config)
    except KeyError as error:
        raise UserError(f"transformers finds no {error.args[0]} in the {title} of {place}. {_REMEDY}") from error
    except (RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"transformers cannot load the {title} of {place} ({reason}). {_REMEDY}") from error
    found = differences(trunk, weights, counterpart)
    shown = ", ".join(f"{output} {difference:.1e}" for output, difference in found.items())
    if not all(difference <= TOLERANCE for difference in found.values()):
        raise UserError(
            f"The {title} of {place} gives other outputs here than in transformers ({shown} of the largest value; "
            f"at most {TOLERANCE:.0e} is rounding). {_REMEDY}"
        )
    log.info(f"  verify: the {title} gives the outputs of transformers (relative difference: {shown})")
