"""Assembles a new run's cross-encoder from UNITER, from BERT or from nothing."""

import dataclasses

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.errors import UserError
from vlp_jax.imagetext.masked import HEADS, base_task
from vlp_jax.imagetext.starting import choose_tokenizer, fitted_weights, regions_to_read
from vlp_jax.models.bert import BertConfig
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
    trunk = _trunk(settings, start.card if start else None, len(tokenizer))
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
    weights = fitted_weights(weights, UniterWithHeads(config), _PATHS, settings.model.reinit, corpus, unused)
    if "trunk/regions/features/kernel" in weights and start and start.card.features:
        start.card.features.warn_if_unlike(corpus.features, "Add feature_projection to config.model.reinit.")
    return Model(ModelCard(UNITER.name, dataclasses.asdict(config), tokenizer, corpus.features), weights)


def _trunk(settings: UniterSettings, card: ModelCard | None, pieces: int) -> BertConfig:
    wanted, name = settings.model, settings.init
    if card is None:
        width = wanted.width or 768
        trunk = BertConfig(pieces, width, 12, wanted.heads or max(1, width // 64), wanted.ffn_width or 4 * width)
    else:
        trunk = UNITER.config_of(card).trunk if card.kind == UNITER.name else BERT.config_of(card)
        if card.heads_assumed and wanted.heads:
            trunk = dataclasses.replace(trunk, heads=wanted.heads)
        elif card.heads_assumed:
            log.warning(f"{name} does not state its attention heads: taking {trunk.heads}. See config.model.heads.")
        if ignored := [
            k for k in ("width", "heads", "ffn_width") if getattr(wanted, k) not in (None, getattr(trunk, k))
        ]:
            theirs = ", ".join(f"{key}={getattr(trunk, key)}" for key in ignored)
            log.warning(f"The model has the sizes of {name} ({theirs}), not those of config.model.")
        if wanted.layers and wanted.layers > trunk.layers:
            raise UserError(
                f"config.model.layers={wanted.layers}, but {name} has {trunk.layers}. Lower it, or unset it."
            )
        if wanted.layers and wanted.layers < trunk.layers:
            log.warning(
                f"Keeping the first {wanted.layers} of the {trunk.layers} blocks of {name} (config.model.layers)."
            )
        if trunk.vocab_size < pieces:
            raise UserError(f"{name} knows {trunk.vocab_size:,} word pieces, not {pieces:,}. Give its own tokeniser.")
    if trunk.width % trunk.heads:
        raise UserError(f"config.model.heads={trunk.heads} does not divide the width {trunk.width}. Change it.")
    return dataclasses.replace(trunk, layers=wanted.layers or trunk.layers, init_std=wanted.init_std or trunk.init_std)
