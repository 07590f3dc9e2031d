"""Exports ChengyuBERT's affection models."""

import dataclasses
from collections.abc import Collection

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.idioms.labels import CLASSES
from vlp_jax.recipes.affection.model import AffectionConfig, Head
from vlp_jax.recipes.affection.variants import VARIANTS
from vlp_jax.recipes.affection.weights import AFFECTION, CANDIDATES, class_weight_names, key_table
from vlp_jax.weights.export import CONFIG, Documents, Exporter, Trunk, UnfitError, Writing, made_up
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.trunks import BERT_EXPORTER, bert_json

_IDIOM_ROWS = 33237  # len_idiom_vocab in all published configs. The original drops idioms with larger ids.


def _write(config: AffectionConfig, weights: Weights, layout: str | None) -> Writing:
    if config.variant not in VARIANTS.values():
        raise UnfitError(f"{config.variant.name} is not among its {len(VARIANTS)} variants")
    if config.variant.latent and not config.idiom_rows:
        if len(set(config.candidates)) < len(config.candidates):
            raise UnfitError("two candidate idioms have one id, and would share a vector")
        config = dataclasses.replace(config, idiom_rows=max(_IDIOM_ROWS, 1 + max(config.candidates)))
        table_ID = np.zeros((config.idiom_rows, config.trunk.width), np.float32)
        table_ID[list(config.candidates)] = weights["idioms"]
        weights = weights | {"idioms": table_ID}
        log.info(f"Spread the candidates' vectors over a table of {config.idiom_rows:,} idioms, by their ids.")

    own = {head.name: head for head in config.heads}
    heads = tuple(own.get(name, Head(name, (0.0,) * len(classes))) for name, classes in CLASSES[config.project].items())
    whole, names = dataclasses.replace(config, heads=heads), class_weight_names(config.project)
    buffers: Weights = {"bert.embeddings.position_ids": np.arange(config.trunk.positions, dtype=np.int64)[None]}
    buffers |= {} if config.focal else {names[head.name]: np.array(head.weights, np.float32) for head in heads}
    buffers |= {CANDIDATES: np.array(config.candidates, np.int64)} if config.variant.latent else {}
    return Writing(config, weights | made_up(AFFECTION, config, whole), key_table(whole), buffers)


def _describe(config: AffectionConfig, card: ModelCard, names: Collection[str]) -> Documents:
    options = {
        "project": config.project,
        "model": f"affection-{config.variant.name}",
        "use_context": config.use_context,
        "use_focal": config.focal,
        "max_txt_len": config.max_txt_len,
    } | ({"len_idiom_vocab": config.idiom_rows} if config.idiom_rows else {})
    return {CONFIG: bert_json(config.trunk) | options, "hps.json": options}


AFFECTION_EXPORTER = Exporter(AFFECTION, _write, _describe, lambda config: [Trunk(BERT_EXPORTER, config.trunk)])
