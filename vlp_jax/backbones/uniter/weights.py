"""The key table of UNITER."""

from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.backbones.bert import weights
from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.bert.weights import BERT, bert_sizes, require_fixed_bert
from vlp_jax.backbones.uniter.model import UniterConfig, UniterWithHeads
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.weights.family import CONFIG, Backbone, ExportPlan, ImportPlan, ModelFamily
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, tie, under

HEADS = ("mlm_head/", "mrfr_head/", "mrc_head/", "itm_head/")
ORIGINAL_WIDTH, ORIGINAL_CLASSES = 2048, 1601  # of the originals' detector
_CLASSIFIER = "region_classifier.net.3"


def trunk_table(config: BertConfig) -> Table:
    regions = [
        *linear("features", "img_linear"),
        *linear("geometry", "pos_linear"),
        *layer_norm("features_norm", "img_layer_norm"),
        *layer_norm("geometry_norm", "pos_layer_norm"),
        *layer_norm("norm", "LayerNorm"),
        Entry("mask", "mask_embedding.weight"),
    ]
    return [*weights.trunk_table(config), *under("regions/", "img_embeddings.", regions)]


def with_heads(table: Table, trunk: str) -> Table:
    """Adds the pre-training heads, two of which are tied to the trunk at the path `trunk`."""
    return [
        *tie(weights.with_mlm_head(table, trunk), f"{trunk}regions/features/kernel", "feat_regress.weight"),
        *linear("mrfr_head/transform/dense", "feat_regress.net.0"),
        *layer_norm("mrfr_head/transform/norm", "feat_regress.net.2"),
        Entry("mrfr_head/bias", "feat_regress.bias"),
        *linear("mrc_head/transform/dense", "region_classifier.net.0"),
        *layer_norm("mrc_head/transform/norm", "region_classifier.net.2"),
        *linear("mrc_head/output", _CLASSIFIER),
        *linear("itm_head", "itm_output"),
    ]


def read_features(source: TorchCheckpoint, prefix: str) -> FeatureInfo:
    """A PyTorch file does not name its detector, so it is taken to be the originals'."""
    width = weights.matrix_shape(source, f"{prefix}img_embeddings.img_linear.weight")[1]
    has_classifier = f"{_CLASSIFIER}.weight" in source.tensors
    classes = weights.matrix_shape(source, f"{_CLASSIFIER}.weight")[0] if has_classifier else ORIGINAL_CLASSES
    return FeatureInfo(ORIGINAL_DETECTOR, width, classes)


def _matches(tensors: Mapping[str, np.ndarray]) -> bool:
    prefix = weights.trunk_prefix(tensors)
    return prefix is not None and any(name.startswith(f"{prefix}img_embeddings.") for name in tensors)


def key_table(config: UniterConfig, prefix: str = "uniter.") -> Table:
    nce = [
        *linear("nce_head/transform/dense", "nce_output.dense"),
        *layer_norm("nce_head/transform/norm", "nce_output.LayerNorm"),
        *layer_norm("nce_head/key_norm", "nce_norm"),
    ]
    return [
        *with_heads(under("trunk/", prefix, trunk_table(config.trunk)), "trunk/"),
        *(linear("rank_head", "rank_output") if config.ranks else []),
        *(nce if config.nce else []),
    ]


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix, trunk, assumed = weights.read_only_trunk(source, heads)
    features = read_features(source, prefix)
    ranks, nce = (any(name.startswith(head) for name in source.tensors) for head in ("rank_output.", "nce_"))
    config = UniterConfig(trunk, features.width, features.classes, ranks, nce)
    return ImportPlan(config, key_table(config, prefix), HEADS, trunk.vocab_size, features, assumed)


_VENDORED = "lightningdot"  # whose copy of UNITER finds the trunk under another prefix


def _write(config: UniterConfig, weights: Weights, layout: str | None) -> ExportPlan:
    require_fixed_bert(config.trunk)
    return ExportPlan(config, weights, key_table(config, "bert." if layout == _VENDORED else "uniter."))


UNITER: ModelFamily = ModelFamily(
    name="uniter",
    config_type=UniterConfig,
    build=UniterWithHeads,
    matches=_matches,
    read=_read,
    write=_write,
    describe=lambda config, *_: {CONFIG: bert_sizes(config.trunk)},
    backbones=lambda config: [Backbone(BERT, config.trunk)],
    layouts=(_VENDORED,),
)
