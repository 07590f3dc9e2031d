"""LightningDOT's model family: its key table, and its import and export.

A model without heads is exported as a `model_dict`. If `[CLS]` is not piece 101, export adds its embedding to the image
tower's first position, and the word table grows to at least 102 rows.
"""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from vlp_jax.backbones.bert import weights as bert
from vlp_jax.backbones.uniter import weights as uniter
from vlp_jax.console import log
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.weights.family import Backbone, ConfigFiles, ExportPlan, ImportPlan, ModelFamily
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint
from vlp_jax.weights.tables import Table, Weights, layer_norm, linear, under

_IMAGE_TOKEN = 101  # The original's loaders give the image tower this id, whatever the vocabulary.
_WORDS = "image/trunk/embeddings/words"
_POSITIONS = "image/trunk/embeddings/positions"
_IMPOSSIBLE_LOGIT = -1e4


# The key table.

_PROJECTION = [*linear("expand", "0"), *layer_norm("norm", "2"), *linear("output", "3")]


def key_table(config: TwoTowerConfig, prefix: str = "bert.") -> Table:
    """Return the key table with the heads. Pre-training files have the prefix "bert.", and fine-tuned ones none."""
    return uniter.with_heads(_towers_table(config, prefix), "image/trunk/")


def _towers_table(config: TwoTowerConfig, prefix: str) -> Table:
    projection = under("projection/", "encode_proj.", _PROJECTION) if config.project_dim else []
    text = under("trunk/", "bert.", bert.trunk_table(config.text)) + projection
    image = under("trunk/", "bert.", uniter.trunk_table(config.image)) + projection
    return under("text/", f"{prefix}txt_model.", text) + under("image/", f"{prefix}img_model.", image)


# Import.


def _prefix(source: TorchCheckpoint) -> str | None:
    return next((prefix for prefix in ("bert.", "") if source.has(f"{prefix}txt_model.", f"{prefix}img_model.")), None)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix = _prefix(source) or ""
    text, heads_assumed = bert.read_trunk(source, f"{prefix}txt_model.bert.", heads[0] if heads else None)
    image, _ = bert.read_trunk(source, f"{prefix}img_model.bert.", heads[-1] if heads else None)
    if text.width != image.width:
        raise UserError(f"{source.origin} has towers {text.width} and {image.width} wide. They must be equally wide.")
    features = uniter.feature_info_of(source, f"{prefix}img_model.bert.")
    has_projection = any(".encode_proj." in name for name in source.tensors)
    project_dim = source.matrix_shape(f"{prefix}txt_model.encode_proj.3.weight")[0] if has_projection else 0
    config = TwoTowerConfig(text, image, features.width, features.classes, project_dim)
    optional = (*uniter.HEADS, "text/trunk/pooler/", "image/trunk/pooler/")
    return ImportPlan(config, key_table(config, prefix), optional, text.vocab_size, features, heads_assumed)


# Export.


def _write(config: TwoTowerConfig, weights: Weights, layout: str | None) -> ExportPlan:
    """Write a model with heads as a pre-training file, which fine-tuning and evaluation also take."""
    uniter.require_fixed_bert(config.image)
    uniter.require_no_shortcut(config.shortcut)
    if config.image_token != _IMAGE_TOKEN:
        config, weights = _with_original_image_token(config, weights)
    if any(path.startswith(uniter.HEADS) for path in weights):
        return ExportPlan(config, weights, key_table(config))
    return ExportPlan(config, weights, _towers_table(config, ""), wrapper="model_dict")


def _with_original_image_token(config: TwoTowerConfig, weights: Weights) -> tuple[TwoTowerConfig, Weights]:
    """Return a model that computes the same from the original's image token.

    That token is all that meets the first position, so this row takes the difference. The tied words stay.
    """
    added_rows = max(0, _IMAGE_TOKEN + 1 - config.image.vocab_size)
    words_VD = np.pad(weights[_WORDS], ((0, added_rows), (0, 0)))
    positions_LD = weights[_POSITIONS].copy()
    positions_LD[0] += words_VD[config.image_token] - words_VD[_IMAGE_TOKEN]
    weights = weights | {_WORDS: words_VD, _POSITIONS: positions_LD}
    if "mlm_head/bias" in weights:
        weights["mlm_head/bias"] = np.pad(weights["mlm_head/bias"], (0, added_rows), constant_values=_IMPOSSIBLE_LOGIT)
    log.info(
        f"Folded the image tower's token {config.image_token} into its positions: the original has {_IMAGE_TOKEN}."
    )
    image = dataclasses.replace(config.image, vocab_size=len(words_VD))
    return dataclasses.replace(config, image=image, image_token=_IMAGE_TOKEN), weights


def _config_files(config: TwoTowerConfig, card: ModelCard, tensor_names: Collection[str]) -> ConfigFiles:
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
    image = bert.bert_sizes(config.image) | {"output_hidden_states": False}  # The original has no default for this.
    return {CONFIG: bert.bert_sizes(config.text), "img_config.json": image, "hps.json": options}


def _backbones(config: TwoTowerConfig) -> list[Backbone]:
    lacks = ("a retrieval projection",) if config.project_dim else ()
    caveat = ""
    if config.score == "cosine" and not lacks:
        caveat = "This model scores by cosine. Divide last_hidden_state[:, 0] by its length to get a text's vector."
    return [
        Backbone(bert.BERT, config.text, prefix="text/", name_mark="txt_model.", lacks=lacks, caveat=caveat),
        Backbone(bert.BERT, config.image, prefix="image/", name_mark="img_model."),
    ]


LIGHTNINGDOT = ModelFamily(
    name="lightningdot",
    config_type=TwoTowerConfig,
    build=TwoTowers,
    matches=lambda source: _prefix(source) is not None,
    read=_read,
    write=_write,
    config_files=_config_files,
    backbones=_backbones,
    tokenizer_type=TextTokenizer,
    usual_tokenizers=bert.BERT_TOKENIZERS,
)
