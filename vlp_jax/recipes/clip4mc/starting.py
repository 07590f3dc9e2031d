"""Assembles a new run's model from CLIP4MC or MineCLIP, from CLIP, or from nothing."""

import dataclasses
import itertools

from vlp_jax.console import log
from vlp_jax.data.clip_pairs import CLIP_PIECES, ClipPairs, learn_clip_pairs
from vlp_jax.data.clips.clip_set import ClipSet
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.coverage import TEXTS_TO_READ
from vlp_jax.errors import UserError
from vlp_jax.imagetext.starting import heads_for, warn_of_other_sizes
from vlp_jax.models.clip import TowerConfig
from vlp_jax.recipes.clip4mc.model import Clip4mcConfig, TemporalConfig
from vlp_jax.recipes.clip4mc.settings import Clip4mcSettings, VideoModelSettings
from vlp_jax.recipes.clip4mc.weights import CLIP4MC, check_frames, video_config
from vlp_jax.train.loading import load_model
from vlp_jax.weights.clip import CLIP, with_grid
from vlp_jax.weights.convert import load_clip_pairs, warn_of_assumed_heads
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

KINDS = (CLIP4MC, CLIP)


def starting_model(settings: Clip4mcSettings) -> Model:
    data = open_clips(settings.data.path, settings.data.channels, held_out=settings.data.held_out)
    wanted = settings.model
    train, start = data.split("train"), load_model(settings.init, KINDS) if settings.init else None
    tokenizer = tokenizer_of(settings, start.card if start else None)
    weights: Weights = {}
    if start:
        warn_of_assumed_heads(settings.init, start.card)
        config, weights = video_config(start.card), start.weights
        sizes = {key: getattr(config.image, key) for key in ("width", "layers", "heads")}
        warn_of_other_sizes(wanted, settings.init, sizes | {"patch_size": config.patch})
    else:
        if tokenizer is None and data.has_texts:
            tokenizer = learn_clip_pairs(itertools.islice(train.texts(None), TEXTS_TO_READ))
        config = _new_towers(wanted, len(tokenizer) if tokenizer else CLIP_PIECES)
    frames = wanted.frames or data.frames
    if not start or start.card.kind == CLIP.name:
        config = _with_new_heads(config, wanted, frames)
        weights = {path: weight for path, weight in weights.items() if path != "logit_scale"}  # as in the original

    grid = _grid(data, config.patch)
    if weights and grid != config.grid:
        log.info(f"Resampling the positions of {config.grid[0]} x {config.grid[1]} patches for {grid[0]} x {grid[1]}.")
        weights = with_grid(weights, config.grid, grid)
    normalisation = wanted.normalisation or config.normalisation
    config = dataclasses.replace(config, grid=grid, frames=frames, seconds=train.seconds, normalisation=normalisation)
    check_frames(config, "config.model.frames")
    return Model(ModelCard(CLIP4MC.name, dataclasses.asdict(config), tokenizer, None), weights)


def tokenizer_of(settings: Clip4mcSettings, card: ModelCard | None) -> ClipPairs | None:
    """None will do for captions that are stored as tokens."""
    tokenizer = (card and card.clip_pairs) or (load_clip_pairs(settings.tokenizer) if settings.tokenizer else None)
    if card and tokenizer and len(tokenizer) != (pieces := video_config(card).vocab_size):
        raise UserError(f"{settings.init} knows {pieces:,} pieces, not {len(tokenizer):,}. Give its own tokeniser.")
    return tokenizer


def _new_towers(wanted: VideoModelSettings, pieces: int) -> Clip4mcConfig:
    def tower(width: int) -> TowerConfig:
        return TowerConfig(width, wanted.layers, heads_for(width, wanted.heads), 4 * width)

    image, text = tower(wanted.width or 768), tower(wanted.width or 512)
    return Clip4mcConfig(image, text, text.width, wanted.patch_size, (1, 1), pieces)


def _with_new_heads(config: Clip4mcConfig, wanted: VideoModelSettings, frames: int) -> Clip4mcConfig:
    temporal = TemporalConfig(wanted.temporal_layers, wanted.temporal_heads, max(frames, TemporalConfig.positions))
    return dataclasses.replace(
        config,
        temporal=temporal if temporal.layers else None,
        video_adapter=wanted.video_adapter_layers,
        text_adapter=wanted.text_adapter_layers,
    )


def _grid(data: ClipSet, patch: int) -> tuple[int, int]:
    height, width = data.size
    if height % patch or width % patch:
        fitting = "x".join(str(max(1, round(side / patch)) * patch) for side in data.size)
        raise UserError(
            f"The frames of {data.root} are {height} x {width}, which patches of {patch} pixels do not cover. "
            f"Prepare the clips with --frame-size {fitting}, or choose a model with other patches."
        )
    return height // patch, width // patch
