"""UNITER's model family: its key table, and its import and export.

An exported ranker keeps its pre-training heads, which the original's loader skips.
"""

from collections.abc import Sequence

from vlp_jax.backbones.bert import weights as bert
from vlp_jax.backbones.bert.exemplars import require_no_exemplars
from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.uniter import answer_weights
from vlp_jax.backbones.uniter.model import UniterConfig, UniterWithHeads
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.nn.shortcut import ShortcutConfig
from vlp_jax.weights.family import Backbone, ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, tie, under

HEADS = ("mlm_head/", "mrfr_head/", "mrc_head/", "itm_head/")  # The pre-training heads, any of which a file may lack.
ORIGINAL_WIDTH = 2048  # The features of the originals' detector.
ORIGINAL_CLASSES = 1601
_CLASSIFIER = "region_classifier.net.3"
_LIGHTNINGDOT_LAYOUT = "lightningdot"  # Its copy of UNITER finds the trunk under another prefix.


# The key table.


def key_table(config: UniterConfig, prefix: str = "uniter.") -> Table:
    """Return the key table of a file that has the trunk under `prefix`."""
    table = under("trunk/", prefix, trunk_table(config.trunk))
    if config.answering:
        return table + answer_weights.answer_head_table(config.answer_head)
    table = with_heads(table, "trunk/")
    if config.ranks:
        table += linear("rank_head", "rank_output")
    if config.nce:
        table += bert.transform_table("nce_head", "nce_output") + layer_norm("nce_head/key_norm", "nce_norm")
    return table


def trunk_table(config: BertConfig) -> Table:
    """Return the entries of a `Uniter`, with no prefix on either side."""
    regions = [
        *linear("features", "img_linear"),
        *linear("geometry", "pos_linear"),
        *layer_norm("features_norm", "img_layer_norm"),
        *layer_norm("geometry_norm", "pos_layer_norm"),
        *layer_norm("norm", "LayerNorm"),
        Entry("mask", "mask_embedding.weight"),
    ]
    return bert.trunk_table(config) + under("regions/", "img_embeddings.", regions)


def with_heads(table: Table, trunk: str) -> Table:
    """Add the pre-training heads, two of which are tied to the trunk at the path `trunk`."""
    return [
        *tie(bert.with_mlm_head(table, trunk), f"{trunk}regions/features/kernel", "feat_regress.weight"),
        *bert.transform_table("mrfr_head", "feat_regress.net", dense="0", norm="2"),
        Entry("mrfr_head/bias", "feat_regress.bias"),
        *bert.transform_table("mrc_head", "region_classifier.net", dense="0", norm="2"),
        *linear("mrc_head/output", _CLASSIFIER),
        *linear("itm_head", "itm_output"),
    ]


# Import.


def _matches(source: TorchCheckpoint) -> bool:
    prefix = bert.trunk_prefix(source)
    return prefix is not None and source.has(f"{prefix}img_embeddings.")


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix, trunk, heads_assumed = bert.read_only_trunk(source, heads)
    features = feature_info_of(source, prefix)
    config = UniterConfig(
        trunk, features.width, features.classes, ranks=source.has("rank_output."), nce=source.has("nce_")
    )
    config = answer_weights.with_answer_head(config, source)
    return ImportPlan(config, key_table(config, prefix), HEADS, trunk.vocab_size, features, heads_assumed)


def feature_info_of(source: TorchCheckpoint, prefix: str) -> FeatureInfo:
    """Return the features that a trunk reads. A file does not name its detector, so it is taken for the originals'."""
    width = source.matrix_shape(f"{prefix}img_embeddings.img_linear.weight")[1]
    classifier = f"{_CLASSIFIER}.weight"
    classes = source.matrix_shape(classifier)[0] if classifier in source.tensors else ORIGINAL_CLASSES
    return FeatureInfo(ORIGINAL_DETECTOR, width, classes)


# Export.


def _write(config: UniterConfig, weights: Weights, layout: str | None) -> ExportPlan:
    require_fixed_bert(config.trunk)
    require_no_shortcut(config.shortcut)
    require_no_exemplars(config.answering)
    if config.answering:
        config, weights = answer_weights.as_the_original_answers(config, weights)
    prefix = "bert." if layout == _LIGHTNINGDOT_LAYOUT else "uniter."
    return ExportPlan(config, weights, key_table(config, prefix))


def require_no_shortcut(shortcut: ShortcutConfig | None) -> None:
    """Refuse a model whose scores come partly from a shortcut."""
    if shortcut:
        raise UnfitError("this model has a shortcut (config.model.shortcut)")


def require_fixed_bert(config: BertConfig) -> None:
    """Refuse a trunk that UNITER's copy of BERT cannot run. Its norms do not read the config."""
    bert.require_early_activation(config)
    if config.norm_eps != BertConfig.norm_eps:
        raise UnfitError(f"its norms have the epsilon {BertConfig.norm_eps}, not {config.norm_eps}")


UNITER = ModelFamily(
    name="uniter",
    config_type=UniterConfig,
    build=UniterWithHeads,
    matches=_matches,
    read=_read,
    write=_write,
    config_files=lambda config, *_: {CONFIG: bert.bert_sizes(config.trunk)} | answer_weights.answer_files(config),
    layouts=(_LIGHTNINGDOT_LAYOUT,),
    backbones=lambda config: [Backbone(bert.BERT, config.trunk)],
    tokenizer_type=TextTokenizer,
    usual_tokenizers=bert.BERT_TOKENIZERS,
)
