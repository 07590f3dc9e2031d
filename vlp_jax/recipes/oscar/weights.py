"""The key table of Oscar, and what a checkpoint's flags say about its inputs."""

import argparse
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pydantic

from vlp_jax.backbones.bert import weights
from vlp_jax.backbones.bert.weights import BERT, bert_json, require_early_activation
from vlp_jax.console import log
from vlp_jax.data.pickles import read_saved
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.errors import UserError
from vlp_jax.recipes.oscar.model import BOX_COLUMNS, ClassifierConfig, MaskType, Oscar, OscarConfig
from vlp_jax.recipes.oscar.views import Lengths
from vlp_jax.weights.family import CONFIG, Backbone, Documents, ExportPlan, ImportPlan, ModelFamily
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, under

FLAGS_FILE, _DECODER = "training_args.bin", "cls.predictions.decoder.weight"


class _Flags(pydantic.BaseModel):
    """Those of a fine-tuning run that decide what the model reads, with the published recipes' values."""

    max_seq_length: int = pydantic.Field(70, ge=3)
    max_seq_a_length: int = pydantic.Field(40, ge=3)
    max_gen_length: int = pydantic.Field(20, ge=3)
    max_img_seq_length: int = pydantic.Field(50, ge=1)
    add_od_labels: bool = True
    do_lower_case: bool | None = None
    att_mask_type: MaskType = "CLR"
    scst: bool = False


def key_table(config: OscarConfig, prefix: str = "bert.") -> Table:
    trunk = [*weights.trunk_table(config.trunk), *linear("regions/features", "img_embedding")]
    table = under("trunk/", prefix, trunk + (layer_norm("regions/norm", "LayerNorm") if config.region_norm_eps else []))
    if config.head == "tied":
        return weights.with_mlm_head(table, "trunk/")
    if config.head:
        theirs = "" if config.head == "2020" else "cls.predictions."
        table += linear("mlm_head/transform/dense", f"{theirs}transform.dense")
        table += layer_norm("mlm_head/transform/norm", f"{theirs}transform.LayerNorm")
        table += [
            Entry("decoder", f"{theirs}decoder.weight"),
            *([Entry("mlm_head/bias", f"{theirs}bias")] if theirs else []),
        ]
    if config.classifier and config.classifier.hidden_scale:
        return [*table, *linear("match_head/hidden", "classifier.0"), *linear("match_head/output", "classifier.2")]
    return table + (linear("match_head/output", "classifier") if config.classifier else [])


