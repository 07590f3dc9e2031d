"""`convert --verify`: checks a converted model against its source, with PyTorch and `transformers` as the judges.

Both are optional, so they are imported only where they are used. Each backbone's family has a `Counterpart`, which
says how to run it on both sides.

The export is compared with the source under `torch.load`. A source that `weights_only=True` cannot open, such as a
TorchScript archive, is compared as we read it. The source's backbone, or each of LightningDOT's towers, is then loaded
into `transformers` without our key tables, and run on a random input.
"""

import copy
import importlib
import pickle
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vlp_jax.console import log
from vlp_jax.errors import UserError, some
from vlp_jax.nn.parameters import variables
from vlp_jax.weights.family import Backbone, ModelFamily, family_named
from vlp_jax.weights.folder import Model
from vlp_jax.weights.sources import TORCH_FILE, TorchCheckpoint, modern_name, open_checkpoint
from vlp_jax.weights.tables import Tensors, Weights
from vlp_jax.weights.torch_files import is_safetensors, write_torch_file

TOLERANCE = 1e-4  # As a share of an output's largest value.
_TOKENS = 12  # The length of a random text.
_REMEDY = "Nothing was written. Check --kind, --heads and the model's config; without --verify, it converts as it is."


def require_bench() -> None:
    """Refuse to go on without PyTorch and `transformers`."""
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
    """Refuse a model unless it exports as the checkpoint `name`, and its backbones agree with `transformers`."""
    assert model.origin
    source = open_checkpoint(name)
    tensors = _as_torch_reads(source)
    _check_round_trip(source.origin, model.origin.tensors(model.weights), tensors)

    family = family_named(model.card.kind, families)
    tensors = {modern_name(key): tensor for key, tensor in tensors.items()}
    # Only a file that is a plain backbone has a config for transformers.
    is_plain = family.counterpart and family.is_named_in(model.origin.config)
    for backbone in family.backbones(family.config_of(model.card)):
        _check_backbone(source.origin, backbone, model.weights, tensors, model.origin.config if is_plain else {})


def differences(backbone: Backbone, weights: Weights, torch_model: Any) -> dict[str, float]:
    """Return, for each output on a random input, the largest difference as a share of the largest value."""
    import torch

    counterpart = backbone.family.counterpart
    assert counterpart
    inputs = counterpart.inputs(backbone.config, np.random.default_rng(0))
    network = backbone.family.build(backbone.config)
    run = jax.jit(lambda params: network.apply(variables(params), *inputs, method=counterpart.run_jax))
    with jax.default_matmul_precision("highest"):  # A GPU would round to TF32.
        outputs = run(backbone.weights(weights))
    with torch.no_grad():
        references = counterpart.run_torch(torch_model.float().eval(), *map(torch.from_numpy, inputs))

    shares = {}
    for name, output in outputs.items():
        reference = references[name].numpy().ravel()
        shares[name] = float(np.abs(np.ravel(output) - reference).max() / max(np.abs(reference).max(), 1e-30))
    return shares


def random_texts(config: Any, rng: np.random.Generator) -> list[np.ndarray]:
    """Draw a `Counterpart`'s inputs: two rows of ids, without the special ones at either end of a vocabulary."""
    return [rng.integers(3, config.vocab_size - 1, (2, min(_TOKENS, config.positions)))]


def tensors_beside(tensors: Tensors, ending: str, containing: str = "") -> Weights:
    """Return the tensors that share the prefix of the first name with this `ending`, without that prefix.

    A `Counterpart` thus finds its backbone in any file without a key table. It raises KeyError if there is none.
    """
    names = [name for name in tensors if name.endswith(ending) and containing in name]
    if not names:
        raise KeyError(ending)
    prefix = names[0].removesuffix(ending)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _as_torch_reads(source: TorchCheckpoint) -> Weights:
    """Return a checkpoint's tensors in float32, as PyTorch reads them if it can do so without running code."""
    import safetensors.torch

    state: dict[str, Any] = {}
    try:
        for shard in source.shards:
            state |= safetensors.torch.load_file(shard) if is_safetensors(shard) else _torch_load(shard)
    except (pickle.UnpicklingError, RuntimeError):
        log.info("  verify: PyTorch would have to run this file's code to open it, so our reading of it is taken")
        return {source.spellings[key]: tensor.astype(np.float32) for key, tensor in source.tensors.items()}
    return _arrays(state[source.wrapper] if source.wrapper else state)


def _torch_load(path: Path) -> Any:
    import torch

    with warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def _arrays(state: Mapping[Any, Any]) -> Weights:
    import torch

    return {str(key): value.detach().float().numpy() for key, value in state.items() if torch.is_tensor(value)}


def _check_round_trip(place: str, exported: Tensors, tensors: Tensors) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_torch_file(Path(folder) / TORCH_FILE, exported)
        loaded = _arrays(_torch_load(Path(folder) / TORCH_FILE))
    same = {key for key in loaded.keys() & tensors.keys() if np.array_equal(loaded[key], tensors[key], equal_nan=True)}
    if different := sorted((loaded.keys() | tensors.keys()) - same):
        raise UserError(f"Exporting {place} again does not give back {some(different)}. {_REMEDY}")
    log.info(f"  verify: exported again and opened by torch.load, all {len(same)} tensors equal the file's")


def _check_backbone(place: str, backbone: Backbone, weights: Weights, tensors: Tensors, config: dict[str, Any]) -> None:
    title = f"{backbone.prefix.replace('/', ' ')}{backbone.family.name.upper()}"
    try:
        torch_model = _torch_model(backbone, tensors, config)
    except KeyError as error:
        raise UserError(f"transformers finds no {error.args[0]} in the {title} of {place}. {_REMEDY}") from error
    except (RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"transformers cannot load the {title} of {place} ({reason}). {_REMEDY}") from error
    shares = differences(backbone, weights, torch_model)
    summary = ", ".join(f"{output} {share:.1e}" for output, share in shares.items())
    if not all(share <= TOLERANCE for share in shares.values()):
        raise UserError(
            f"The {title} of {place} gives other outputs here than in transformers ({summary} of the largest value; "
            f"at most {TOLERANCE:.0e} is rounding). {_REMEDY}"
        )
    log.info(f"  verify: the {title} gives the outputs of transformers (relative difference: {summary})")


def _torch_model(backbone: Backbone, tensors: Tensors, file_config: dict[str, Any]) -> Any:
    """Build a backbone in `transformers` from a file's tensors, with the file's config or else our reading of it.

    It raises KeyError for a tensor that the file lacks, and RuntimeError for one of another shape.
    """
    import torch
    import transformers

    assert backbone.family.counterpart
    our_config, state = backbone.family.counterpart.adapt(backbone, tensors)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(file_config or our_config))
    model = transformers.AutoModel.from_config(config, dtype=torch.float32)
    names = [name for name in model.state_dict() if name in state or not name.startswith("pooler.")]
    model.load_state_dict({name: torch.tensor(state[name]) for name in names}, strict=False)
    return model
