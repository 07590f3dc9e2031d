"""The recipe that trains CLIP4MC to match video clips with their captions."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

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
from vlp_jax.metrics.retrieval import selecting_recall
from vlp_jax.pixeltext.contrast import require_negatives
from vlp_jax.pixeltext.starting import new_towers, warn_of_kept_sizes
from vlp_jax.recipes.clip4mc.evaluation import evaluate_retrieval
from vlp_jax.recipes.clip4mc.model import Clip4mc, Clip4mcConfig, TemporalConfig
from vlp_jax.recipes.clip4mc.objectives import VideoText
from vlp_jax.recipes.clip4mc.settings import Clip4mcSettings, VideoModelSettings
from vlp_jax.recipes.clip4mc.tasks import CaptionedClipTask, TextTask, VideoTask, find_equal_texts
from vlp_jax.recipes.clip4mc.weights import CLIP4MC, check_frames, video_config
from vlp_jax.train.recipe import (
    EvaluateSplit,
    ParameterRule,
    Recipe,
    SplitFacts,
    activation_dtype,
    layer_number,
    require_split,
    warn_of_unused_options,
)
from vlp_jax.train.starting import new_model, open_start, require_vocabulary_size
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import Model, ModelCard

FAMILIES = (CLIP4MC, CLIP)
_OBJECTIVE = "video_text"
_TEXTS_PER_PACK = 128  # in evaluation


class Clip4mcRecipe(Recipe):
    """Trains on clips with captions, from CLIP4MC or MineCLIP, from CLIP, or from scratch."""

    settings_type = Clip4mcSettings
    families = FAMILIES
    prepare_arguments = "captions.csv --videos videos/"
    model: Clip4mc

    @classmethod
    def starting_model(cls, settings: Clip4mcSettings) -> Model:
        data = _open_data(settings)
        train = data.split("train")
        start = open_start(settings.init, cls.families)
        tokenizer = _tokenizer_of(settings, start.card)
        if start.card:
            config = video_config(start.card)
            warn_of_kept_sizes(settings.model, start.name, start.card, config)
        else:
            if tokenizer is None and data.has_texts:
                tokenizer = learn_clip_pairs(itertools.islice(train.texts(None), TEXTS_TO_READ))
            config = Clip4mcConfig(**vars(new_towers(settings.model, len(tokenizer) if tokenizer else CLIP_PIECES)))

        weights = dict(start.weights)
        frames = settings.model.frames or data.frames
        if not start.config_as(CLIP4MC):
            config = _with_new_heads(config, settings.model, frames)
            weights.pop("logit_scale", None)  # The original does not take CLIP's either.
        grid = _patch_grid(data, config.patch)
        if weights and grid != config.grid:
            rows, columns = config.grid
            log.info(f"Resampling the positions of {rows} x {columns} patches for {grid[0]} x {grid[1]}.")
            weights = with_grid(weights, config.grid, grid)
        config = dataclasses.replace(
            config,
            grid=grid,
            frames=frames,
            seconds=train.seconds,
            normalisation=settings.model.normalisation or config.normalisation,
        )
        check_frames(config, "config.model.frames")
        return new_model(CLIP4MC, config, weights, tokenizer)

    def __init__(self, settings: Clip4mcSettings, card: ModelCard) -> None:
        self.settings = settings
        self.data = _open_data(settings)
        config = CLIP4MC.config_of(card)
        warn_of_unused_options(settings.model, frames=config.frames, normalisation=config.normalisation)
        self.model = Clip4mc(config, activation_dtype(settings.precision))
        self.data.require_size(config.image_size, settings.init or "the model")
        self.tokenizer = _tokenizer_of(settings, card)
        swap = settings.swap if settings.loss == "swap" else None
        self.objectives = {_OBJECTIVE: VideoText(self.model, swap).objective()}
        self._evaluation_texts = functools.cache(self._open_texts)
        if settings.data.path == CLIPS:
            log.info("Data: synthetic clips of squares that move. Each has a twin with the same frames in reverse.")

    @functools.cached_property
    def score(self) -> str:
        return selecting_recall(self._evaluation_texts(self.settings.eval_split).relevance)

    def splits(self) -> Sequence[str]:
        return self.data.splits

    def sources(self) -> Sequence[Source]:
        settings, config = self.settings, self.model.config
        clips = self.data.split("train")
        if settings.loss == "swap" and (unknown := int(np.isnan(clips.entity_sizes).sum())):
            log.warning(f"{unknown:,} of {len(clips):,} clips have no entity size, so their labels are never swapped.")
        tokens = checked_tokens(clips, config, self.tokenizer)
        equal_texts = find_equal_texts(clips, tokens, self.tokenizer)
        per_pack = settings.examples_per_pack
        task = CaptionedClipTask(clips, per_pack, tokens, equal_texts, config.frames, settings.data.crop)
        require_negatives(task.relevance, self.data.root, "clips", per_pack * settings.packs_per_step)
        return [Source(_OBJECTIVE, "main", task, 1.0)]

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        texts = self._evaluation_texts(split)
        videos = VideoTask(texts.clips, self.settings.examples_per_pack, self.model.config.frames)
        return lambda runner: evaluate_retrieval(runner, self.model, videos, texts, self.tokenizer, self.settings.ties)

    def describe(self, split: str) -> SplitFacts:
        clips = self.data.split(split)
        return SplitFacts(clips.fingerprint, {"clips": len(clips), "captions": len(clips.caption_clips)})

    def parameter_rule(self, path: str) -> ParameterRule:
        return video_text_rule(path, self.model.config, self.settings)

    def advice(self, model: str, data: str) -> str:
        return f'Next, try it:\n  vlp-jax predict {model} clip.mp4 --text "milk a cow" --text "chop a tree"'

    def _open_texts(self, split: str) -> TextTask:
        require_split(self.data.root, split, self.data.splits)
        clips = self.data.split(split)
        tokens = checked_tokens(clips, self.model.config, self.tokenizer)
        return TextTask(clips, _TEXTS_PER_PACK, tokens, find_equal_texts(clips, tokens, self.tokenizer))


def video_text_rule(path: str, config: Clip4mcConfig, settings: Clip4mcSettings) -> ParameterRule:
    """Return a parameter's rule, as in the original, which decays every parameter.

    A side's layers are its tower's, then for video the temporal encoder, and then the adapter, even if it is empty.
    """
    if path == "logit_scale":
        never_frozen = settings.optimizer.freeze_below
        return ParameterRule(decayed=True, layer=never_frozen, top=never_frozen, limit=math.log(100))
    part = path.partition("/")[0]
    if part in ("text", "text_adapter"):
        blocks = config.text.layers
        top = blocks + 2
        first_trained = settings.text_freeze_layer
    else:
        blocks = config.image.layers
        top = blocks + 3
        first_trained = settings.video_freeze_layer
    fused = ""
    if part in ("image", "text"):
        layer = layer_number(path, blocks)
        fused = re.sub(r"/(query|key|value)/", "/in/", path)
    else:
        layer = top if part.endswith("_adapter") else top - 1
    return ParameterRule(decayed=True, layer=layer, top=top, frozen=layer < first_trained, fused=fused)


def checked_tokens(clips: Clips, config: Clip4mcConfig, tokenizer: ClipPairs | None) -> CachedArrays:
    """Return the tokens of the clips' captions, and refuse any that do not end as the model expects."""
    tokens = clips.tokens(tokenizer, config.positions)
    ids_NL = tokens["ids"]
    end_N = ids_NL.argmax(1)  # The end token has the largest id.
    unsuitable_N = (ids_NL.max(1) != config.vocab_size - 1) | (end_N >= config.positions)
    if unsuitable_N.any():
        name = list(clips.names())[clips.caption_clips[unsuitable_N.argmax()]]
        raise UserError(
            f"The tokens of the clip {name} do not suit the model, which reads up to {config.positions} ids that end "
            f"with its largest, {config.vocab_size - 1}. Tokenise the texts with the model's own tokeniser."
        )
    if full := int((end_N == config.positions - 1).sum()):
        log.info(f"{full:,} texts fill the model's {config.positions} positions. Any longer are cut to that length.")
    return tokens


