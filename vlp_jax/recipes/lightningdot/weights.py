"""The key table of LightningDOT."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from vlp_jax.backbones.bert import weights
from vlp_jax.backbones.bert.weights import BERT, bert_sizes, require_fixed_bert
from vlp_jax.backbones.uniter.weights import HEADS, read_features, trunk_table, with_heads
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.weights.family import CONFIG, Backbone, Documents, ExportPlan, ImportPlan, ModelFamily
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Table, Weights, layer_norm, linear, under

_PROJECTION = [*linear("expand", "0"), *layer_norm("norm", "2"), *linear("output", "3")]


def key_table(config: TwoTowerConfig, prefix: str = "bert.") -> Table:
    """Pre-training files have the prefix "bert.", and fine-tuned ones have none."""
    projection = under("projection/", "encode_proj.", _PROJECTION if config.project_dim else [])
    text = [*under("trunk/", "bert.", weights.trunk_table(config.text)), *projection]
    image = [*under("trunk/", "bert.", trunk_table(config.image)), *projection]
    towers = [*under("text/", f"{prefix}txt_model.", text), *under("image/", f"{prefix}img_model.", image)]
    return with_heads(towers, "image/trunk/")


def _prefix(tensors: Mapping[str, np.ndarray]) -> str | None:
    towers = {prefix: (f"{prefix}txt_model.", f"{prefix}img_model.") for prefix in ("bert.", "")}
    return next((prefix for prefix in towers if any(name.startswith(towers[prefix]) for name in tensors)), None)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix = _prefix(source.tensors) or ""
    text, assumed = weights.read_trunk(source, f"{prefix}txt_model.bert.", heads[0] if heads else None)
    image, _ = weights.read_trunk(source, f"{prefix}img_model.bert.", heads[-1] if heads else None)
    if text.width != image.width:
        raise UserError(f"{source.origin} has towers {text.width} and {image.width} wide. They must be equally wide.")
    features = read_features(source, f"{prefix}img_model.bert.")
    projected = any(".encode_proj." in name for name in source.tensors)
    project_dim = weights.matrix_shape(source, f"{prefix}txt_model.encode_proj.3.weight")[0] if projected else 0
    config = TwoTowerConfig(text, image, features.width, features.classes, project_dim)
    optional = (*HEADS, "text/trunk/pooler/", "image/trunk/pooler/")
    return ImportPlan(config, key_table(config, prefix), optional, text.vocab_size, features, assumed)


_IMAGE_TOKEN = 101  # The original's loaders give the image tower this id, whatever the vocabulary.
_WORDS, _POSITIONS = "image/trunk/embeddings/words", "image/trunk/embeddings/positions"
_NEVER = -1e4  # as a logit


def _write(config: TwoTowerConfig, weights: Weights, layout: str | None) -> ExportPlan:
    """With heads it is a pre-training file, which fine-tuning and evaluation also take."""
    require_fixed_bert(config.image)
    if config.image_token != _IMAGE_TOKEN:
        config, weights = _with_fixed_token(config, weights)
    if any(path.startswith(HEADS) for path in weights):
        return ExportPlan(config, weights, key_table(config))
    towers = [dataclasses.replace(e, copies=()) for e in key_table(config, "") if not e.ours.startswith(HEADS)]
    return ExportPlan(config, weights, towers, wrapper="model_dict")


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


def _trunks(config: TwoTowerConfig) -> list[Backbone]:
    lacks = ("a retrieval projection",) if config.project_dim else ()
    caveat = ""
    if config.score == "cosine" and not lacks:
        caveat = "This model scores by cosine. Divide last_hidden_state[:, 0] by its length to get a text's vector."
    return [
        Backbone(BERT, config.text, within="text/", theirs="txt_model.", lacks=lacks, caveat=caveat),
        Backbone(BERT, config.image, within="image/", theirs="img_model."),
    ]


LIGHTNINGDOT: ModelFamily = ModelFamily(
    name="lightningdot",
    config_type=TwoTowerConfig,
    build=TwoTowers,
    matches=lambda tensors: _prefix(tensors) is not None,
    read=_read,
    write=_write,
    describe=_describe,
    backbones=_trunks,
)
