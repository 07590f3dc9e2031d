"""BERT's relatives: RoBERTa, XLM-R, CamemBERT and DistilBERT. They compute what BERT does, from other tables.

RoBERTa and its kin count positions from after the padding id, and have one token type. DistilBERT has no token types
and no pooler. A converted model keeps those tables, so that it exports as it came. A run starts from `as_plain_bert`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from vlp_jax.backbones.bert.model import ROBERTAS, BertConfig
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Weights

DISTILBERT = "distilbert"
RELATIVES = (*ROBERTAS, DISTILBERT)
_POSITIONS = "trunk/embeddings/positions"
_TYPES = "trunk/embeddings/types"
_ROBERTAS_POSITIONS = 514

# Where a relative spells a part of a tensor's name otherwise than BERT. The first match counts.
_ROBERTA_NAMES = {
    "cls.predictions.transform.LayerNorm": "lm_head.layer_norm",
    "cls.predictions.transform": "lm_head",
    "cls.predictions": "lm_head",
}
_DISTILBERT_NAMES = {
    "attention.self.query": "attention.q_lin",
    "attention.self.key": "attention.k_lin",
    "attention.self.value": "attention.v_lin",
    "attention.output.dense": "attention.out_lin",
    "attention.output.LayerNorm": "sa_layer_norm",
    "intermediate.dense": "ffn.lin1",
    "output.dense": "ffn.lin2",
    "output.LayerNorm": "output_layer_norm",
    "cls.predictions.transform.dense": "vocab_transform",
    "cls.predictions.transform.LayerNorm": "vocab_layer_norm",
    "cls.predictions.decoder": "vocab_projector",
    "cls.predictions": "vocab_projector",
}
_DISTILBERT_OPTIONS = {  # Likewise in config.json. It lacks the options that map to None.
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "type_vocab_size": None,
    "layer_norm_eps": None,
}


def model_type_of(source: TorchCheckpoint) -> str:
    """Return the `model_type` in a file's config, or without one, what its tensors show."""
    if "model_type" in source.config:
        return str(source.config["model_type"])
    if source.has("distilbert.", "transformer.layer.0.sa_layer_norm."):
        return DISTILBERT
    rows = [len(source.tensors.get(f"embeddings.{name}_embeddings.weight", ())) for name in ("position", "token_type")]
    return "roberta" if source.has("roberta.") or rows == [_ROBERTAS_POSITIONS, 1] else "bert"


def usual_prefix(model_type: str) -> str:
    """Return the prefix of the trunk in a file that also has a head."""
    return "roberta." if model_type in ROBERTAS else f"{model_type}."


def tensor_name(model_type: str, berts: str) -> str:
    """Return the name that a model of this type has for a tensor of BERT's, or for a list of layers."""
    names: Mapping[str, str] = _ROBERTA_NAMES if model_type in ROBERTAS else {}
    if model_type == DISTILBERT:
        names = _DISTILBERT_NAMES
        berts = berts.replace("encoder.layer", "transformer.layer")
    return next((berts.replace(part, own) for part, own in names.items() if part in berts), berts)


def berts_options(model_type: str, stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json in BERT's words."""
    if model_type == DISTILBERT:
        shared = {key: value for key, value in stated.items() if key not in _DISTILBERT_OPTIONS}
        return shared | {berts: stated[own] for berts, own in _DISTILBERT_OPTIONS.items() if own and own in stated}
    if model_type in ROBERTAS and not stated:
        return {"layer_norm_eps": 1e-5}  # as in every published one
    return dict(stated)


def own_options(model_type: str, berts: Mapping[str, Any]) -> dict[str, Any]:
    """Return BERT's config.json in the words of a model of this type."""
    names = _DISTILBERT_OPTIONS if model_type == DISTILBERT else {}
    return {own: value for key, value in berts.items() if (own := names.get(key, key))}


def as_plain_bert(config: BertConfig, weights: Weights) -> tuple[BertConfig, Weights]:
    """Return a BERT that gives a text the same states, and has the second token type that regions and tags take.

    That type starts as a copy of the first.
    """
    plain = dataclasses.replace(config, model_type="bert", token_types=max(2, config.token_types))
    if plain == config:
        return config, weights
    types_KD = weights.get(_TYPES, np.zeros((1, config.width), np.float32))
    tables = {
        _POSITIONS: weights[_POSITIONS][config.first_position :],
        _TYPES: np.resize(types_KD, (plain.token_types, config.width)),
    }
    return plain, weights | tables
