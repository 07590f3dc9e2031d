"""BERT's model family: its key table, its import and export, and its counterpart in `transformers`.

The systems that are built on BERT make their own families from these parts.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from vlp_jax.backbones.bert.model import BertConfig, BertWithHead
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.weights.family import Backbone, Counterpart, ExportPlan, ImportPlan, ModelFamily, Outputs, UnfitError
from vlp_jax.weights.sizes import checked_activation, checked_heads, heads_of_stack
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Tensors, Weights, layer_norm, linear, stacked, tie, under, untied
from vlp_jax.weights.verify import random_texts, tensors_beside

BERT_TOKENIZERS = {28996: "google-bert/bert-base-cased"}  # The originals' bare checkpoints were trained with this.
MLM_DECODER = "cls.predictions.decoder.weight"
_PREFIXES = ("bert.", "uniter.", "")


# The key table.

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


def key_table(config: BertConfig, prefix: str) -> Table:
    """Return the key table of a BERT with its word head, in a file that has the trunk under `prefix`."""
    return with_mlm_head(under("trunk/", prefix, trunk_table(config)), "trunk/")


def trunk_table(config: BertConfig) -> Table:
    """Return the entries of a `Bert`, with no prefix on either side."""
    return [
        Entry("embeddings/words", "embeddings.word_embeddings.weight"),
        Entry("embeddings/positions", "embeddings.position_embeddings.weight"),
        Entry("embeddings/types", "embeddings.token_type_embeddings.weight"),
        *layer_norm("embeddings/norm", "embeddings.LayerNorm"),
        *stacked("encoder/layer_{}/", "encoder.layer.{}.", config.layers, _BLOCK),
        *linear("pooler", "pooler.dense"),
    ]


def with_mlm_head(table: Table, trunk: str) -> Table:
    """Add the head that is tied to the word table of the trunk at the path `trunk`."""
    return [
        *tie(table, f"{trunk}embeddings/words", MLM_DECODER),
        *transform_table("mlm_head", "cls.predictions.transform"),
        Entry("mlm_head/bias", "cls.predictions.bias"),
    ]


def transform_table(head: str, theirs: str, dense: str = "dense", norm: str = "LayerNorm") -> Table:
    """Return the entries of the `Transform` with which a head begins."""
    dense_entries = linear(f"{head}/transform/dense", f"{theirs}.{dense}")
    return dense_entries + layer_norm(f"{head}/transform/norm", f"{theirs}.{norm}")


# Import.


def trunk_prefix(source: TorchCheckpoint) -> str | None:
    """Return the prefix under which a file has its BERT, or None if it has none."""
    return next((prefix for prefix in _PREFIXES if source.has(f"{prefix}encoder.layer.")), None)


def read_trunk(source: TorchCheckpoint, prefix: str, heads: int | None) -> tuple[BertConfig, bool]:
    """Return the config of the BERT under `prefix`, and whether its number of heads is a guess.

    Sizes come from the tensors, and the rest from the file's config.
    """
    stated = source.config
    if stated.get("model_type", "bert") != "bert" or stated.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(f"{source.origin} is a {stated.get('model_type')} model, not plain BERT. Choose a BERT model.")
    if stated.get("is_decoder"):
        raise UserError(f"{source.origin} is a decoder (is_decoder in its config). Choose a BERT that is an encoder.")
    vocab_size, width = source.matrix_shape(f"{prefix}embeddings.word_embeddings.weight")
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
        layers=source.count_layers(f"{prefix}encoder.layer"),
        heads=checked_heads(source, width, heads),
        ffn_width=source.matrix_shape(f"{prefix}encoder.layer.0.intermediate.dense.weight")[0],
        positions=source.matrix_shape(f"{prefix}embeddings.position_embeddings.weight")[0],
        token_types=source.matrix_shape(f"{prefix}embeddings.token_type_embeddings.weight")[0],
        activation=checked_activation(source, stated.get("hidden_act", "gelu"), "hidden_act"),
        norm_eps=stated.get("layer_norm_eps", 1e-12),
        init_std=stated.get("initializer_range", 0.02),
    )
    return config, heads is None


def read_only_trunk(source: TorchCheckpoint, heads: Sequence[int]) -> tuple[str, BertConfig, bool]:
    """Return the prefix of a file's only BERT, and what `read_trunk` does.

    The config of such a file states that BERT's depth, so a file with fewer layers is incomplete.
    """
    prefix = trunk_prefix(source) or ""
    config, heads_assumed = read_trunk(source, prefix, heads_of_stack(heads, 0))
    layers = max(config.layers, source.config.get("num_hidden_layers", 0))
    return prefix, dataclasses.replace(config, layers=layers), heads_assumed


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix, config, heads_assumed = read_only_trunk(source, heads)
    table = key_table(config, prefix)
    if source.config.get("tie_word_embeddings") is False:  # Then the head's matrix is no copy of the word table.
        table = untied(table)
    optional = ("trunk/pooler/", "mlm_head/")
    return ImportPlan(config, table, optional, config.vocab_size, heads_assumed=heads_assumed)


# Export.


def _write(config: BertConfig, weights: Weights, layout: str | None) -> ExportPlan:
    """Write a model with its head as `BertForMaskedLM` has it, and one without as `BertModel` does."""
    if "mlm_head/bias" in weights:
        return ExportPlan(config, weights, key_table(config, "bert."))
    return ExportPlan(config, weights, under("trunk/", "", trunk_table(config)))


def bert_json(config: BertConfig) -> dict[str, Any]:
    """Return the config.json that `transformers` reads."""
    return {"model_type": "bert"} | bert_sizes(config)


def bert_sizes(config: BertConfig) -> dict[str, Any]:
    """Return a config.json as UNITER writes it.

    It has no `model_type`, with which `transformers` would take the file for a BERT that has no weights.
    """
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


def require_early_activation(config: BertConfig) -> None:
    """Refuse an activation that the originals' copies of BERT lack: they are older than `quick_gelu`."""
    if config.activation not in ("gelu", "relu", "swish"):
        raise UnfitError(f"it lacks the activation {config.activation}")


# The counterpart in `transformers`.


def _adapt(backbone: Backbone, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    state = tensors_beside(tensors, "embeddings.position_embeddings.weight", backbone.name_mark)
    return bert_json(backbone.config), state


def _run_jax(network: BertWithHead, ids_BL: np.ndarray) -> Outputs:
    rows, length = ids_BL.shape
    states_TD = network.trunk(jnp.ravel(ids_BL), jnp.tile(jnp.arange(length), rows), jnp.ones_like(ids_BL))
    if "pooler" not in network.trunk.variables["params"]:
        return {"states": states_TD}
    return {"states": states_TD, "pooled": network.trunk.pool(states_TD[::length])}


def _run_torch(model: Any, ids_BL: Any) -> Outputs:
    output = model(ids_BL)
    return {"states": output.last_hidden_state, "pooled": output.pooler_output}


BERT: ModelFamily = ModelFamily(
    name="bert",
    config_type=BertConfig,
    build=BertWithHead,
    matches=lambda source: trunk_prefix(source) is not None,
    read=_read,
    write=_write,
    config_files=lambda config, *_: {CONFIG: bert_json(config)},
    backbones=lambda config: [Backbone(BERT, config, parts=("trunk/", "mlm_head/"))],
    counterpart=Counterpart(_adapt, random_texts, _run_jax, _run_torch),
    tokenizer_type=TextTokenizer,
    usual_tokenizers=BERT_TOKENIZERS,
)