def _matches(tensors: Mapping[str, np.ndarray]) -> bool:
    return f"{weights.trunk_prefix(tensors)}img_embedding.weight" in tensors


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix, trunk, assumed = weights.read_only_trunk(source, heads)
    width = weights.matrix_shape(source, f"{prefix}img_embedding.weight")[1] - BOX_COLUMNS
    if width < 1:
        raise UserError(
            f"{source.origin} reads too few values of a region to hold a box. Use a model of Oscar's layout."
        )
    output = next((name for name in ("classifier.weight", "classifier.2.weight") if name in source.tensors), None)
    labels: Any = weights.matrix_shape(source, output)[0] if output else None
    head = None if labels in (1, 2) else _head(source)
    # Pre-training also has a head that tells matching tags from others.
    captions = head and not any(name.startswith("cls.seq_relationship.") for name in source.tensors)
    task: Any = "retrieval" if labels in (1, 2) else "captioning" if captions else "pretraining"
    flags = _Flags() if task == "pretraining" else _read_flags(source)

    classifier, text = None, flags.max_seq_length
    if task == "retrieval":
        hidden = weights.matrix_shape(source, "classifier.0.weight")[0] if output == "classifier.2.weight" else 0
        classifier = ClassifierConfig(labels, hidden // trunk.width, flags.att_mask_type)
    elif flags.scst and head != "2020":  # In 2021, SCST saves the length of a decoding example.
        text += flags.max_seq_a_length - flags.max_gen_length
    lengths = Lengths(text, flags.max_seq_a_length, flags.max_gen_length, flags.add_od_labels)
    eps = source.config.get("img_layer_norm_eps", 1e-12) if f"{prefix}LayerNorm.weight" in source.tensors else None
    config = OscarConfig(trunk, width, task, head, classifier, eps, lengths, flags.max_img_seq_length)
    log.info(f"{source.origin} was trained for {task}" + (", by the 2020 release" if head == "2020" else ""))
    optional = () if classifier else ("trunk/pooler/",)
    features = FeatureInfo(ORIGINAL_DETECTOR, width, 0)
    if flags.add_od_labels:
        features = features.with_tags()
    return ImportPlan(
        config, key_table(config, prefix), optional, trunk.vocab_size, features, assumed, flags.do_lower_case
    )


def _head(source: TorchCheckpoint) -> Any:
    if any(name.startswith(("transform.", "decoder.")) for name in source.tensors):
        return "2020"
    if not any(name.startswith("cls.predictions.") for name in source.tensors):
        return None
    return "tied" if source.config.get("tie_weights") or _DECODER not in source.tensors else "untied"


def _read_flags(source: TorchCheckpoint) -> _Flags:
    if not (path := source.find(FLAGS_FILE)):
        log.warning(
            f"{source.origin} has no {FLAGS_FILE} beside it, so it is taken to have the published lengths and tags."
        )
        return _Flags()
    try:
        return _Flags.model_validate(read_saved(path))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"{path} does not hold Oscar's flags ({' '.join(map(str, fault['loc']))}: {fault['msg']}). "
            "Restore it, or move it away to use the published lengths."
        ) from error


_KERNEL, _BIAS = "trunk/regions/features/kernel", "trunk/regions/features/bias"
_SPECIALS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}


def _write(config: OscarConfig, weights: Weights, layout: str | None) -> ExportPlan:
    require_early_activation(config.trunk)
    if config.standardised:
        config, weights = dataclasses.replace(config, standardised=False), _unstandardised(weights)
        log.info("Folded the features' mean and deviation into img_embedding.")
    return ExportPlan(config, weights, key_table(config))


def _unstandardised(weights: Weights) -> Weights:
    rest = dict(weights)
    mean_F, deviation_F = (rest.pop(f"trunk/regions/fixed_{name}") for name in ("mean", "deviation"))
    kernel_FD = rest[_KERNEL].astype(np.float64)
    kernel_FD[:-BOX_COLUMNS] /= deviation_F[:, None]
    bias_D = rest[_BIAS] - mean_F @ kernel_FD[:-BOX_COLUMNS]
    return rest | {_KERNEL: kernel_FD.astype(np.float32), _BIAS: bias_D.astype(np.float32)}


def _describe(config: OscarConfig, card: ModelCard, names: Collection[str]) -> Documents:
    classifier, lengths = config.classifier or ClassifierConfig(), config.lengths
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
    if (classifier.labels, classifier.mask) != (ClassifierConfig.labels, ClassifierConfig.mask):
        log.warning(
            f"Give the original --num_labels {classifier.labels} --att_mask_type {classifier.mask}: "
            "its evaluation does not take them from the checkpoint."
        )
    mlp = {"classifier": "mlp", "cls_hidden_scale": classifier.hidden_scale} if classifier.hidden_scale else {}
    documents: Documents = {CONFIG: bert_json(config.trunk) | shared | mlp}
    documents |= {} if config.task == "pretraining" else {FLAGS_FILE: argparse.Namespace(**shared, **flags)}
    return documents | ({"special_tokens_map.json": _SPECIALS, "added_tokens.json": {}} if card.tokenizer else {})


OSCAR: ModelFamily = ModelFamily(
    name="oscar",
    config_type=OscarConfig,
    build=Oscar,
    matches=_matches,
    read=_read,
    write=_write,
    describe=_describe,
    backbones=lambda config: [Backbone(BERT, config.trunk)],
)
