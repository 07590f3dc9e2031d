"""Exports VLP-MABSA."""

import dataclasses
from collections.abc import Collection

import numpy as np

from vlp_jax.console import log
from vlp_jax.models.bart import POSITION_OFFSET
from vlp_jax.recipes.mabsa.model import TEXT_START, MabsaConfig
from vlp_jax.recipes.mabsa.tokens import ADDED
from vlp_jax.recipes.mabsa.weights import MABSA, key_table, pointer_prefix
from vlp_jax.weights.export import CONFIG, Documents, Exporter, Trunk, Writing, made_up
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.trunks import BART_EXPORTER, bart_json
from vlp_jax.weights.uniter import ORIGINAL_CLASSES, ORIGINAL_WIDTH

_POSITIONS, _MASK_SIDE = "trunk/encoder/positions", 512


def _write(config: MabsaConfig, weights: Weights, layout: str | None) -> Writing:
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
    return Writing(config, weights | made_up(MABSA, config, whole), key_table(whole), buffers)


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


MABSA_EXPORTER = Exporter(MABSA, _write, _describe, lambda config: [Trunk(BART_EXPORTER, config.trunk)])
