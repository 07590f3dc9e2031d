"""Assembles a new run's model from VLP-MABSA, from BART or from nothing."""

import dataclasses

from vlp_jax.data.byte_pairs import BytePairs, learn_byte_pairs
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.errors import UserError
from vlp_jax.imagetext.starting import fitted_weights, heads_for, kept_layers, warn_of_other_sizes
from vlp_jax.models.bart import BartConfig, StackConfig
from vlp_jax.recipes.mabsa.model import TEXT_START, Mabsa, MabsaConfig, Trained
from vlp_jax.recipes.mabsa.settings import MabsaModelSettings, MabsaSettings
from vlp_jax.recipes.mabsa.tokens import ADDED, ADDED_ROWS, Layout, Tokens, extended, moved_rows
from vlp_jax.recipes.mabsa.weights import MABSA
from vlp_jax.train.loading import load_model
from vlp_jax.weights.bart import BART, WORDS, first_layers
from vlp_jax.weights.convert import load_byte_pairs, warn_of_assumed_heads
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

KINDS = (MABSA, BART)
FIXED = ("mlm_head/bias", "anp_head/bias")  # The original never trains them.
_PATHS = {"feature_projection": ("regions/",)} | {f"{n}_head": (f"{n}_head/",) for n in ("pointer", "mrm", "sentiment")}


def starting_model(settings: MabsaSettings, task: Trained) -> Model:
    data, wanted = open_posts(settings.data.path), settings.model
    features = None if settings.text_only else data.features
    start = load_model(settings.init, KINDS) if settings.init else None
    earlier = MABSA.config_of(start.card) if start and start.card.kind == MABSA.name else None
    if start:
        warn_of_assumed_heads(settings.init, start.card)
        trunk = earlier.trunk if earlier else BART.config_of(start.card)
        tokenizer = tokenizer_of(settings, start.card, earlier.base_vocab if earlier else trunk.vocab_size)
        trunk = _fitted(trunk, wanted, settings.init)
    elif settings.tokenizer:
        tokenizer, trunk = load_byte_pairs(settings.tokenizer), _new_trunk(wanted)
    else:
        words = (word for post in data.split("train") for word in (*post.words, *(post.pair or "").split()))
        tokenizer, trunk = learn_byte_pairs(words), _new_trunk(wanted)

    # A model that goes on with its task keeps its layout, which decides the tokens that its classes are fed as.
    layout: Layout = earlier.layout if earlier and earlier.task == task != "pretraining" else "2023"
    config = MabsaConfig(
        dataclasses.replace(trunk, vocab_size=len(tokenizer) + ADDED_ROWS, init_std=wanted.init_std or trunk.init_std),
        len(tokenizer),
        layout,
        task,
        features.width if features else 0,
        features.classes if features and task == "pretraining" else 0,
        TEXT_START if features else earlier.text_start if earlier else 0,
    )
    weights = _with_tokens(start.weights, earlier, config, tokenizer, settings) if start else {}
    trained_on = start.card.features if start else None
    weights = fitted_weights(weights, Mabsa(config), _PATHS, wanted.reinit, data.root, features, trained_on, FIXED)
    return Model(ModelCard(MABSA.name, dataclasses.asdict(config), tokenizer, features), weights)


def tokenizer_of(settings: MabsaSettings, card: ModelCard, pieces: int) -> BytePairs:
    if not card.byte_pairs and not settings.tokenizer:
        raise UserError(f"{settings.init} comes without a tokeniser. Name it with --config.tokenizer.")
    tokenizer = card.byte_pairs or load_byte_pairs(settings.tokenizer)
    if len(tokenizer) != pieces:
        raise UserError(f"{settings.init} knows {pieces:,} pieces, not {len(tokenizer):,}. Give its own tokeniser.")
    return tokenizer


def _new_trunk(wanted: MabsaModelSettings) -> BartConfig:
    width = wanted.width or 768
    stack = StackConfig(wanted.layers or 6, heads_for(width, wanted.heads), wanted.ffn_width or 4 * width)
    return BartConfig(0, width, stack, stack)


def _fitted(trunk: BartConfig, wanted: MabsaModelSettings, name: str) -> BartConfig:
    sizes = {"width": trunk.width, "heads": trunk.encoder.heads, "ffn_width": trunk.encoder.ffn_width}
    warn_of_other_sizes(wanted, name, sizes)
    return first_layers(trunk, kept_layers(wanted.layers, name, max(trunk.encoder.layers, trunk.decoder.layers)))


def _with_tokens(
    weights: Weights, earlier: MabsaConfig | None, config: MabsaConfig, tokenizer: BytePairs, settings: MabsaSettings
) -> Weights:
    """With a row for every added token, in the place that it has in the new model."""
    layout, known = (earlier.layout, earlier.known_tokens) if earlier else (config.layout, 0)
    if known < ADDED:
        words_VD = extended(weights[WORDS], tokenizer, layout, known, settings.model.overwrite_pieces, settings.seed)
        weights = {path: weight for path, weight in weights.items() if path not in FIXED} | {WORDS: words_VD}
    rows = moved_rows(Tokens(config.base_vocab, layout), config.layout)
    return weights | {WORDS: weights[WORDS][rows]} | {path: weights[path][:, rows] for path in FIXED if path in weights}
