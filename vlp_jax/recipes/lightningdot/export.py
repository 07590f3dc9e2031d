"""Exports LightningDOT."""

import dataclasses
from collections.abc import Collection

import numpy as np

from vlp_jax.console import log
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT, key_table
from vlp_jax.weights.export import CONFIG, Documents, Exporter, Trunk, Writing
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.trunks import BERT_EXPORTER, bert_sizes, require_fixed_bert
from vlp_jax.weights.uniter import HEADS

_IMAGE_TOKEN = 101  # The original's loaders give the image tower this id, whatever the vocabulary.
_WORDS, _POSITIONS = "image/trunk/embeddings/words", "image/trunk/embeddings/positions"
_NEVER = -1e4  # as a logit


def _write(config: TwoTowerConfig, weights: Weights, layout: str | None) -> Writing:
    """With heads it is a pre-training file, which fine-tuning and evaluation also take."""
    require_fixed_bert(config.image)
    if config.image_token != _IMAGE_TOKEN:
        config, weights = _with_fixed_token(config, weights)
    if any(path.startswith(HEADS) for path in weights):
        return Writing(config, weights, key_table(config))
    towers = [dataclasses.replace(e, copies=()) for e in key_table(config, "") if not e.ours.startswith(HEADS)]
    return Writing(config, weights, towers, wrapper="model_dict")


def _with_fixed_token(config: TwoTowerConfig, weights: Weights) -> tuple[TwoTowerConfig, Weights]:
    """The token is all that meets the first position, so that row takes the difference. The tied words stay."""
    added = max(0, _IMAGE_TOKEN + 1 - config.image.vocab_size)
    words_VD, positions_LD = np.pad(weights[_WORDS], ((0, added), (0, 0))), weights[_POSITIONS].copy()
    positions_LD[0] += words_VD[config.image_token] - words_VD[_IMAGE_TOKEN]
    weights = weights | {_WORDS: words_VD, _POSITIONS: positions_LD}
    if "mlm_head/bias" in weights:
        weights["mlm_head/bias"] = np.pad(weights["mlm_head/bias"], (0, added), constant_values=_NEVER)
    log.info(
        f"Folded the image tower's token {config.image_token} into its positions: the original has {_IMAGE_TOKEN}."
    )
    image = dataclasses.replace(config.image, vocab_size=len(words_VD))
    return dataclasses.replace(config, image=image, image_token=_IMAGE_TOKEN), weights


def _describe(config: TwoTowerConfig, card: ModelCard, names: Collection[str]) -> Documents:
    if config.score == "cosine":
        log.warning(
            "This model scores by cosine, and the original by a plain inner product, which ranks otherwise. "
            "Divide both towers' vectors by their lengths there, or train with --config.model.score=dot."
        )
    if config.temperature != 1:
        log.warning(f"To train it further, divide the scores by {config.temperature}: the original has no temperature.")
    options = {
        "txt_model_type": "bert-base",
        "img_model_type": "uniter-base",
        "project_dim": config.project_dim,
        "cls_concat": "" if config.cls_concat == "none" else config.cls_concat,
        "max_bb": config.max_regions,
    }
    image = bert_sizes(config.image) | {"output_hidden_states": False}  # which its image tower reads without a default
    return {CONFIG: bert_sizes(config.text), "img_config.json": image, "hps.json": options}


def _trunks(config: TwoTowerConfig) -> list[Trunk]:
    lacks = ("a retrieval projection",) if config.project_dim else ()
    caveat = ""
    if config.score == "cosine" and not lacks:
        caveat = "This model scores by cosine. Divide last_hidden_state[:, 0] by its length to get a text's vector."
    return [
        Trunk(BERT_EXPORTER, config.text, within="text/", theirs="txt_model.", lacks=lacks, caveat=caveat),
        Trunk(BERT_EXPORTER, config.image, within="image/", theirs="img_model."),
    ]


LIGHTNINGDOT_EXPORTER = Exporter(LIGHTNINGDOT, _write, _describe, _trunks)
