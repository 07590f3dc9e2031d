"""The key table of BERT, and how its sizes are read from a file."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.backbones.bert.model import BertConfig, BertWithHead
from vlp_jax.errors import UserError, closest
from vlp_jax.nn.layers import ACTIVATIONS
from vlp_jax.weights.family import CONFIG, Backbone, ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, tie, under

_PREFIXES = ("bert.", "uniter.", "")
_HEAD_WIDTH = 64
_BLOCK = [
    *linear("attention/query", "attention.self.query"),
    *linear("attention/key", "attention.self.key"),
    *linear("attention/value", "attention.self.value"),
    *linear("attention/output", "attention.output.dense"),
    *layer_norm("attention_norm", "attention.output.LayerNorm"),
    *linear("ffn_in", "intermediate.dense"),
    *linear("ffn_out", "output.dense"),
    *layer_norm("ffn_norm", "output.LayerNorm"),
]


def trunk_table(config: BertConfig) -> Table:
    return [
        Entry("embeddings/words", "embeddings.word_embeddings.weight"),
        Entry("embeddings/positions", "embeddings.position_embeddings.weight"),
        Entry("embeddings/types", "embeddings.token_type_embeddings.weight"),
        *layer_norm("embeddings/norm", "embeddings.LayerNorm"),
        *(e for i in range(config.layers) for e in under(f"encoder/layer_{i}/", f"encoder.layer.{i}.", _BLOCK)),
        *linear("pooler", "pooler.dense"),
    ]


def with_mlm_head(table: Table, trunk: str) -> Table:
    """Adds the head that is tied to the word table of the trunk at the path `trunk`."""
    return [
        *tie(table, f"{trunk}embeddings/words", "cls.predictions.decoder.weight"),
        *linear("mlm_head/transform/dense", "cls.predictions.transform.dense"),
        *layer_norm("mlm_head/transform/norm", "cls.predictions.transform.LayerNorm"),
        Entry("mlm_head/bias", "cls.predictions.bias"),
    ]


def key_table(config: BertConfig, prefix: str) -> Table:
    return with_mlm_head(under("trunk/", prefix, trunk_table(config)), "trunk/")


def trunk_prefix(tensors: Mapping[str, np.ndarray]) -> str | None:
    return next((p for p in _PREFIXES if any(name.startswith(f"{p}encoder.layer.") for name in tensors)), None)


def matrix_shape(source: TorchCheckpoint, name: str) -> tuple[int, int]:
    if name not in source.tensors:
        raise UserError(f"{source.origin} lacks {name}. Check that it is a whole model, and of the kind expected.")
    shape = source.tensors[name].shape
    if len(shape) != 2 or 0 in shape:
        raise UserError(f"{source.origin}: {name} has shape {list(shape)}, not a matrix's. Use another copy.")
    return shape[0], shape[1]


def checked_heads(source: TorchCheckpoint, width: int, heads: int | None) -> int:
    if heads is None:
        return width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise UserError(f"{source.origin} is {width} wide, which {heads!r} heads cannot share. Correct --heads.")
    return heads


def checked_activation(source: TorchCheckpoint, key: str) -> str:
    activation = source.config.get(key, "gelu")
    if activation not in ACTIVATIONS:
        raise UserError(f"{source.origin}: {key} {activation!r} is unknown. {closest(activation, ACTIVATIONS)}")
    return activation


def read_trunk(source: TorchCheckpoint, prefix: str, heads: int | None) -> tuple[BertConfig, bool]:
    """Sizes come from the tensors and the rest from the config. Also says whether the head count is assumed."""
    stated = source.config
    if stated.get("model_type", "bert") != "bert" or stated.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(f"{source.origin} is a {stated.get('model_type')} model, not plain BERT. Choose a BERT model.")
    if stated.get("is_decoder"):
        raise UserError(f"{source.origin} is a decoder (is_decoder in its config). Choose a BERT that is an encoder.")
    vocab_size, width = matrix_shape(source, f"{prefix}embeddings.word_embeddings.weight")
    layer = re.compile(re.escape(prefix) + r"encoder\.layer\.(\d{1,3})\.")
    layers = 1 + max((int(found[1]) for name in source.tensors if (found := layer.match(name))), default=0)
    if stated.get("hidden_size", width) != width:
        raise UserError(
            f"{source.origin} is {width} wide, but its config says {stated['hidden_size']}. "
            "Give its own config with --model-config."
        )
    if heads is None:
        heads = stated.get("num_attention_heads")
    config = BertConfig(
        vocab_size,
        width,
        layers,
        checked_heads(source, width, heads),
        ffn_width=matrix_shape(source, f"{prefix}encoder.layer.0.intermediate.dense.weight")[0],
        positions=matrix_shape(source, f"{prefix}embeddings.position_embeddings.weight")[0],
        token_types=matrix_shape(source, f"{prefix}embeddings.token_type_embeddings.weight")[0],
        activation=checked_activation(source, "hidden_act"),
        norm_eps=stated.get("layer_norm_eps", 1e-12),
        init_std=stated.get("initializer_range", 0.02),
    )
    return config, heads is None


def read_only_trunk(source: TorchCheckpoint, heads: Sequence[int]) -> tuple[str, BertConfig, bool]:
    """For a file with one trunk, whose config therefore states its depth: a file with fewer layers is incomplete."""
    prefix = trunk_prefix(source.tensors) or ""
    config, assumed = read_trunk(source, prefix, heads[0] if heads else None)
    layers = max(config.layers, source.config.get("num_hidden_layers", 0))
    return prefix, dataclasses.replace(config, layers=layers), assumed


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix, config, assumed = read_only_trunk(source, heads)
    table = key_table(config, prefix)
    if source.config.get("tie_word_embeddings") is False:  # Then the head's matrix is no copy of the word table.
        table = [dataclasses.replace(entry, copies=()) for entry in table]
    return ImportPlan(config, table, ("trunk/pooler/", "mlm_head/"), config.vocab_size, None, assumed)


def bert_sizes(config: BertConfig) -> dict[str, Any]:
    """Without a `model_type`, as UNITER writes them: `transformers` would take its file for a BERT with no weights."""
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "intermediate_size": config.ffn_width,
        "max_position_embeddings": config.positions,
        "type_vocab_size": config.token_types,
        "hidden_act": config.activation,
        "layer_norm_eps": config.norm_eps,
        "initializer_range": config.init_std,
    }


def bert_json(config: BertConfig) -> dict[str, Any]:
    return {"model_type": "bert"} | bert_sizes(config)


def require_early_activation(config: BertConfig) -> None:
    """The originals' copies of BERT are older than `quick_gelu`."""
    if config.activation not in ("gelu", "relu", "swish"):
        raise UnfitError(f"it lacks the activation {config.activation}")


def require_fixed_bert(config: BertConfig) -> None:
    """For UNITER's copy, whose norms do not read the config."""
    require_early_activation(config)
    if config.norm_eps != BertConfig.norm_eps:
        raise UnfitError(f"its norms have the epsilon {BertConfig.norm_eps}, not {config.norm_eps}")


def _write_bert(config: BertConfig, weights: Weights, layout: str | None) -> ExportPlan:
    """With its head as `BertForMaskedLM` has it, and else as `BertModel` does."""
    if "mlm_head/bias" in weights:
        return ExportPlan(config, weights, key_table(config, "bert."))
    table = [dataclasses.replace(e, copies=()) for e in key_table(config, "") if e.ours.startswith("trunk/")]
    return ExportPlan(config, weights, table)


BERT: ModelFamily = ModelFamily(
    name="bert",
    config_type=BertConfig,
    build=BertWithHead,
    matches=lambda tensors: trunk_prefix(tensors) is not None,
    read=_read,
    write=_write_bert,
    describe=lambda config, *_: {CONFIG: bert_json(config)},
    backbones=lambda config: [Backbone(BERT, config, ("trunk/", "mlm_head/"))],
)
