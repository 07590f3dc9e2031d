"""Exports Oscar, as one of its checkpoint folders."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.recipes.oscar.model import BOX_COLUMNS, Classifier, OscarConfig
from vlp_jax.recipes.oscar.weights import FLAGS_FILE, OSCAR, key_table
from vlp_jax.weights.export import CONFIG, Documents, Exporter, Trunk, Writing
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.trunks import BERT_EXPORTER, bert_json, require_early_activation

_KERNEL, _BIAS = "trunk/regions/features/kernel", "trunk/regions/features/bias"
_SPECIALS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}


def _write(config: OscarConfig, weights: Weights, layout: str | None) -> Writing:
    require_early_activation(config.trunk)
    if config.standardised:
        config, weights = dataclasses.replace(config, standardised=False), _unstandardised(weights)
        log.info("Folded the features' mean and deviation into img_embedding.")
    return Writing(config, weights, key_table(config))


def _unstandardised(weights: Weights) -> Weights:
    rest = dict(weights)
    mean_F, deviation_F = (rest.pop(f"trunk/regions/fixed_{name}") for name in ("mean", "deviation"))
    kernel_FD = rest[_KERNEL].astype(np.float64)
    kernel_FD[:-BOX_COLUMNS] /= deviation_F[:, None]
    bias_D = rest[_BIAS] - mean_F @ kernel_FD[:-BOX_COLUMNS]
    return rest | {_KERNEL: kernel_FD.astype(np.float32), _BIAS: bias_D.astype(np.float32)}


def _describe(config: OscarConfig, card: ModelCard, names: Collection[str]) -> Documents:
    classifier, lengths = config.classifier or Classifier(), config.lengths
    shared: dict[str, Any] = {
        "img_feature_dim": config.feature_width + BOX_COLUMNS,
        "img_feature_type": "frcnn",
        "use_img_layernorm": int(config.region_norm_eps is not None),
        "img_layer_norm_eps": config.region_norm_eps or 1e-12,
        "num_labels": classifier.labels,
        "loss_type": "sfmx",
        "tie_weights": config.head == "tied",
    }
    flags = {
        "max_seq_length": lengths.text,
        "max_seq_a_length": lengths.caption,
        "max_gen_length": lengths.generated,
        "max_img_seq_length": config.max_regions,
        "add_od_labels": lengths.tags,
        "att_mask_type": classifier.mask,
        "scst": False,  # which would make the original read max_seq_length as that of decoding
    } | ({"do_lower_case": card.word_pieces.lowercase} if card.word_pieces else {})
    if (classifier.labels, classifier.mask) != (Classifier.labels, Classifier.mask):
        log.warning(
            f"Give the original --num_labels {classifier.labels} --att_mask_type {classifier.mask}: "
            "its evaluation does not take them from the checkpoint."
        )
    mlp = {"classifier": "mlp", "cls_hidden_scale": classifier.hidden_scale} if classifier.hidden_scale else {}
    documents: Documents = {CONFIG: bert_json(config.trunk) | shared | mlp}
    documents |= {} if config.task == "pretraining" else {FLAGS_FILE: argparse.Namespace(**shared, **flags)}
    return documents | ({"special_tokens_map.json": _SPECIALS, "added_tokens.json": {}} if card.tokenizer else {})


OSCAR_EXPORTER = Exporter(OSCAR, _write, _describe, lambda config: [Trunk(BERT_EXPORTER, config.trunk)])
