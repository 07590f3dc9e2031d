"""Assembles a new run's model from its towers' starting weights."""

import dataclasses
import itertools

from vlp_jax.console import log
from vlp_jax.data.store import Dataset
from vlp_jax.data.tokenizer import WordPiece, learn_tokenizer
from vlp_jax.errors import UserError
from vlp_jax.models.bert import BertConfig
from vlp_jax.models.parameters import parts_of, shapes_of
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.settings import PretrainSettings, Tower
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.train.loading import load_model
from vlp_jax.weights.bert import BERT
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.uniter import UNITER

KINDS = (LIGHTNINGDOT, UNITER, BERT)
_CAPTIONS_TO_LEARN_FROM = 200_000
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


def starting_model(settings: PretrainSettings, dataset: Dataset) -> Model:
    """`init` wins over a tower's own: LightningDOT gives everything, BERT the text tower, UNITER the image tower."""
    donors, weights = _load_donors(settings)
    tokenizer = _choose_tokenizer(settings, donors, dataset)
    config = _model_config(settings, donors, tokenizer, dataset)
    fresh = tuple(path for part in settings.model.reinit for path in _PATHS[part])
    shapes = shapes_of(TwoTowers(config))
    weights = {path: weight for path, weight in weights.items() if path in shapes and not path.startswith(fresh)}

    misfits = [path for path, weight in weights.items() if weight.shape != shapes[path].shape]
    if misfits:
        parts = sorted({[part for part in _PATHS if path.startswith(_PATHS[part])][-1] for path in misfits})
        raise UserError(
            f"The starting weights do not fit this run ({dataset.root} has {config.feature_width}-wide features and "
            f"{config.classes} classes): {misfits[0]} is {list(weights[misfits[0]].shape)}, not "
            f"{list(shapes[misfits[0]].shape)}. To start those parts afresh, set "
            f"--config.model.reinit={','.join([*settings.model.reinit, *parts])}."
        )
    if "image/trunk/regions/features/kernel" in weights and (trained_on := donors["image"].card.features):
        trained_on.warn_if_unlike(dataset.features, "Add feature_projection to config.model.reinit.")
    if weights and (new := parts_of(shapes.keys() - weights.keys())):
        log.info(f"Starting afresh: {', '.join(new)}")
    return Model(ModelCard(LIGHTNINGDOT.name, dataclasses.asdict(config), tokenizer, dataset.features), weights)


def _load_donors(settings: PretrainSettings) -> tuple[dict[str, _Donor], Weights]:
    models = {settings.init: load_model(settings.init, KINDS)} if settings.init else {}
    kind = models[settings.init].card.kind if settings.init else None
    donors, weights = {}, dict(models[settings.init].weights) if kind == LIGHTNINGDOT.name else {}
    for tower, own_kind in (("text", BERT), ("image", UNITER)):
        wanted: Tower = getattr(settings.model, tower)
        if name := settings.init if kind in (LIGHTNINGDOT.name, own_kind.name) else wanted.init:
            if name not in models:
                models[name] = load_model(name, KINDS)
            donors[tower] = _donor(name, models[name], tower, wanted)
            weights |= donors[tower].weights
    return donors, weights


def _donor(name: str, model: Model, tower: str, wanted: Tower) -> _Donor:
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
        config = dataclasses.replace(config, heads=wanted.heads)
    elif card.heads_assumed:
        log.warning(
            f"{name} does not state its attention heads: taking {config.heads}. "
            f"To change that, set config.model.{tower}.heads."
        )
    sizes = ("layers", "width", "heads", "ffn_width")
    if ignored := [key for key in sizes if getattr(wanted, key) not in (getattr(Tower(), key), getattr(config, key))]:
        theirs = ", ".join(f"{key}={getattr(config, key)}" for key in ignored)
        log.warning(f"The {tower} tower has the sizes of {name} ({theirs}), not those of config.model.{tower}.")
    return _Donor(name, card, config, weights, two_towers)


def _choose_tokenizer(settings: PretrainSettings, donors: dict[str, _Donor], dataset: Dataset) -> WordPiece:
    """The text tower's own tokeniser is the only one that suits it, so it comes before `config.tokenizer`."""
    if "text" in donors and (own := donors["text"].card.tokenizer):
        if settings.tokenizer:
            log.info(f"Using the tokeniser of {donors['text'].name}, not config.tokenizer.")
        return own
    if settings.tokenizer:
        return load_tokenizer(settings.tokenizer)
    if "text" in donors:
        raise UserError(f"{donors['text'].name} comes without a tokeniser. Name it with --config.tokenizer.")
    if "image" in donors and (own := donors["image"].card.tokenizer):
        return own
    shards = dataset.split("train").listings()
    captions = (text for listings in shards for listing in listings for text in listing.captions.values())
    return learn_tokenizer(itertools.islice(captions, _CAPTIONS_TO_LEARN_FROM))


def _model_config(
    settings: PretrainSettings, donors: dict[str, _Donor], tokenizer: WordPiece, dataset: Dataset
) -> TwoTowerConfig:
    wanted = settings.model
    towers = {tower: donor.config for tower, donor in donors.items()}
    for tower in ("text", "image"):
        if tower not in towers:
            towers[tower] = _new_tower(getattr(wanted, tower), next(iter(towers.values()), None), tokenizer)
    for tower, config in towers.items():
        source = donors[tower].name if tower in donors else f"config.model.{tower}"
        if config.width % config.heads:
            raise UserError(
                f"config.model.{tower}.heads={config.heads} does not divide the width {config.width}. Change it."
            )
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
    project_dim = wanted.project_dim
    if earlier:
        if changed := [k for k in ("cls_concat", "score", "temperature") if getattr(earlier, k) != getattr(wanted, k)]:
            changes = ", ".join(f"{key} from {getattr(earlier, key)} to {getattr(wanted, key)}" for key in changed)
            log.warning(f"Compared with the starting weights' training, config.model changes {changes}.")
        if earlier.project_dim != project_dim and not {"text_projection", "image_projection"} <= set(wanted.reinit):
            project_dim = earlier.project_dim
            log.warning(
                f"Keeping the starting weights' project_dim of {project_dim}. For {wanted.project_dim}, "
                "set --config.model.reinit=text_projection,image_projection."
            )
    image_donor = donors["image"].two_towers if "image" in donors else None
    return TwoTowerConfig(
        text=towers["text"],
        image=towers["image"],
        feature_width=dataset.features.width,
        classes=dataset.features.classes,
        project_dim=project_dim,
        image_token=image_donor.image_token if image_donor else tokenizer.ids["[CLS]"],
        cls_concat=wanted.cls_concat,
        score=wanted.score,
        temperature=wanted.temperature,
        max_regions=settings.data.max_bb or (image_donor or TwoTowerConfig).max_regions,
    )


def _new_tower(wanted: Tower, other: BertConfig | None, tokenizer: WordPiece) -> BertConfig:
    width = wanted.width or (other.width if other else 768)
    heads = wanted.heads or (other.heads if other else max(1, width // 64))
    return BertConfig(
        len(tokenizer), width, wanted.layers, heads, wanted.ffn_width or 4 * width, init_std=wanted.init_std
    )
