"""Assembles a new run's model from its towers' starting weights."""

import dataclasses
from typing import Any

from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.settings import ModelSettings, TowerSettings, TwoTowerSettings
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.recipe import regions_to_read
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.starting import choose_tokenizer, fitted_weights, heads_for, warn_of_other_sizes
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

FAMILIES = (LIGHTNINGDOT, UNITER, BERT)
_PATHS = {  # of the parts that `model.reinit` names
    "mlm_head": ("mlm_head/",),
    "mrfr_head": ("mrfr_head/",),
    "mrc_head": ("mrc_head/",),
    "text_projection": ("text/projection/",),
    "image_projection": ("image/projection/",),
    "feature_projection": ("image/trunk/regions/features/", "image/trunk/regions/mask", "mrfr_head/bias"),
}


@dataclasses.dataclass(frozen=True)
class _Donor:
    """A model that gives one tower its starting weights."""

    name: str
    card: ModelCard
    config: BertConfig
    weights: Weights  # under the two-tower model's paths
    two_towers: TwoTowerConfig | None


def starting_model(settings: TwoTowerSettings, corpus: Corpus, unused: tuple[str, ...]) -> Model:
    """`init` wins over a tower's own: LightningDOT gives everything, BERT the text tower, UNITER the image tower."""
    donors, weights = _load_donors(settings)
    text, image = donors.get("text"), donors.get("image")
    reader, fallback = (text.name, text.card) if text else None, image.card.word_pieces if image else None
    tokenizer = choose_tokenizer(settings.tokenizer, reader, fallback, corpus)
    config = _model_config(settings, donors, tokenizer, corpus)
    reinit, trained_on = settings.model.reinit, image.card.features if image else None
    weights = fitted_weights(
        weights, TwoTowers(config), _PATHS, reinit, corpus.root, corpus.features, trained_on, unused
    )
    return Model(ModelCard(LIGHTNINGDOT.name, dataclasses.asdict(config), tokenizer, corpus.features), weights)


def _load_donors(settings: TwoTowerSettings) -> tuple[dict[str, _Donor], Weights]:
    models = {settings.init: load_model(settings.init, FAMILIES)} if settings.init else {}
    kind = models[settings.init].card.kind if settings.init else None
    donors, weights = {}, dict(models[settings.init].weights) if kind == LIGHTNINGDOT.name else {}
    for tower, own_kind in (("text", BERT), ("image", UNITER)):
        wanted: TowerSettings = getattr(settings.model, tower)
        if name := settings.init if kind in (LIGHTNINGDOT.name, own_kind.name) else wanted.init:
            if name not in models:
                models[name] = load_model(name, FAMILIES)
            donors[tower] = _donor(name, models[name], tower, wanted)
            weights |= donors[tower].weights
    return donors, weights


def _donor(name: str, model: Model, tower: str, wanted: TowerSettings) -> _Donor:
    """As in the original, a UNITER or BERT file gives its trunk only, and the heads start afresh."""
    card, two_towers = model.card, None
    if card.kind == LIGHTNINGDOT.name:
        two_towers = LIGHTNINGDOT.config_of(card)
        config = getattr(two_towers, tower)
        weights = {path: weight for path, weight in model.weights.items() if path.startswith(f"{tower}/")}
    else:
        config = UNITER.config_of(card).trunk if card.kind == UNITER.name else BERT.config_of(card)
        weights = {f"{tower}/{path}": weight for path, weight in model.weights.items() if path.startswith("trunk/")}
    if card.heads_assumed and wanted.heads and wanted.width in (None, config.width):
        config = dataclasses.replace(config, heads=heads_for(config.width, wanted.heads, f"model.{tower}"))
    elif card.heads_assumed:
        log.warning(
            f"{name} does not state its attention heads: taking {config.heads}. "
            f"To change that, set config.model.{tower}.heads."
        )
    sizes = {key: getattr(config, key) for key in ("layers", "width", "heads", "ffn_width")}
    warn_of_other_sizes(wanted, name, sizes, f"model.{tower}")
    return _Donor(name, card, config, weights, two_towers)


def _model_config(
    settings: TwoTowerSettings, donors: dict[str, _Donor], tokenizer: WordPiece, corpus: Corpus
) -> TwoTowerConfig:
    wanted = settings.model
    towers = {tower: donor.config for tower, donor in donors.items()}
    for tower in ("text", "image"):
        if tower not in towers:
            towers[tower] = _new_tower(tower, getattr(wanted, tower), next(iter(towers.values()), None), tokenizer)
    for tower, config in towers.items():
        source = donors[tower].name if tower in donors else f"config.model.{tower}"
        if config.width != towers["text"].width:
            raise UserError(
                f"The image tower ({source}) is {config.width} wide and the text tower {towers['text'].width}. "
                "Choose equally wide towers in config.model.text and config.model.image."
            )
        if config.vocab_size < len(tokenizer):
            raise UserError(
                f"{source} knows {config.vocab_size:,} word pieces, but the tokeniser has {len(tokenizer):,}. "
                "Start both towers from models with the same vocabulary."
            )

    earlier = next((donor.two_towers for donor in donors.values() if donor.two_towers), None)
    image_donor = donors["image"].two_towers if "image" in donors else None
    return TwoTowerConfig(
        text=towers["text"],
        image=towers["image"],
        feature_width=corpus.features.width,
        classes=earlier.classes if earlier and not settings.classifies else corpus.features.classes,
        image_token=image_donor.image_token if image_donor else tokenizer.ids["[CLS]"],
        max_regions=regions_to_read(settings.data.max_bb, image_donor.max_regions if image_donor else None),
        **_scoring(wanted, earlier),
    )


def _scoring(wanted: ModelSettings, earlier: TwoTowerConfig | None) -> dict[str, Any]:
    """What the settings leave unset is as in the starting weights' training."""
    keys = ("project_dim", "cls_concat", "score", "temperature")
    given = {key: value for key in keys if (value := getattr(wanted, key, None)) is not None}
    if earlier is None:
        return {"project_dim": 768} | given
    before = {key: getattr(earlier, key) for key in keys}
    if changed := [key for key in given if key != "project_dim" and given[key] != before[key]]:
        changes = ", ".join(f"{key} from {before[key]} to {given[key]}" for key in changed)
        log.warning(f"Compared with the starting weights' training, config.model changes {changes}.")
    new_projections = {"text_projection", "image_projection"} <= set(wanted.reinit)
    if not new_projections and given.pop("project_dim", earlier.project_dim) != earlier.project_dim:
        log.warning(
            f"Keeping the starting weights' project_dim of {earlier.project_dim}. For {wanted.project_dim}, "
            "set --config.model.reinit=text_projection,image_projection."
        )
    return before | given


def _new_tower(tower: str, wanted: TowerSettings, other: BertConfig | None, tokenizer: WordPiece) -> BertConfig:
    width = wanted.width or (other.width if other else 768)
    heads = heads_for(width, wanted.heads or (other.heads if other else None), f"model.{tower}")
    return BertConfig(
        len(tokenizer), width, wanted.layers, heads, wanted.ffn_width or 4 * width, init_std=wanted.init_std
    )
