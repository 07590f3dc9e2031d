"""VLP-MABSA's model family: its key table, and its import and export with the order of its added tokens.

The original adds 19 tokens to BART's vocabulary, and it changed their order in 2023. A file's `mapping` tensor tells
its task and its order. A run that continues a fine-tuned file's task keeps that order. Any other run moves the rows
into the order of 2023, so that each token keeps its meaning. Files from the original's earliest commits have other
tokens, and training from them keeps the first 14. A new token's embedding is the mean of the pieces of its name.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import get_args

import numpy as np

from vlp_jax.backbones.bart import weights as bart
from vlp_jax.backbones.bart.model import POSITION_OFFSET
from vlp_jax.backbones.uniter.weights import ORIGINAL_CLASSES, ORIGINAL_WIDTH
from vlp_jax.console import log
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.data.tokenizers.byte_pairs import BytePairs
from vlp_jax.errors import UserError
from vlp_jax.recipes.mabsa.model import TEXT_START, Mabsa, MabsaConfig, TrainedTask
from vlp_jax.recipes.mabsa.tokens import ADDED_ROWS, ADDED_TOKENS, TOKEN_NAMES, AddedTokens, FinetuneTask, TokenLayout
from vlp_jax.weights.family import Backbone, ConfigFiles, ExportPlan, ImportPlan, ModelFamily
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, linear

_WORDS = "encoder.embed_tokens.weight"
_PROJECTION = "encoder.embed_images.linear"
_MRM = "mrm_decoder.mrm_head"
_PRETRAINING_DECODERS = [f"{task}_decoder.decoder." for task in ("mlm", "mrm", "span", "anp_generate", "senti")]
_TUNED_DECODER = "decoder.decoder."
_POSITIONS = "trunk/encoder/positions"
_MASK_SIDE = 512  # The side of the causal mask that the original stores.
_STABLE_TOKENS = 14  # These have had the meaning that they have in the layout of 2022 since the first commit.


# The key table.


def key_table(config: MabsaConfig) -> Table:
    """Return the key table of a pre-training file or of a fine-tuned one, as the config's task says."""
    pretraining = config.task == "pretraining"
    decoders = _PRETRAINING_DECODERS if pretraining else [_TUNED_DECODER]
    table = bart.trunk_table(config.trunk, _WORDS, "encoder.", decoders)
    if config.feature_width:
        table += linear("regions/features", _PROJECTION)
    table += _two_layers("pointer_head", f"{_pointer_prefix(pretraining)}encoder_mlp", hidden="0", output="3")
    if pretraining:
        table += _two_layers("sentiment_head", "senti_decoder.senti_head")
        if config.classes:
            table += _two_layers("mrm_head", _MRM)
        table.append(Entry("mlm_head/bias", "mlm_decoder.final_logits_bias"))
        table.append(Entry("anp_head/bias", "anp_generate_decoder.final_logits_bias"))
    return table


def _pointer_prefix(pretraining: bool) -> str:
    return "span_decoder." if pretraining else "decoder."


def _two_layers(ours: str, theirs: str, hidden: str = "dense", output: str = "out_proj") -> Table:
    return linear(f"{ours}/hidden", f"{theirs}.{hidden}") + linear(f"{ours}/output", f"{theirs}.{output}")


# Import.


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    decoders = [prefix for prefix in _PRETRAINING_DECODERS if f"{prefix}embed_positions.weight" in source.tensors]
    pretraining = bool(decoders)
    decoder = decoders[0] if pretraining else _TUNED_DECODER
    trunk, heads_assumed = bart.read_trunk(source, _WORDS, "encoder.", decoder, heads)
    base = _base_vocab(source, trunk.vocab_size)
    task, layout, known_tokens = _identify(source, base, trunk.vocab_size, pretraining=pretraining)
    region_classifier = f"{_MRM}.out_proj.weight"
    classes = source.matrix_shape(region_classifier)[0] if region_classifier in source.tensors else 0
    width = source.matrix_shape(f"{_PROJECTION}.weight")[1]
    config = MabsaConfig(trunk, base, layout, task, width, classes if pretraining else 0, known_tokens=known_tokens)
    optional = ("pointer_head/", "sentiment_head/", "mlm_head/", "anp_head/") if pretraining else ()
    features = FeatureInfo(ORIGINAL_DETECTOR, width, classes)
    return ImportPlan(config, key_table(config), optional, base, features, heads_assumed)


