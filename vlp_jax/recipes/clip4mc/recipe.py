"""The recipe that trains CLIP4MC to match video clips with their captions."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from vlp_jax.backbones.clip.model import Clip
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.weights import CLIP, with_grid
from vlp_jax.console import log
from vlp_jax.data.clips.clip_set import ClipSet
from vlp_jax.data.clips.demo import CLIPS
from vlp_jax.data.clips.opening import SeparatedClipSet, open_clips, shares_video
from vlp_jax.data.coverage import TEXTS_TO_READ
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.clip_pairs import CLIP_PIECES, ClipPairs, learn_clip_pairs
from vlp_jax.data.tokenizers.siglip import SiglipTokenizer
from vlp_jax.errors import UserError
from vlp_jax.metrics.retrieval import selecting_recall
from vlp_jax.pixeltext.contrast import TOWERS, require_negatives, warn_of_small_validation
from vlp_jax.pixeltext.frozen import cache_frozen_layers
from vlp_jax.pixeltext.starting import new_towers, tokenizer_of, warn_of_kept_sizes
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.clip4mc.evaluation import evaluate_retrieval
from vlp_jax.recipes.clip4mc.inputs import ClipInputs
from vlp_jax.recipes.clip4mc.model import Clip4mc, Clip4mcConfig, TemporalConfig, neutral_weights
from vlp_jax.recipes.clip4mc.objectives import VideoText
from vlp_jax.recipes.clip4mc.settings import Clip4mcSettings, VideoModelSettings
from vlp_jax.recipes.clip4mc.tasks import CaptionedClipTask, TextTask, VideoTask
from vlp_jax.recipes.clip4mc.weights import CLIP4MC, check_frames, video_config
from vlp_jax.train.recipe import (
    EvaluateSplit,
    ParameterRule,
    Recipe,
    SplitFacts,
    layer_number,
    require_split,
    warn_of_unused_options,
)
from vlp_jax.train.starting import new_model, open_start, require_vocabulary_size
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import ClipTokenizer, Model, ModelCard
from vlp_jax.weights.tables import Weights

FAMILIES = (CLIP4MC, SIGLIP, CLIP)  # CLIP would take a SigLIP for its own.
_OBJECTIVE = "video_text"
_TEXTS_PER_PACK = 128  # in evaluation


class Clip4mcRecipe(Recipe):
    """Trains on clips with captions, from CLIP4MC or MineCLIP, from CLIP or SigLIP, or from scratch."""

    settings_type = Clip4mcSettings
    families = FAMILIES
    prepare_arguments = "captions.csv --videos videos/"
    model: Clip4mc

    @classmethod
    def starting_model(cls, settings: Clip4mcSettings) -> Model:
        data = _open_data(settings)
        train = data.split("train")
        if settings.model.from_mean and not settings.init:
            raise UserError(
                "config.model.from_mean needs a pretrained model, and config.init is empty. Name a CLIP or SigLIP, "
                "or train from scratch with config.model.from_mean=False and no frozen layers."
            )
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
            if config.from_mean:
                weights |= neutral_weights(config)
            elif not config.siglip:  # SigLIP's scale belongs with its bias.
                weights.pop("logit_scale", None)  # The original does not take CLIP's either.
        grid = config.grid if config.stretches_frames else _patch_grid(data, config.patch)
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
        if not config.stretches_frames:
            self.data.require_size(config.image_size, settings.init or "the model")
        if config.siglip and not self.data.has_texts:
            raise UserError(
                f"The captions of {self.data.root} are CLIP's tokens, which SigLIP cannot read. "
                "Set config.init to a CLIP, such as openai/clip-vit-base-patch16."
            )
        self.tokenizer = _tokenizer_of(settings, card)
        self._frozen_layers = {tower: self._tower_layers_frozen(tower) for tower in TOWERS}
        self._video_text = VideoText(
            self.model, settings.swap if settings.loss == "swap" else None, self._frozen_layers
        )
        self.objectives = {_OBJECTIVE: self._video_text.objective()}
        self._inputs: dict[str, ClipInputs] = {}  # of the splits that are in use
        if settings.data.path == CLIPS:
            log.info("Data: synthetic clips of squares that move. Each has a twin with the same frames in reverse.")

    @functools.cached_property
    def score(self) -> str:
        return selecting_recall(self._split(self.settings.eval_split).relevance)

    def splits(self) -> Sequence[str]:
        return self.data.splits

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        for split in splits:
            require_split(self.data.root, split, self.data.splits)
            if isinstance(self.tokenizer, SiglipTokenizer):
                texts = list(self.data.split(split).texts(None))
                self.tokenizer.require_readable(texts, self.settings.init or "The model")
        if not training:
            return
        self._warn_of_shared_videos(splits)
        if self.settings.best.from_start:
            validation = self.settings.eval_split
            warn_of_small_validation(validation, len(self.data.split(validation)), "clips")

    def sources(self) -> Sequence[Source]:
        settings, inputs = self.settings, self._split("train")
        clips = inputs.clips
        if settings.cache_frozen and settings.data.crop and self._frozen_layers["image"]:
            raise UserError(
                "Crops change a clip in every epoch, so its frozen layers cannot be cached. "
                "Set config.cache_frozen=False, or config.data.crop=False."
            )
        if settings.loss == "swap" and (unknown := int(np.isnan(clips.entity_sizes).sum())):
            log.warning(f"{unknown:,} of {len(clips):,} clips have no entity size, so their labels are never swapped.")
        per_pack = settings.examples_per_pack
        require_negatives(inputs.relevance, self.data.root, "clips", per_pack * settings.packs_per_step)
        return [Source(_OBJECTIVE, "main", CaptionedClipTask(inputs, per_pack, settings.data.crop), 1.0)]

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        inputs, ties = self._split(split), self.settings.ties
        # Padding costs as much as clips do, where the towers run.
        videos = VideoTask(inputs, min(self.settings.examples_per_pack, len(inputs.clips)))
        texts = TextTask(inputs, _TEXTS_PER_PACK)
        return lambda runner: evaluate_retrieval(runner, self._video_text, videos, texts, self.tokenizer, ties)

    def describe(self, split: str) -> SplitFacts:
        clips = self.data.split(split)
        return SplitFacts(clips.fingerprint, {"clips": len(clips), "captions": len(clips.caption_clips)})

    def parameter_rule(self, path: str) -> ParameterRule:
        return video_text_rule(path, self.model.config, self.settings)

    def precompute(self, frozen: Callable[[], Weights]) -> None:
        layers = {tower: count for tower, count in self._frozen_layers.items() if count}
        if self.settings.cache_frozen and layers:
            # The cache knows only the towers, so that it serves runs with other temporal encoders and adapters.
            cache_frozen_layers(Clip(self.model.config.towers, self.model.dtype), frozen(), layers, self._inputs)

    def advice(self, model: str, data: str) -> str:
        return f'Next, try it:\n  vlp-jax predict {model} clip.mp4 --text "milk a cow" --text "chop a tree"'

    def _split(self, name: str) -> ClipInputs:
        if name not in self._inputs:
            require_split(self.data.root, name, self.data.splits)
            config = self.model.config
            self._inputs[name] = ClipInputs(self.data.split(name), self.tokenizer, config.towers, config.frames)
        return self._inputs[name]

    def _tower_layers_frozen(self, tower: str) -> int:
        """Return how many of a tower's own layers are frozen, from its stem up."""
        depth = self.model.config.tower(tower).depth
        return min(depth, max(self.settings.frozen_layers(tower, depth), self.settings.optimizer.freeze_below))

    def _warn_of_shared_videos(self, splits: Sequence[str]) -> None:
        """Say if training leaves out clips of held-out videos, or else if a scored split has videos of train."""
        if isinstance(self.data, SeparatedClipSet):
            if self.data.left_out:
                log.warning(f"Training leaves out {self.data.left_out:,} clips whose videos a held-out split also has.")
            return
        train = self.data.split("train")
        for split in splits:
            if split != "train" and (seen := int(shares_video(self.data.split(split), [train]).sum())):
                log.warning(
                    f"{seen:,} of the {len(self.data.split(split)):,} clips of {split} are from videos that train also "
                    "has, so its scores will be higher than on new footage. See config.data.separate_videos."
                )


