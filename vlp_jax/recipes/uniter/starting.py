"""Assembles a new run's cross-encoder from UNITER, from BERT or from nothing."""

import dataclasses

from vlp_jax.data.corpus import Corpus
from vlp_jax.imagetext.masked import HEADS, base_task
from vlp_jax.imagetext.starting import choose_tokenizer, fitted_trunk, fitted_weights, regions_to_read
from vlp_jax.models.uniter import UniterConfig, UniterWithHeads
from vlp_jax.recipes.uniter.settings import UniterSettings
from vlp_jax.train.loading import load_model
from vlp_jax.weights.bert import BERT
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.uniter import UNITER

KINDS = (UNITER, BERT)
_PATHS = {  # of the parts that `model.reinit` names
    **{head: (f"{head}/",) for head in ("mlm_head", "mrfr_head", "mrc_head")},
    "itm_head": ("itm_head/", "rank_head/"),
    "feature_projection": ("trunk/regions/features/", "trunk/regions/mask", "mrfr_head/bias"),
}


def starting_model(settings: UniterSettings, corpus: Corpus, ranks: bool, unused: tuple[str, ...]) -> Model:
    start = load_model(settings.init, KINDS) if settings.init else None
    earlier = UNITER.config_of(start.card) if start and start.card.kind == UNITER.name else None
    tokenizer = choose_tokenizer(settings.tokenizer, (settings.init, start.card) if start else None, None, corpus)
    trunk = fitted_trunk(settings.model, settings.init, start.card if start else None, len(tokenizer))
    trained = {HEADS.get(base_task(name), f"{name}_head") for name in settings.objectives}
    config = UniterConfig(
        trunk,
        corpus.features.width,
        classes=earlier.classes if earlier and not settings.classifies else corpus.features.classes,
        ranks=ranks,
        nce="mrm_nce" in settings.objectives,
        max_regions=regions_to_read(settings.data.max_bb, earlier.max_regions if earlier else None),
        idle_heads=tuple(sorted({*HEADS.values(), "itm_head"} - trained)),
    )
    weights = dict(start.weights) if start else {}
    if ranks and "rank_head/bias" not in weights and "itm_head/bias" in weights:  # It starts as the logit of a match.
        weights |= {f"rank_head/{name}": weights[f"itm_head/{name}"][..., 1:].copy() for name in ("kernel", "bias")}
    model, trained_on = UniterWithHeads(config), start.card.features if start else None
    weights = fitted_weights(
        weights, model, _PATHS, settings.model.reinit, corpus.root, corpus.features, trained_on, unused
    )
    return Model(ModelCard(UNITER.name, dataclasses.asdict(config), tokenizer, corpus.features), weights)
