"""BART's model family: its key table, its import and export, and its counterpart in `transformers`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from vlp_jax.backbones.bart.model import POSITION_OFFSET, BartConfig, PlainBart, StackConfig
from vlp_jax.data.tokenizers.byte_pairs import END, PAD, START, BytePairs
from vlp_jax.errors import UserError
from vlp_jax.nn.attention import CrossRows, Memory
from vlp_jax.weights.family import Backbone, Counterpart, ExportPlan, ImportPlan, ModelFamily, Outputs
from vlp_jax.weights.sizes import checked_activation, checked_heads, heads_of_stack
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Tensors, layer_norm, linear, stacked, under
from vlp_jax.weights.verify import random_texts, tensors_beside

BART_PIECES = 50265  # The size of the released models' vocabulary.
WORDS = "trunk/words"
_WORD_TABLES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")  # These are tied.
_VARIANTS = ("normalize_before", "scale_embedding", "add_final_layer_norm", "static_position_embeddings")


# The key table.


def key_table(config: BartConfig, prefix: str) -> Table:
    """Return the key table of a file of `transformers`, which has the model under `prefix`."""
    return trunk_table(config, f"{prefix}shared.weight", f"{prefix}encoder.", [f"{prefix}decoder."])


def trunk_table(config: BartConfig, words: str, encoder: str, decoders: Sequence[str]) -> Table:
    """Return the entries of a `Bart`, given the name of the word table and the prefixes of the stacks.

    `decoders` are the prefixes under which a file repeats its one decoder.
    """
    word_tables = [f"{prefix}embed_tokens.weight" for prefix in (encoder, *decoders)]
    table = [Entry(WORDS, words, copies=tuple(name for name in word_tables if name != words))]
    table += under("trunk/encoder/", encoder, _stack_table(config.encoder.layers, has_memory=False))
    for entry in _stack_table(config.decoder.layers, has_memory=True):
        name, *copies = (prefix + entry.theirs for prefix in decoders)
        table.append(Entry(f"trunk/decoder/{entry.ours}", name, entry.axes, tuple(copies)))
    return table


def attention_table(ours: str, theirs: str) -> Table:
    """Return the entries of an attention and the norm after it."""
    return [
        *linear(f"{ours}/query", f"{theirs}.q_proj"),
        *linear(f"{ours}/key", f"{theirs}.k_proj"),
        *linear(f"{ours}/value", f"{theirs}.v_proj"),
        *linear(f"{ours}/output", f"{theirs}.out_proj"),
        *layer_norm(f"{ours}_norm", f"{theirs}_layer_norm"),
    ]


def _stack_table(layers: int, *, has_memory: bool) -> Table:
    block = attention_table("attention", "self_attn")
    if has_memory:
        block += attention_table("cross_attention", "encoder_attn")
    block += linear("ffn_in", "fc1") + linear("ffn_out", "fc2") + layer_norm("ffn_norm", "final_layer_norm")
    return [
        Entry("positions", "embed_positions.weight"),
        *layer_norm("norm", "layernorm_embedding"),
        *stacked("layer_{}/", "layers.{}.", layers, block),
    ]


# Import.


def read_trunk(
    source: TorchCheckpoint, words: str, encoder: str, decoder: str, heads: Sequence[int]
) -> tuple[BartConfig, bool]:
    """Return the config of the BART with these names, and whether a number of heads is a guess.

    Sizes come from the tensors, and the rest from the file's config.
    """
    stated = source.config
    if stated.get("model_type", "bart") != "bart" or any(map(stated.get, _VARIANTS)):
        raise UserError(f"{source.origin} is a variant of BART with other norms or embeddings. Choose a plain BART.")
    vocab_size, width = source.matrix_shape(words)
    if stated.get("tie_word_embeddings") is False:
        word_tables = [source.tensors.get(f"{prefix}embed_tokens.weight") for prefix in (encoder, decoder)]
        if any(table is not None and not np.array_equal(table, source.tensors[words]) for table in word_tables):
            raise UserError(f"{source.origin} has a word table for each stack. Choose a BART that shares one.")

    encoder_config, encoder_assumed = _read_stack(source, "encoder", encoder, width, heads_of_stack(heads, 0))
    decoder_config, decoder_assumed = _read_stack(source, "decoder", decoder, width, heads_of_stack(heads, 1))
    config = BartConfig(
        vocab_size,
        width,
        encoder_config,
        decoder_config,
        positions=source.matrix_shape(f"{encoder}embed_positions.weight")[0] - POSITION_OFFSET,
        activation=checked_activation(source, stated.get("activation_function", "gelu"), "activation_function"),
        init_std=stated.get("init_std", 0.02),
    )
    return config, encoder_assumed or decoder_assumed


def _read_stack(
    source: TorchCheckpoint, stack: str, prefix: str, width: int, heads: int | None
) -> tuple[StackConfig, bool]:
    stated = source.config if source.config.get("d_model", width) == width else {}
    if heads is None:
        heads = stated.get(f"{stack}_attention_heads")
    ffn_width = source.matrix_shape(f"{prefix}layers.0.fc1.weight")[0]
    # A file with fewer layers than its config states is incomplete.
    layers = max(source.count_layers(f"{prefix}layers"), stated.get(f"{stack}_layers", 0))
    return StackConfig(layers, checked_heads(source, width, heads), ffn_width), heads is None


def first_layers(config: BartConfig, layers: int) -> BartConfig:
    """Return the config with at most so many layers in each stack."""
    encoder = dataclasses.replace(config.encoder, layers=min(layers, config.encoder.layers))
    decoder = dataclasses.replace(config.decoder, layers=min(layers, config.decoder.layers))
    return dataclasses.replace(config, encoder=encoder, decoder=decoder)


def _prefix(source: TorchCheckpoint) -> str | None:
    cross_attention = "decoder.layers.0.encoder_attn.q_proj.weight"
    return next((prefix for prefix in ("model.", "") if prefix + cross_attention in source.tensors), None)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix = _prefix(source) or ""
    shared, *copies = (prefix + name for name in _WORD_TABLES)
    words = next((name for name in copies if name in source.tensors), shared)
    config, heads_assumed = read_trunk(source, words, f"{prefix}encoder.", f"{prefix}decoder.", heads)
    return ImportPlan(config, key_table(config, prefix), vocab_size=config.vocab_size, heads_assumed=heads_assumed)


# Export.


def bart_json(config: BartConfig) -> dict[str, Any]:
    """Return the config.json that `transformers` reads."""
    fields = {
        "model_type": "bart",
        "is_encoder_decoder": True,
        "vocab_size": config.vocab_size,
        "d_model": config.width,
        "max_position_embeddings": config.positions,
        "extra_pos_embeddings": POSITION_OFFSET,
        "activation_function": config.activation,
        "init_std": config.init_std,
        "bos_token_id": START,
        "pad_token_id": PAD,
        "eos_token_id": END,
    }
    for name, stack in (("encoder", config.encoder), ("decoder", config.decoder)):
        fields[f"{name}_layers"] = stack.layers
        fields[f"{name}_attention_heads"] = stack.heads
        fields[f"{name}_ffn_dim"] = stack.ffn_width
    return fields


# The counterpart in `transformers`.


def _adapt(backbone: Backbone, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    state: dict[str, np.ndarray] = {}
    for stack in ("encoder", "decoder"):
        stack_tensors = tensors_beside(tensors, "embed_positions.weight", f"{stack}.embed_positions")
        state |= {f"{stack}.{name}": tensor for name, tensor in stack_tensors.items()}
    words_VD = state.get("encoder.embed_tokens.weight")
    if words_VD is None:
        words_VD = tensors_beside(tensors, "shared.weight")["shared.weight"]
    return bart_json(backbone.config), dict.fromkeys(_WORD_TABLES, words_VD) | state


def _run_jax(network: PlainBart, ids_BL: np.ndarray) -> Outputs:
    trunk = network.trunk
    rows, length = ids_BL.shape
    positions_T = jnp.tile(jnp.arange(length), rows)
    visible_BLL = jnp.ones((rows, length, length), bool)
    source_TD, target_TD = trunk.look_up(jnp.ravel(ids_BL), jnp.ravel(ids_BL[::-1]))
    encoded_TD = trunk.encoder(source_TD, positions_T, visible_BLL)
    memory = Memory(encoded_TD, visible_BLL, CrossRows(jnp.arange(ids_BL.size).reshape(rows, length)))
    return {"encoder": encoded_TD, "decoder": trunk.decoder(target_TD, positions_T, jnp.tril(visible_BLL), memory)}


def _run_torch(model: Any, ids_BL: Any) -> Outputs:
    output = model(ids_BL, decoder_input_ids=ids_BL.flip(0), use_cache=False)
    return {"encoder": output.encoder_last_hidden_state, "decoder": output.last_hidden_state}


BART: ModelFamily = ModelFamily(
    name="bart",
    config_type=BartConfig,
    build=PlainBart,
    matches=lambda source: _prefix(source) is not None,
    read=_read,
    write=lambda config, weights, layout: ExportPlan(config, weights, key_table(config, "")),
    config_files=lambda config, *_: {CONFIG: bart_json(config)},
    backbones=lambda config: [Backbone(BART, config)],
    counterpart=Counterpart(_adapt, random_texts, _run_jax, _run_torch),
    tokenizer_type=BytePairs,
    usual_tokenizers={BART_PIECES: "facebook/bart-base"},
)
