"""The key table of LightningDOT."""

from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.errors import UserError
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.weights import bert, uniter
from vlp_jax.weights.convert import Kind, Reading
from vlp_jax.weights.sources import Source
from vlp_jax.weights.tables import Table, layer_norm, linear, under

_PROJECTION = [*linear("expand", "0"), *layer_norm("norm", "2"), *linear("output", "3")]


def key_table(config: TwoTowerConfig, prefix: str = "bert.") -> Table:
    """Pre-training files have the prefix "bert.", and fine-tuned ones have none."""
    projection = under("projection/", "encode_proj.", _PROJECTION if config.project_dim else [])
    text = [*under("trunk/", "bert.", bert.trunk_table(config.text)), *projection]
    image = [*under("trunk/", "bert.", uniter.trunk_table(config.image)), *projection]
    towers = [*under("text/", f"{prefix}txt_model.", text), *under("image/", f"{prefix}img_model.", image)]
    return uniter.with_heads(towers, "image/trunk/")


def _prefix(tensors: Mapping[str, np.ndarray]) -> str | None:
    towers = {prefix: (f"{prefix}txt_model.", f"{prefix}img_model.") for prefix in ("bert.", "")}
    return next((prefix for prefix in towers if any(name.startswith(towers[prefix]) for name in tensors)), None)


def _read(source: Source, heads: Sequence[int]) -> Reading:
    prefix = _prefix(source.tensors) or ""
    text, assumed = bert.read_trunk(source, f"{prefix}txt_model.bert.", heads[0] if heads else None)
    image, _ = bert.read_trunk(source, f"{prefix}img_model.bert.", heads[-1] if heads else None)
    if text.width != image.width:
        raise UserError(f"{source.origin} has towers {text.width} and {image.width} wide. They must be equally wide.")
    features = uniter.read_features(source, f"{prefix}img_model.bert.")
    projected = any(".encode_proj." in name for name in source.tensors)
    project_dim = bert.matrix_shape(source, f"{prefix}txt_model.encode_proj.3.weight")[0] if projected else 0
    config = TwoTowerConfig(text, image, features.width, features.classes, project_dim)
    optional = (*uniter.HEADS, "text/trunk/pooler/", "image/trunk/pooler/")
    return Reading(config, key_table(config, prefix), optional, text.vocab_size, features, assumed)


LIGHTNINGDOT = Kind("lightningdot", TwoTowerConfig, TwoTowers, lambda tensors: _prefix(tensors) is not None, _read)
