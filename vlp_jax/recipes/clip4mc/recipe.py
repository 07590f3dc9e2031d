"""Assembles a new run's model from CLIP4MC or MineCLIP, from CLIP, or from nothing."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vlp_jax.backbones.clip.model import TowerConfig, layer_of
from vlp_jax.backbones.clip.weights import CLIP, with_grid
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.clips.clip_set import Clips, ClipSet
from vlp_jax.data.clips.demo import CLIPS
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.coverage import TEXTS_TO_READ
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.clip_pairs import CLIP_PIECES, ClipPairs, learn_clip_pairs
from vlp_jax.errors import UserError
from vlp_jax.metrics.recall import selecting_recall
from vlp_jax.metrics.tables import figure_table
from vlp_jax.recipes.clip4mc.evaluation import scored
from vlp_jax.recipes.clip4mc.model import Clip4mc, Clip4mcConfig, TemporalConfig
from vlp_jax.recipes.clip4mc.objectives import VideoText
from vlp_jax.recipes.clip4mc.settings import Clip4mcSettings, VideoModelSettings
from vlp_jax.recipes.clip4mc.tasks import CaptionedClipTask, TextTask, VideoTask, find_equal_texts
from vlp_jax.recipes.clip4mc.weights import CLIP4MC, check_frames, video_config
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import ParameterRule, Recipe, Runner, SplitFacts
from vlp_jax.train.starting import heads_for, require_split, warn_of_other_sizes, warn_of_unused_options
from vlp_jax.weights.convert import load_clip_pairs, warn_of_assumed_heads
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

FAMILIES = (CLIP4MC, CLIP)


def starting_model(settings: Clip4mcSettings) -> Model:
    data = open_clips(settings.data.path, settings.data.channels, held_out=settings.data.held_out)
    wanted = settings.model
    train, start = data.split("train"), load_model(settings.init, FAMILIES) if settings.init else None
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


TEXTS_PER_PACK = 128
_OBJECTIVE = "video_text"


class Clip4mcRecipe(Recipe):
    settings_type, families, score = Clip4mcSettings, FAMILIES, "mean_recall"
    prepare_arguments = "captions.csv --videos videos/"
    model: Clip4mc

    @classmethod
    def starting_model(cls, settings: Clip4mcSettings) -> Model:
        return starting_model(settings)

    def __init__(self, settings: Clip4mcSettings, card: ModelCard) -> None:
        self.settings = settings
        self.data = open_clips(settings.data.path, settings.data.channels, held_out=settings.data.held_out)
        config = CLIP4MC.config_of(card)
        warn_of_unused_options(settings.model, frames=config.frames, normalisation=config.normalisation)
        self.model = Clip4mc(config, activation_dtype(settings.precision))
        self.data.require_size(config.image_size, settings.init or "the model")
        self.tokenizer = tokenizer_of(settings, card)
        swap = settings.swap if settings.loss == "swap" else None
        self.objectives = {_OBJECTIVE: VideoText(self.model, swap).objective()}
        if settings.data.path == CLIPS:
            log.info("Data: synthetic clips of squares that move. Each has a twin with the same frames in reverse.")

    def parameter_rule(self, path: str) -> ParameterRule:
        return rule_of(path, self.model.config, self.settings)

    def sources(self) -> Sequence[Source]:
        clips, settings = self.data.split("train"), self.settings
        if min(len(clips), settings.examples_per_pack * settings.packs_per_step) < 2:
            raise UserError("A step needs two clips to tell apart. Give more, or raise config.examples_per_step.")
        if settings.loss == "swap" and (unknown := int(np.isnan(clips.entity_sizes).sum())):
            log.warning(f"{unknown:,} of {len(clips):,} clips have no entity size, so their labels are never swapped.")
        tokens, frames = checked_tokens(clips, self.model.config, self.tokenizer), self.model.config.frames
        equal_texts = find_equal_texts(clips, tokens, self.tokenizer)
        task = CaptionedClipTask(clips, settings.examples_per_pack, tokens, equal_texts, frames, settings.data.crop)
        if (task.relevance.image_counts(np.arange(len(task))) == len(clips)).all():
            raise UserError(
                f"The split train of {self.data.root} has no negatives to learn from: all clips have the same "
                "captions, as the model reads them. Add clips with other captions."
            )
        return [Source(_OBJECTIVE, "main", task, 1.0)]

    def splits(self) -> Sequence[str]:
        return self.data.splits

    def describe(self, split: str) -> SplitFacts:
        clips = self.data.split(split)
        return SplitFacts(clips.fingerprint, {"clips": len(clips), "captions": len(clips.caption_clips)})

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        require_split(self.data.root, split, self.data.splits)
        clips, config = self.data.split(split), self.model.config
        videos = VideoTask(clips, self.settings.examples_per_pack, config.frames)
        tokens = checked_tokens(clips, config, self.tokenizer)
        texts = TextTask(clips, TEXTS_PER_PACK, tokens, find_equal_texts(clips, tokens, self.tokenizer))
        if selecting or split == self.settings.eval_split:
            self.score = selecting_recall(texts.relevance)
        return lambda runner: scored(runner, self.model, videos, texts, self.tokenizer, self.settings.ties)

    def table(self, scores: Mapping[str, Mapping[str, float]]) -> str:
        return figure_table(scores)

    def advice(self, model: str, data: str) -> str:
        return f'Next, try it:\n  vlp-jax predict {model} clip.mp4 --text "milk a cow" --text "chop a tree"'


def rule_of(path: str, config: Clip4mcConfig, settings: Clip4mcSettings) -> ParameterRule:
    """A side's layers are its tower's, for video the temporal encoder, and the adapter, even if it is empty."""
    if path == "logit_scale":
        never_frozen = settings.optimizer.freeze_below
        return ParameterRule(True, never_frozen, never_frozen, limit=math.log(100))
    part = path.partition("/")[0]
    if part in ("text", "text_adapter"):
        tower, top, below = config.text, config.text.layers + 2, settings.text_freeze_layer
    else:
        tower, top, below = config.image, config.image.layers + 3, settings.video_freeze_layer
    if part in ("image", "text"):
        layer, fused = layer_of(path, tower), re.sub(r"/(query|key|value)/", "/in/", path)
    else:
        layer, fused = top - (not part.endswith("_adapter")), ""
    return ParameterRule(True, layer, top, frozen=layer < below, fused=fused)


def checked_tokens(clips: Clips, config: Clip4mcConfig, tokenizer: ClipPairs | None) -> CachedArrays:
    tokens = clips.tokens(tokenizer, config.positions)
    ids_NL = tokens["ids"]
    odd_N = (ids_NL.max(1) != config.vocab_size - 1) | (ids_NL.argmax(1) >= config.positions)
    if odd_N.any():
        name = list(clips.names())[clips.caption_clips[odd_N.argmax()]]
        raise UserError(
            f"The tokens of the clip {name} do not suit the model, which reads up to {config.positions} ids that end "
            f"with its largest, {config.vocab_size - 1}. Tokenise the texts with the model's own tokeniser."
        )
    if full := int((ids_NL.argmax(1) == config.positions - 1).sum()):
        log.info(f"{full:,} texts fill the model's {config.positions} positions. Any longer are cut to that length.")
    return tokens
