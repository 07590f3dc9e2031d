"""The model that a new LightningDOT run starts with. Each of its towers may start from another model."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import vlp_jax  # A re-ranker may be of any system, and `vlp_jax.opening` knows them all.
from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.nn.shortcut import ShortcutConfig
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.settings import (
    ModelSettings,
    TowerSettings,
    TwoTowerSettings,
)
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.recipe import (
    open_mixture,
    regions_to_read,
)
from vlp_jax.regiontext.shortcut import ShortcutFit, lacks_shortcut
from vlp_jax.train.starting import (
    Start,
    checked_weights,
    choose_word_pieces,
    heads_for,
    new_model,
    open_start,
    warn_of_other_sizes,
)
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

FAMILIES = (LIGHTNINGDOT, UNITER, BERT)
_TOWER_FAMILIES = {"text": BERT, "image": UNITER}  # The family that, as `init`, starts that tower alone.
_PARTS = {  # The paths of the parts that `model.reinit` can name.
    "mlm_head": ("mlm_head/",),
    "mrfr_head": ("mrfr_head/",),
    "mrc_head": ("mrc_head/",),
    "text_projection": ("text/projection/", "shortcut/"),
    "image_projection": ("image/projection/", "shortcut/"),
    "feature_projection": ("image/trunk/regions/features/", "image/trunk/regions/mask", "mrfr_head/bias", "shortcut/"),
}


def starting_towers(settings: TwoTowerSettings, unused: tuple[str, ...]) -> Model:
    """Return a new run's model. `unused` has the path prefixes of the parameters that its recipe does not read."""
    corpora = open_mixture(settings)
    corpus = corpora[settings.data.name]
    starts, trunks, weights = _open_towers(settings, corpora.values())
    text, image = starts["text"], starts["image"]
    fallback = image.card.word_pieces if image.card else None
    tokenizer = choose_word_pieces(text, settings.tokenizer, corpus, fallback=fallback)
    config = _model_config(settings, starts, trunks, tokenizer, corpus.features)
    start = dataclasses.replace(image, weights=weights)  # The image tower's card says which features it knows.
    model, reinit = TwoTowers(config), settings.model.reinit
    weights = checked_weights(start, model, corpus.root, corpus.features, parts=_PARTS, reinit=reinit, unused=unused)
    is_new = not any(start.config_as(LIGHTNINGDOT) for start in starts.values())
    if (settings.model.shortcut and is_new) or (config.shortcut and lacks_shortcut(weights)):
        if settings.rerank.model:  # It is needed last, and a mistake in its name should not cost the teacher's time.
            vlp_jax.opening.load_reranker(settings.rerank.model, tokenizer)
        fit = ShortcutFit(
            lambda shortcut: TwoTowers(_with_shortcut(config, shortcut)),
            reads="text/trunk/",
            outputs=("text/projection/output/", "image/projection/output/"),
            settings=settings,
            corpus=corpus,
            tokenizer=tokenizer,
            positions=config.text.positions,
            regions=config.max_regions,
            teacher=settings.teacher.model,
            width=settings.model.project_dim,
        )
        shortcut, weights = fit.add_to(weights)
        config = _with_shortcut(config, shortcut)
    return new_model(LIGHTNINGDOT, config, weights, tokenizer, corpus.features)


def _open_towers(
    settings: TwoTowerSettings, corpora: Collection[Corpus]
) -> tuple[dict[str, Start], dict[str, BertConfig], Weights]:
    """Return each tower's start, the sizes of the towers that have one, and their weights under this model's paths.

    `init` wins over a tower's own: LightningDOT gives everything, BERT the text tower, and UNITER the image tower.
    """
    open_once = functools.cache(lambda name: open_start(name, FAMILIES, corpora))
    init = open_once(settings.init)
    whole = init.config_as(LIGHTNINGDOT) is not None
    starts, trunks = {}, {}
    weights = dict(init.weights) if whole else {}
    for tower, family in _TOWER_FAMILIES.items():
        tower_settings: TowerSettings = getattr(settings.model, tower)
        start = starts[tower] = init if whole or init.config_as(family) else open_once(tower_settings.init)
        if start.card:
            trunks[tower] = _pretrained_trunk(start, start.card, tower, tower_settings)
            weights |= _tower_weights(start, tower)
    return starts, trunks, weights


