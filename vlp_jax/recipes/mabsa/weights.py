"""The key table of VLP-MABSA, and how a file tells its task and the order of its tokens."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import get_args

import numpy as np

from vlp_jax.backbones.bart import weights
from vlp_jax.backbones.bart.model import POSITION_OFFSET
from vlp_jax.backbones.bart.weights import BART, bart_json
from vlp_jax.backbones.bert.weights import matrix_shape
from vlp_jax.backbones.uniter.weights import ORIGINAL_CLASSES, ORIGINAL_WIDTH
from vlp_jax.console import log
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.data.tokenizers.byte_pairs import read_byte_pairs
from vlp_jax.errors import UserError
from vlp_jax.recipes.mabsa.model import TEXT_START, Mabsa, MabsaConfig, Trained
from vlp_jax.recipes.mabsa.tokens import ADDED, ADDED_ROWS, NAMES, Layout, Tokens, Tuned
from vlp_jax.weights.convert import BART_PIECES
from vlp_jax.weights.family import CONFIG, Backbone, Documents, ExportPlan, ImportPlan, ModelFamily, made_up
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, linear

_WORDS, _PROJECTION = "encoder.embed_tokens.weight", "encoder.embed_images.linear"
_MRM = "mrm_decoder.mrm_head"
_DECODERS = [f"{task}_decoder.decoder." for task in ("mlm", "mrm", "span", "anp_generate", "senti")]
_STABLE_TOKENS = 14  # These have had the meaning that they have in the layout of 2022 since the first commit.


def key_table(config: MabsaConfig) -> Table:
    pretraining = config.task == "pretraining"
    table = weights.trunk_table(config.trunk, _WORDS, "encoder.", _DECODERS if pretraining else ["decoder.decoder."])
    table += linear("regions/features", _PROJECTION) if config.feature_width else []
    table += _two_layers("pointer_head", f"{pointer_prefix(pretraining)}encoder_mlp", "0", "3")
    if pretraining:
        table += _two_layers("sentiment_head", "senti_decoder.senti_head", "dense", "out_proj")
        table += _two_layers("mrm_head", _MRM, "dense", "out_proj") if config.classes else []
        table.append(Entry("mlm_head/bias", "mlm_decoder.final_logits_bias"))
        table.append(Entry("anp_head/bias", "anp_generate_decoder.final_logits_bias"))
    return table


def pointer_prefix(pretraining: bool) -> str:
    return "span_decoder." if pretraining else "decoder."


def _two_layers(ours: str, theirs: str, hidden: str, output: str) -> Table:
    return linear(f"{ours}/hidden", f"{theirs}.{hidden}") + linear(f"{ours}/output", f"{theirs}.{output}")


def _matches(tensors: Mapping[str, np.ndarray]) -> bool:
    return f"{_PROJECTION}.weight" in tensors


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    decoder = next((p for p in _DECODERS if f"{p}embed_positions.weight" in source.tensors), "decoder.decoder.")
    trunk, assumed = weights.read_trunk(source, _WORDS, "encoder.", decoder, heads)
    base, pretraining = _base_vocab(source, trunk.vocab_size), decoder in _DECODERS
    task, layout, known = _identify(source, base, trunk.vocab_size, pretraining)
    classes = matrix_shape(source, f"{_MRM}.out_proj.weight")[0] if f"{_MRM}.out_proj.weight" in source.tensors else 0
    width = matrix_shape(source, f"{_PROJECTION}.weight")[1]
    config = MabsaConfig(trunk, base, layout, task, width, classes * pretraining, known_tokens=known)
    optional = ("pointer_head/", "sentiment_head/", "mlm_head/", "anp_head/") if pretraining else ()
    return ImportPlan(
        config, key_table(config), optional, base, FeatureInfo(ORIGINAL_DETECTOR, width, classes), assumed
    )


def _base_vocab(source: TorchCheckpoint, rows: int) -> int:
    tokenizer = read_byte_pairs(source.find)
    base = len(tokenizer) if tokenizer else BART_PIECES if 0 <= rows - BART_PIECES <= 100 else rows - ADDED_ROWS
    if base < 1 or rows < base + _STABLE_TOKENS:
        raise UserError(
            f"{source.origin} has {rows:,} tokens, too few for BART's vocabulary and VLP-MABSA's own. "
            "Check that the tokeniser beside it is its own."
        )
    return base


def _identify(source: TorchCheckpoint, base: int, rows: int, pretraining: bool) -> tuple[Trained, Layout, int]:
    """The task, the layout, and how many of the added tokens we know: from the tokens that its classes are fed as."""
    mapping = source.tensors.get(f"{pointer_prefix(pretraining)}mapping")
    if rows == base + ADDED_ROWS:
        if mapping is None and pretraining:
            log.info(f"{source.origin} does not tell the order of its tokens. Taking that of 2023.")
            return "pretraining", "2023", ADDED
        for task in ("pretraining",) if pretraining else get_args(Tuned):
            for layout in NAMES:
                if mapping is not None and mapping.tolist() == list(Tokens(base, layout).classes(task).fed):
                    log.info(f"{source.origin} was trained for {task}, with its tokens in the order of {layout}")
                    return task, layout, ADDED
    log.warning(
        f"{source.origin} has other added tokens than the original's two layouts, as its earliest files do. Training "
        f"can start from it, and keeps the first {_STABLE_TOKENS} of them."
    )
    return "pretraining" if pretraining else "other", "2022", _STABLE_TOKENS


_POSITIONS, _MASK_SIDE = "trunk/encoder/positions", 512


def _write(config: MabsaConfig, weights: Weights, layout: str | None) -> ExportPlan:
    if config.text_start != TEXT_START:
        config, weights = _with_room_for_an_image(config, weights)
    pretraining = config.task == "pretraining"
    whole = dataclasses.replace(
        config,
        feature_width=config.feature_width or ORIGINAL_WIDTH,
        classes=(config.classes or ORIGINAL_CLASSES) * pretraining,
    )
    pointer = pointer_prefix(pretraining)
    causal_LL = np.triu(np.full((_MASK_SIDE, _MASK_SIDE), -np.inf, np.float32), 1)
    buffers: Weights = {f"{pointer}causal_masks": causal_LL}
    if config.known_tokens == ADDED:  # The earliest files' tokens are not known.
        buffers[f"{pointer}mapping"] = np.array(config.tokens.classes(config.task).fed, np.int64)
    return ExportPlan(config, weights | made_up(MABSA, config, whole), key_table(whole), buffers)


def _with_room_for_an_image(config: MabsaConfig, weights: Weights) -> tuple[MabsaConfig, Weights]:
    """The original's text begins after the image's positions, even if it masks the image."""
    table_LD = weights[_POSITIONS].copy()
    table_LD[POSITION_OFFSET:] = np.roll(table_LD[POSITION_OFFSET:], TEXT_START - config.text_start, axis=0)
    config = dataclasses.replace(config, text_start=TEXT_START)
    log.info(f"Moved the text's positions behind the image's. A post may now have {config.most_pieces} pieces.")
    return config, weights | {_POSITIONS: table_LD}


def _describe(config: MabsaConfig, card: ModelCard, names: Collection[str]) -> Documents:
    if not config.feature_width:
        log.warning("This model reads no images. Give the original --text_only 1.")
    if config.layout == "2022" and config.known_tokens == ADDED:
        log.warning("This model has its tokens in the order of 2022. Use the original's commit 2918196, not its last.")
    elif config.task == "masc":
        log.warning("The original's code that has these tokens crashes on masc. The weights load, but it cannot score.")
    heads = {"num_labels": config.classes or ORIGINAL_CLASSES, "classif_dropout": 0.0}
    return {CONFIG: bart_json(config.trunk) | heads}


MABSA: ModelFamily = ModelFamily(
    name="mabsa",
    config_type=MabsaConfig,
    build=Mabsa,
    matches=_matches,
    read=_read,
    read_tokenizer=read_byte_pairs,
    write=_write,
    describe=_describe,
    backbones=lambda config: [Backbone(BART, config.trunk)],
)
