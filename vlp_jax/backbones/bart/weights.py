"""The key table of BART, and how its sizes are read from a file."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.backbones.bart.model import POSITION_OFFSET, BartConfig, PlainBart, StackConfig
from vlp_jax.backbones.bert.weights import checked_activation, checked_heads, matrix_shape
from vlp_jax.data.tokenizers.byte_pairs import END, PAD, START, read_byte_pairs
from vlp_jax.errors import UserError
from vlp_jax.weights.family import CONFIG, Backbone, ExportPlan, ImportPlan, ModelFamily
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, layer_norm, linear, under

WORDS = "trunk/words"
_VARIANTS = ("normalize_before", "scale_embedding", "add_final_layer_norm", "static_position_embeddings")


def _attention(ours: str, theirs: str) -> Table:
    names = {"query": "q", "key": "k", "value": "v", "output": "out"}
    projections = [e for own, other in names.items() for e in linear(f"{ours}/{own}", f"{theirs}.{other}_proj")]
    return projections + layer_norm(f"{ours}_norm", f"{theirs}_layer_norm")


def _stack_table(layers: int, crosses: bool) -> Table:
    block = _attention("attention", "self_attn") + (_attention("cross_attention", "encoder_attn") if crosses else [])
    block += linear("ffn_in", "fc1") + linear("ffn_out", "fc2") + layer_norm("ffn_norm", "final_layer_norm")
    return [
        Entry("positions", "embed_positions.weight"),
        *layer_norm("norm", "layernorm_embedding"),
        *(entry for i in range(layers) for entry in under(f"layer_{i}/", f"layers.{i}.", block)),
    ]


def trunk_table(config: BartConfig, words: str, encoder: str, decoders: Sequence[str]) -> Table:
    """`decoders` are the prefixes under which a file repeats its one decoder."""
    tied = (name for prefix in (encoder, *decoders) if (name := f"{prefix}embed_tokens.weight") != words)
    decoder = (
        Entry(f"trunk/decoder/{e.ours}", decoders[0] + e.theirs, e.axes, tuple(p + e.theirs for p in decoders[1:]))
        for e in _stack_table(config.decoder.layers, True)
    )
    return [
        Entry(WORDS, words, copies=tuple(tied)),
        *under("trunk/encoder/", encoder, _stack_table(config.encoder.layers, False)),
        *decoder,
    ]


def key_table(config: BartConfig, prefix: str) -> Table:
    return trunk_table(config, f"{prefix}shared.weight", f"{prefix}encoder.", [f"{prefix}decoder."])


def read_trunk(
    source: TorchCheckpoint, words: str, encoder: str, decoder: str, heads: Sequence[int]
) -> tuple[BartConfig, bool]:
    """Sizes come from the tensors and the rest from the config. Also says whether a head count is assumed."""
    stated = source.config
    if stated.get("model_type", "bart") != "bart" or any(map(stated.get, _VARIANTS)):
        raise UserError(f"{source.origin} is a variant of BART with other norms or embeddings. Choose a plain BART.")
    vocab_size, width = matrix_shape(source, words)
    if stated.get("tie_word_embeddings") is False:
        own_tables = [source.tensors.get(f"{prefix}embed_tokens.weight") for prefix in (encoder, decoder)]
        if any(table is not None and not np.array_equal(table, source.tensors[words]) for table in own_tables):
            raise UserError(f"{source.origin} has a word table for each stack. Choose a BART that shares one.")
    stacks, assumed = [], False
    for place, (name, prefix) in enumerate({"encoder": encoder, "decoder": decoder}.items()):
        layer = re.compile(re.escape(prefix) + r"layers\.(\d{1,3})\.")
        layers = 1 + max((int(found[1]) for key in source.tensors if (found := layer.match(key))), default=0)
        own = stated if stated.get("d_model", width) == width else {}
        count = heads[min(place, len(heads) - 1)] if heads else own.get(f"{name}_attention_heads")
        ffn_width = matrix_shape(source, f"{prefix}layers.0.fc1.weight")[0]
        layers = max(layers, own.get(f"{name}_layers", 0))  # A file with fewer layers is incomplete.
        stacks.append(StackConfig(layers, checked_heads(source, width, count), ffn_width))
        assumed |= count is None
    positions = matrix_shape(source, f"{encoder}embed_positions.weight")[0] - POSITION_OFFSET
    activation, init_std = checked_activation(source, "activation_function"), stated.get("init_std", 0.02)
    return BartConfig(vocab_size, width, stacks[0], stacks[1], positions, activation, init_std), assumed


def first_layers(config: BartConfig, layers: int) -> BartConfig:
    encoder, decoder = (dataclasses.replace(s, layers=min(layers, s.layers)) for s in (config.encoder, config.decoder))
    return dataclasses.replace(config, encoder=encoder, decoder=decoder)


def _prefix(tensors: Mapping[str, np.ndarray]) -> str | None:
    return next((p for p in ("model.", "") if f"{p}decoder.layers.0.encoder_attn.q_proj.weight" in tensors), None)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix = _prefix(source.tensors) or ""
    shared, *tied = (f"{prefix}{n}.weight" for n in ("shared", "encoder.embed_tokens", "decoder.embed_tokens"))
    words = next((name for name in tied if name in source.tensors), shared)
    config, assumed = read_trunk(source, words, f"{prefix}encoder.", f"{prefix}decoder.", heads)
    return ImportPlan(config, key_table(config, prefix), (), config.vocab_size, None, assumed)


def bart_json(config: BartConfig) -> dict[str, Any]:
    stated = {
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
        sizes = {"layers": stack.layers, "attention_heads": stack.heads, "ffn_dim": stack.ffn_width}
        stated |= {f"{name}_{key}": size for key, size in sizes.items()}
    return stated


BART: ModelFamily = ModelFamily(
    name="bart",
    config_type=BartConfig,
    build=PlainBart,
    matches=lambda tensors: _prefix(tensors) is not None,
    read=_read,
    read_tokenizer=read_byte_pairs,
    write=lambda config, weights, _: ExportPlan(config, weights, key_table(config, "")),
    describe=lambda config, *_: {CONFIG: bart_json(config)},
    backbones=lambda config: [Backbone(BART, config)],
)
