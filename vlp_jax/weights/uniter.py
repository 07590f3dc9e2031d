"""The key table of UNITER."""

from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.models.bert import BertConfig
from vlp_jax.models.uniter import UniterConfig, UniterWithHeads
from vlp_jax.weights import bert
from vlp_jax.weights.convert import Kind, Reading
from vlp_jax.weights.sources import Source
from vlp_jax.weights.tables import Entry, Table, layer_norm, linear, tie, under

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
    return [*bert.trunk_table(config), *under("regions/", "img_embeddings.", regions)]


def with_heads(table: Table, trunk: str) -> Table:
    """Adds the pre-training heads, two of which are tied to the trunk at the path `trunk`."""
    return [
        *tie(bert.with_mlm_head(table, trunk), f"{trunk}regions/features/kernel", "feat_regress.weight"),
        *linear("mrfr_head/transform/dense", "feat_regress.net.0"),
        *layer_norm("mrfr_head/transform/norm", "feat_regress.net.2"),
        Entry("mrfr_head/bias", "feat_regress.bias"),
        *linear("mrc_head/transform/dense", "region_classifier.net.0"),
        *layer_norm("mrc_head/transform/norm", "region_classifier.net.2"),
        *linear("mrc_head/output", _CLASSIFIER),
        *linear("itm_head", "itm_output"),
    ]


def read_features(source: Source, prefix: str) -> FeatureInfo:
    """A PyTorch file does not name its detector, so it is taken to be the originals'."""
    width = bert.matrix_shape(source, f"{prefix}img_embeddings.img_linear.weight")[1]
    has_classifier = f"{_CLASSIFIER}.weight" in source.tensors
    classes = bert.matrix_shape(source, f"{_CLASSIFIER}.weight")[0] if has_classifier else ORIGINAL_CLASSES
    return FeatureInfo(ORIGINAL_DETECTOR, width, classes)


def _matches(tensors: Mapping[str, np.ndarray]) -> bool:
    prefix = bert.trunk_prefix(tensors)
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


def _read(source: Source, heads: Sequence[int]) -> Reading:
    prefix, trunk, assumed = bert.read_only_trunk(source, heads)
    features = read_features(source, prefix)
    ranks, nce = (any(name.startswith(head) for name in source.tensors) for head in ("rank_output.", "nce_"))
    config = UniterConfig(trunk, features.width, features.classes, ranks, nce)
    return Reading(config, key_table(config, prefix), HEADS, trunk.vocab_size, features, assumed)


UNITER = Kind("uniter", UniterConfig, UniterWithHeads, _matches, _read)