def video_text_rule(path: str, config: Clip4mcConfig, settings: Clip4mcSettings) -> ParameterRule:
    """Return a parameter's rule, as in the original, which decays every parameter.

    A side's layers are its tower's, then for video the temporal encoder, and then the adapter, even if it is empty.
    """
    if path in ("logit_scale", "logit_bias"):  # A softmax does not see SigLIP's bias. CLIP keeps its scale below 100.
        never_frozen = settings.optimizer.freeze_below
        limit = None if config.siglip else math.log(100)
        return ParameterRule(
            decayed=True, layer=never_frozen, top=never_frozen, used=path == "logit_scale", limit=limit
        )
    part = path.partition("/")[0]
    tower = "text" if part in ("text", "text_adapter") else "image"
    blocks = config.tower(tower).layers
    top = blocks + (2 if tower == "text" else 3)
    first_trained = settings.frozen_layers(tower, config.tower(tower).depth)
    fused = ""
    if part in ("image", "text"):
        layer = layer_number(path, blocks)
        fused = re.sub(r"/(query|key|value)/", "/in/", path)
    else:
        layer = top if part.endswith("_adapter") else top - 1
    return ParameterRule(decayed=True, layer=layer, top=top, frozen=layer < first_trained, fused=fused)


def _open_data(settings: Clip4mcSettings) -> ClipSet:
    data = settings.data
    return open_clips(data.path, data.channels, held_out=data.held_out, separate_videos=data.separate_videos)


def _tokenizer_of(settings: Clip4mcSettings, card: ModelCard | None) -> ClipTokenizer | None:
    """Return the model's tokeniser, or else config.tokenizer. None will do for captions that are stored as tokens."""
    if card and video_config(card).siglip:
        return tokenizer_of(settings.init, card, settings.tokenizer)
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
        from_mean=settings.from_mean,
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