def _base_vocab(source: TorchCheckpoint, rows: int) -> int:
    """Return how many rows of the word table are BART's own pieces. The added tokens follow them."""
    if tokenizer := BytePairs.read(source.find):
        base = len(tokenizer)
    elif 0 <= rows - bart.BART_PIECES <= 100:
        base = bart.BART_PIECES
    else:
        base = rows - ADDED_ROWS
    if base < 1 or rows < base + _STABLE_TOKENS:
        raise UserError(
            f"{source.origin} has {rows:,} tokens, too few for BART's vocabulary and VLP-MABSA's own. "
            "Check that the tokeniser beside it is its own."
        )
    return base


def _identify(
    source: TorchCheckpoint, base: int, rows: int, *, pretraining: bool
) -> tuple[TrainedTask, TokenLayout, int]:
    """Return a file's task, the layout of its added tokens, and how many of those we know.

    Its `mapping` tells: that lists the tokens as which its classes are fed to the decoder.
    """
    mapping = source.tensors.get(f"{_pointer_prefix(pretraining)}mapping")
    if rows == base + ADDED_ROWS:
        if mapping is None and pretraining:
            log.info(f"{source.origin} does not tell the order of its tokens. Taking that of 2023.")
            return "pretraining", "2023", ADDED_TOKENS
        for task in ("pretraining",) if pretraining else get_args(FinetuneTask):
            for layout in TOKEN_NAMES:
                if mapping is not None and mapping.tolist() == list(AddedTokens(base, layout).classes(task).fed):
                    log.info(f"{source.origin} was trained for {task}, with its tokens in the order of {layout}")
                    return task, layout, ADDED_TOKENS
    log.warning(
        f"{source.origin} has other added tokens than the original's two layouts, as its earliest files do. Training "
        f"can start from it, and keeps the first {_STABLE_TOKENS} of them."
    )
    return "pretraining" if pretraining else "other", "2022", _STABLE_TOKENS


# Export.


def _write(config: MabsaConfig, weights: Weights, layout: str | None) -> ExportPlan:
    if config.text_start != TEXT_START:
        config, weights = _with_room_for_an_image(config, weights)
    pretraining = config.task == "pretraining"
    full_config = dataclasses.replace(
        config,
        feature_width=config.feature_width or ORIGINAL_WIDTH,
        classes=(config.classes or ORIGINAL_CLASSES) if pretraining else 0,
    )
    pointer = _pointer_prefix(pretraining)
    causal_LL = np.triu(np.full((_MASK_SIDE, _MASK_SIDE), -np.inf, np.float32), 1)
    buffers: Weights = {f"{pointer}causal_masks": causal_LL}
    if config.known_tokens == ADDED_TOKENS:  # The earliest files' tokens are not known.
        buffers[f"{pointer}mapping"] = np.array(config.tokens.classes(config.task).fed, np.int64)
    weights = weights | MABSA.untrained_weights(config, full_config)
    return ExportPlan(config, weights, key_table(full_config), buffers)


def _with_room_for_an_image(config: MabsaConfig, weights: Weights) -> tuple[MabsaConfig, Weights]:
    """Move the text's positions behind the image's, where the original has them even if it masks the image."""
    table_LD = weights[_POSITIONS].copy()
    table_LD[POSITION_OFFSET:] = np.roll(table_LD[POSITION_OFFSET:], TEXT_START - config.text_start, axis=0)
    config = dataclasses.replace(config, text_start=TEXT_START)
    log.info(f"Moved the text's positions behind the image's. A post may now have {config.most_pieces} pieces.")
    return config, weights | {_POSITIONS: table_LD}


def _config_files(config: MabsaConfig, card: ModelCard, tensor_names: Collection[str]) -> ConfigFiles:
    if not config.feature_width:
        log.warning("This model reads no images. Give the original --text_only 1.")
    if config.layout == "2022" and config.known_tokens == ADDED_TOKENS:
        log.warning("This model has its tokens in the order of 2022. Use the original's commit 2918196, not its last.")
    elif config.task == "masc":
        log.warning("The original's code that has these tokens crashes on masc. The weights load, but it cannot score.")
    heads = {"num_labels": config.classes or ORIGINAL_CLASSES, "classif_dropout": 0.0}
    return {CONFIG: bart.bart_json(config.trunk) | heads}


MABSA: ModelFamily = ModelFamily(
    name="mabsa",
    config_type=MabsaConfig,
    build=Mabsa,
    matches=lambda source: f"{_PROJECTION}.weight" in source.tensors,
    read=_read,
    write=_write,
    config_files=_config_files,
    backbones=lambda config: [Backbone(bart.BART, config.trunk)],
    tokenizer_type=BytePairs,
    usual_tokenizers=bart.BART.usual_tokenizers,
)