def _pretrained_trunk(start: Start, card: ModelCard, tower: str, settings: TowerSettings) -> BertConfig:
    if two_towers := start.config_as(LIGHTNINGDOT):
        trunk: BertConfig = getattr(two_towers, tower)
    elif uniter := start.config_as(UNITER):
        trunk = uniter.trunk
    else:
        trunk = BERT.config_of(card)
    section = f"model.{tower}"
    if card.heads_assumed and settings.heads and settings.width in (None, trunk.width):
        trunk = dataclasses.replace(trunk, heads=heads_for(trunk.width, settings.heads, section))
    elif card.heads_assumed:
        log.warning(
            f"{start.name} does not state its attention heads: taking {trunk.heads}. "
            f"To change that, set config.{section}.heads."
        )
    sizes = {key: getattr(trunk, key) for key in ("layers", "width", "heads", "ffn_width")}
    warn_of_other_sizes(settings, start.name, sizes, section)
    return trunk


def _tower_weights(start: Start, tower: str) -> Weights:
    """Return a tower's weights. As in the original, UNITER or BERT gives its trunk only, and no head."""
    if start.config_as(LIGHTNINGDOT):
        return {path: weight for path, weight in start.weights.items() if path.startswith(f"{tower}/")}
    return {f"{tower}/{path}": weight for path, weight in start.weights.items() if path.startswith("trunk/")}


def _model_config(
    settings: TwoTowerSettings,
    starts: Mapping[str, Start],
    pretrained: Mapping[str, BertConfig],
    tokenizer: TextTokenizer,
    features: FeatureInfo,
) -> TwoTowerConfig:
    trunks = dict(pretrained)
    for tower in starts:
        if tower not in trunks:
            other = next(iter(trunks.values()), None)
            trunks[tower] = _new_trunk(tower, getattr(settings.model, tower), other, len(tokenizer))
    _check_trunks(trunks, starts, len(tokenizer))
    earlier_image = starts["image"].config_as(LIGHTNINGDOT)
    earlier = starts["text"].config_as(LIGHTNINGDOT) or earlier_image
    return TwoTowerConfig(
        text=trunks["text"],
        image=trunks["image"],
        feature_width=features.width,
        classes=earlier.classes if earlier and not settings.classifies else features.classes,
        image_token=earlier_image.image_token if earlier_image else tokenizer.cls_id,
        max_regions=regions_to_read(
            features, settings.data.max_bb, earlier_image.max_regions if earlier_image else None
        ),
        shortcut=earlier.shortcut if earlier else None,
        **_scoring_fields(settings.model, earlier),
    )


def _with_shortcut(config: TwoTowerConfig, shortcut: ShortcutConfig) -> TwoTowerConfig:
    return dataclasses.replace(config, shortcut=shortcut, project_dim=shortcut.width)


def _new_trunk(tower: str, settings: TowerSettings, other: BertConfig | None, pieces: int) -> BertConfig:
    """Return the sizes of a tower without starting weights. Its width and heads default to the other tower's."""
    width = settings.width or (other.width if other else 768)
    heads = heads_for(width, settings.heads or (other.heads if other else None), f"model.{tower}")
    ffn_width = settings.ffn_width or 4 * width
    return BertConfig(pieces, width, settings.layers, heads, ffn_width, init_std=settings.init_std)


def _check_trunks(trunks: Mapping[str, BertConfig], starts: Mapping[str, Start], pieces: int) -> None:
    for tower, trunk in trunks.items():
        source = starts[tower].name or f"config.model.{tower}"
        if trunk.width != trunks["text"].width:
            raise UserError(
                f"The image tower ({source}) is {trunk.width} wide and the text tower {trunks['text'].width}. "
                "Choose equally wide towers in config.model.text and config.model.image."
            )
        if trunk.vocab_size < pieces:
            raise UserError(
                f"{source} knows {trunk.vocab_size:,} word pieces, but the tokeniser has {pieces:,}. "
                "Start both towers from models with the same vocabulary."
            )


def _scoring_fields(settings: ModelSettings, earlier: TwoTowerConfig | None) -> dict[str, Any]:
    """Return the config's fields on how pairs are scored. What the settings leave unset is as `earlier` had it."""
    keys = ("project_dim", "cls_concat", "score", "temperature")
    asked = {key: getattr(settings, key) for key in keys if getattr(settings, key, None) is not None}
    if earlier is None:
        return {"project_dim": 768} | asked
    before = {key: getattr(earlier, key) for key in keys}
    if changed := [key for key in asked if key != "project_dim" and asked[key] != before[key]]:
        changes = ", ".join(f"{key} from {before[key]} to {asked[key]}" for key in changed)
        log.warning(f"Compared with the starting weights' training, config.model changes {changes}.")
    new_projections = {"text_projection", "image_projection"} <= set(settings.reinit)
    if not new_projections and settings.project_dim not in (None, earlier.project_dim):
        del asked["project_dim"]
        log.warning(
            f"Keeping the starting weights' project_dim of {earlier.project_dim}. For {settings.project_dim}, "
            "set --config.model.reinit=text_projection,image_projection."
        )
    return before | asked
