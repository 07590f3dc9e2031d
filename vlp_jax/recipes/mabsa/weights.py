"""The key table of VLP-MABSA, and how a file tells its task and the order of its tokens."""

from collections.abc import Mapping, Sequence
from typing import get_args

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.byte_pairs import read_byte_pairs
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.errors import UserError
from vlp_jax.recipes.mabsa.model import Mabsa, MabsaConfig, Trained
from vlp_jax.recipes.mabsa.tokens import ADDED, ADDED_ROWS, NAMES, Layout, Tokens, Tuned
from vlp_jax.weights import bart
from vlp_jax.weights.bert import matrix_shape
from vlp_jax.weights.convert import BART_PIECES, Kind, Reading
from vlp_jax.weights.sources import Source
from vlp_jax.weights.tables import Entry, Table, linear

_WORDS, _PROJECTION = "encoder.embed_tokens.weight", "encoder.embed_images.linear"
_MRM = "mrm_decoder.mrm_head"
_DECODERS = [f"{task}_decoder.decoder." for task in ("mlm", "mrm", "span", "anp_generate", "senti")]
_STABLE_TOKENS = 14  # These have had the meaning that they have in the layout of 2022 since the first commit.


def key_table(config: MabsaConfig) -> Table:
    pretraining = config.task == "pretraining"
    table = bart.trunk_table(config.trunk, _WORDS, "encoder.", _DECODERS if pretraining else ["decoder.decoder."])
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


def _read(source: Source, heads: Sequence[int]) -> Reading:
    decoder = next((p for p in _DECODERS if f"{p}embed_positions.weight" in source.tensors), "decoder.decoder.")
    trunk, assumed = bart.read_trunk(source, _WORDS, "encoder.", decoder, heads)
    base, pretraining = _base_vocab(source, trunk.vocab_size), decoder in _DECODERS
    task, layout, known = _identify(source, base, trunk.vocab_size, pretraining)
    classes = matrix_shape(source, f"{_MRM}.out_proj.weight")[0] if f"{_MRM}.out_proj.weight" in source.tensors else 0
    width = matrix_shape(source, f"{_PROJECTION}.weight")[1]
    config = MabsaConfig(trunk, base, layout, task, width, classes * pretraining, known_tokens=known)
    optional = ("pointer_head/", "sentiment_head/", "mlm_head/", "anp_head/") if pretraining else ()
    return Reading(config, key_table(config), optional, base, FeatureInfo(ORIGINAL_DETECTOR, width, classes), assumed)


def _base_vocab(source: Source, rows: int) -> int:
    tokenizer = read_byte_pairs(source.find)
    base = len(tokenizer) if tokenizer else BART_PIECES if 0 <= rows - BART_PIECES <= 100 else rows - ADDED_ROWS
    if base < 1 or rows < base + _STABLE_TOKENS:
        raise UserError(
            f"{source.origin} has {rows:,} tokens, too few for BART's vocabulary and VLP-MABSA's own. "
            "Check that the tokeniser beside it is its own."
        )
    return base


def _identify(source: Source, base: int, rows: int, pretraining: bool) -> tuple[Trained, Layout, int]:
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


MABSA = Kind("mabsa", MabsaConfig, Mabsa, _matches, _read, read_byte_pairs)
