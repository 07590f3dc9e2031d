"""Exports UNITER."""

from vlp_jax.models.uniter import UniterConfig
from vlp_jax.weights.export import CONFIG, Exporter, Trunk, Writing
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.trunks import BERT_EXPORTER, bert_sizes, require_fixed_bert
from vlp_jax.weights.uniter import UNITER, key_table

_VENDORED = "lightningdot"  # whose copy of UNITER finds the trunk under another prefix


def _write(config: UniterConfig, weights: Weights, layout: str | None) -> Writing:
    require_fixed_bert(config.trunk)
    return Writing(config, weights, key_table(config, "bert." if layout == _VENDORED else "uniter."))


UNITER_EXPORTER = Exporter(
    UNITER,
    _write,
    lambda config, *_: {CONFIG: bert_sizes(config.trunk)},
    lambda config: [Trunk(BERT_EXPORTER, config.trunk)],
    (_VENDORED,),
)
