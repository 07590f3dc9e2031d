"""BERT's model family: its key table, its import and export, and its counterpart in `transformers`.

The systems that are built on BERT make their own families from these parts. The family also holds BERT's
relatives, such as RoBERTa.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from vlp_jax.backbones.bert import relatives
from vlp_jax.backbones.bert.model import ROBERTAS, BertConfig, BertWithHead, ModelType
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
    table = with_mlm_head(under("trunk/", prefix, trunk_table(config)), "trunk/")
    name = functools.partial(relatives.tensor_name, config.model_type)
    return [
        dataclasses.replace(entry, theirs=name(entry.theirs), copies=tuple(map(name, entry.copies))) for entry in table
    ]


def trunk_table(config: BertConfig) -> Table:
    """Return the entries of a `Bert`, with no prefix on either side."""
    types = [Entry("embeddings/types", "embeddings.token_type_embeddings.weight")] if config.token_types else []
    return [
        Entry("embeddings/words", "embeddings.word_embeddings.weight"),
        Entry("embeddings/positions", "embeddings.position_embeddings.weight"),
        *types,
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


def trunk_prefix(source: TorchCheckpoint, model_type: str = "bert") -> str | None:
    """Return the prefix under which a file has its BERT, or None if it has none."""
    layers = relatives.tensor_name(model_type, "encoder.layer.")
    prefixes = (relatives.usual_prefix(model_type), *_PREFIXES)
    return next((prefix for prefix in prefixes if source.has(prefix + layers)), None)


def read_trunk(
    source: TorchCheckpoint, prefix: str, heads: int | None, model_type: ModelType = "bert"
) -> tuple[BertConfig, bool]:
    """Return the config of the BERT under `prefix`, and whether its number of heads is a guess.

    Sizes come from the tensors, and the rest from the file's config.
    """

    def rows(berts_name: str) -> int:
        return source.matrix_shape(prefix + relatives.tensor_name(model_type, berts_name))[0]

    stated = relatives.berts_options(model_type, source.config)
    if stated.get("model_type", model_type) != model_type:
        raise UserError(f"{source.origin} is a {stated['model_type']} model, not plain BERT. Choose a BERT model.")
    if stated.get("position_embedding_type", "absolute") != "absolute":
        raise UserError(f"{source.origin} has relative positions, unlike plain BERT. Choose one with absolute ones.")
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
        layers=source.count_layers(prefix + relatives.tensor_name(model_type, "encoder.layer")),
        heads=checked_heads(source, width, heads),
        ffn_width=rows("encoder.layer.0.intermediate.dense.weight"),
        positions=rows("embeddings.position_embeddings.weight"),
        token_types=0 if model_type == relatives.DISTILBERT else rows("embeddings.token_type_embeddings.weight"),
        activation=checked_activation(source, stated.get("hidden_act", "gelu"), "hidden_act"),
        norm_eps=stated.get("layer_norm_eps", 1e-12),
        init_std=stated.get("initializer_range", 0.02),
        model_type=model_type,
        padding_id=stated.get("pad_token_id", 1) if model_type in ROBERTAS else 0,
    )
    if not isinstance(config.padding_id, int) or not 0 <= config.first_position < config.positions:
        raise UserError(f"The config of {source.origin} has pad_token_id={config.padding_id}. Give its own config.")
    return dataclasses.replace(config, positions=config.positions - config.first_position), heads is None


def read_only_trunk(
    source: TorchCheckpoint, heads: Sequence[int], model_type: ModelType = "bert"
) -> tuple[str, BertConfig, bool]:
    """Return the prefix of a file's only BERT, and what `read_trunk` does.

    The config of such a file states that BERT's depth, so a file with fewer layers is incomplete.
    """
    prefix = trunk_prefix(source, model_type) or ""
    config, heads_assumed = read_trunk(source, prefix, heads_of_stack(heads, 0), model_type)
    layers = max(config.layers, relatives.berts_options(model_type, source.config).get("num_hidden_layers", 0))
    return prefix, dataclasses.replace(config, layers=layers), heads_assumed


def _matches(source: TorchCheckpoint) -> bool:
    return trunk_prefix(source, relatives.model_type_of(source)) is not None


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    model_type = relatives.model_type_of(source)
    if model_type not in ("bert", *relatives.RELATIVES):
        raise UserError(
            f"{source.origin} is a {model_type} model, whose layers differ from BERT's. Choose a BERT, RoBERTa, XLM-R, "
            "CamemBERT or DistilBERT, such as sentence-transformers/all-MiniLM-L12-v2."
        )
    prefix, config, heads_assumed = read_only_trunk(source, heads, cast(ModelType, model_type))
    table = key_table(config, prefix)
    if source.config.get("tie_word_embeddings") is False:  # Then the head's matrix is no copy of the word table.
        table = untied(table)
    optional = ("trunk/pooler/", "mlm_head/")
    return ImportPlan(config, table, optional, config.vocab_size, heads_assumed=heads_assumed)


# Export.


def _write(config: BertConfig, weights: Weights, layout: str | None) -> ExportPlan:
    """Write a model with its head as `BertForMaskedLM` has it, and one without as `BertModel` does."""
    has_head = "mlm_head/bias" in weights
    table = key_table(config, relatives.usual_prefix(config.model_type) if has_head else "")
    if not has_head:
        table = untied(entry for entry in table if entry.ours.startswith("trunk/"))
    if config.model_type == relatives.DISTILBERT:
        table = [entry for entry in table if not entry.ours.startswith("trunk/pooler/")]
    return ExportPlan(config, weights, table)


def bert_json(config: BertConfig) -> dict[str, Any]:
    """Return the config.json that `transformers` reads."""
    options = {"model_type": config.model_type} | relatives.own_options(config.model_type, bert_sizes(config))
    if config.padding_id or config.model_type in ROBERTAS:
        options["pad_token_id"] = config.padding_id
    return options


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
        "max_position_embeddings": config.first_position + config.positions,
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
    return {"states": output.last_hidden_state, "pooled": output.get("pooler_output")}


BERT: ModelFamily = ModelFamily(
    name="bert",
    config_type=BertConfig,
    build=BertWithHead,
    matches=_matches,
    read=_read,
    write=_write,
    config_files=lambda config, *_: {CONFIG: bert_json(config)},
    backbones=lambda config: [Backbone(BERT, config, parts=("trunk/", "mlm_head/"))],
    counterpart=Counterpart(_adapt, random_texts, _run_jax, _run_torch),
    tokenizer_type=TextTokenizer,
    usual_tokenizers=BERT_TOKENIZERS,
    model_types=relatives.RELATIVES,
)