def _open_data(settings: Clip4mcSettings) -> ClipSet:
    return open_clips(settings.data.path, settings.data.channels, held_out=settings.data.held_out)


def _tokenizer_of(settings: Clip4mcSettings, card: ModelCard | None) -> ClipPairs | None:
    """Return the model's tokeniser, or else config.tokenizer. None will do for captions that are stored as tokens."""
    tokenizer = card.clip_pairs if card else None
    if tokenizer is None and settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer, ClipPairs)
    if card and tokenizer:
        require_vocabulary_size(settings.init, video_config(card).vocab_size, tokenizer)
    return tokenizer


def _with_new_heads(config: Clip4mcConfig, settings: VideoModelSettings, frames: int) -> Clip4mcConfig:
    """Add what CLIP4MC puts on top of CLIP's towers: the temporal encoder and the adapters."""
    temporal = TemporalConfig(settings.temporal_layers, settings.temporal_heads, max(frames, TemporalConfig.positions))
    return dataclasses.replace(
        config,
        temporal=temporal if temporal.layers else None,
        video_adapter=settings.video_adapter_layers,
        text_adapter=settings.text_adapter_layers,
    )


def _patch_grid(data: ClipSet, patch: int) -> tuple[int, int]:
    """Return how many patches cover a frame, down and across, and refuse a size that they do not divide."""
    height, width = data.size
    if height % patch or width % patch:
        fitting = "x".join(str(max(1, round(side / patch)) * patch) for side in data.size)
        raise UserError(
            f"The frames of {data.root} are {height} x {width}, which patches of {patch} pixels do not cover. "
            f"Prepare the clips with --frame-size {fitting}, or choose a model with other patches."
        )
    return height // patch, width // patch
