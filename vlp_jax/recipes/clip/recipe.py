"""The recipe that fine-tunes CLIP or SigLIP on pictures with captions, or trains a CLIP from scratch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.backbones.clip.model import Clip
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.weights import CLIP
from vlp_jax.data.captions.pictures import PictureSet, open_pictures
from vlp_jax.data.coverage import TEXTS_TO_READ
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs, learn_clip_pairs
from vlp_jax.errors import UserError
from vlp_jax.metrics.retrieval import retrieval_recall, selecting_recall
from vlp_jax.pixeltext.contrast import TOWERS, require_negatives, warn_of_small_validation
from vlp_jax.pixeltext.frozen import cache_frozen_layers
from vlp_jax.pixeltext.starting import new_towers, tokenizer_of, warn_of_kept_sizes
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.clip.inputs import SplitInputs
from vlp_jax.recipes.clip.objectives import PictureText
from vlp_jax.recipes.clip.settings import ClipSettings
from vlp_jax.recipes.clip.tasks import CaptionedPictureTask, PictureTask, TextTask
from vlp_jax.regiontext.evaluation import Rankings
from vlp_jax.train.pack_runner import collect
from vlp_jax.train.recipe import EvaluateSplit, ParameterRule, Recipe, Runner, SplitFacts, layer_number, require_split
from vlp_jax.train.starting import new_model, open_start
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

_OBJECTIVE = "picture_text"
_DECAYED = ("kernel", "projection")  # Only matrices are. Embeddings, norms and biases are not.


class ClipRecipe(Recipe):
    """Trains CLIP's or SigLIP's towers to match pictures with their captions."""

    settings_type = ClipSettings
    families = (SIGLIP, CLIP)
    prepare_arguments = "captions.csv --images photos/"
    model: Clip

    @classmethod
    def starting_model(cls, settings: ClipSettings) -> Model:
        train = _open_data(settings).split("train")  # First, so that a wrong path costs no download.
        start = open_start(settings.init, cls.families)
        if start.card:
            config = CLIP.config_of(start.card)
            warn_of_kept_sizes(settings.model, start.name, start.card, config)
            family = SIGLIP if config.siglip else CLIP
            return new_model(family, config, start.weights, tokenizer_of(settings.init, start.card, settings.tokenizer))
        if settings.tokenizer:
            tokenizer = load_tokenizer(settings.tokenizer, ClipPairs)
        else:
            tokenizer = learn_clip_pairs(itertools.islice(train.texts(), TEXTS_TO_READ))
        side, rest = divmod(settings.model.image_size, settings.model.patch_size)
        if rest:
            raise UserError("config.model.patch_size does not divide config.model.image_size. Change one of them.")
        return new_model(CLIP, new_towers(settings.model, len(tokenizer), (side, side)), {}, tokenizer)

    def __init__(self, settings: ClipSettings, card: ModelCard) -> None:
        self.settings = settings
        self.data = _open_data(settings)
        config = CLIP.config_of(card)
        self.model = Clip(config, activation_dtype(settings.precision))
        self.tokenizer = tokenizer_of(settings.init, card, settings.tokenizer)
        self._frozen_layers = {tower: settings.frozen_layers(tower, config.tower(tower).depth) for tower in TOWERS}
        self._objective = PictureText(self.model, settings.loss, self._frozen_layers)
        self.objectives = {_OBJECTIVE: self._objective.objective()}
        self._inputs: dict[str, SplitInputs] = {}  # of the splits that are in use

    @functools.cached_property
    def score(self) -> str:
        return selecting_recall(self._split(self.settings.eval_split).relevance)

    def splits(self) -> Sequence[str]:
        return self.data.splits

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        for split in splits:
            require_split(self.data.root, split, self.data.splits)
            self.tokenizer.require_readable(self.data.split(split).texts(), self.settings.init or "The model")
        if training:
            validation = self.settings.eval_split
            warn_of_small_validation(validation, len(self.data.split(validation)), "pictures")

    def sources(self) -> Sequence[Source]:
        settings, inputs = self.settings, self._split("train")
        if all(self._frozen_layers[tower] == self.model.config.tower(tower).depth for tower in TOWERS):
            raise UserError("Both towers are frozen whole. Lower config.image_freeze_layer or text_freeze_layer.")
        if settings.cache_frozen and settings.data.augments and self._frozen_layers["image"]:
            raise UserError(
                "Crops and flips change a picture in every epoch, so its frozen layers cannot be cached. "
                "Set config.cache_frozen=False, or leave out config.data.smallest_crop and config.data.flip."
            )
        require_negatives(
            inputs.relevance, self.data.root, "pictures", settings.examples_per_pack * settings.packs_per_step
        )
        patches = math.prod(self.model.config.grid)
        task = CaptionedPictureTask(inputs, settings.examples_per_pack, settings.data, patches)
        return [Source(_OBJECTIVE, "main", task, 1.0)]

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        inputs, size = self._split(split), self.settings.examples_per_pack
        rankings = Rankings(inputs.pictures.names, inputs.pictures.texts, inputs.relevance)
        picture_vectors, text_vectors = (functools.partial(self._objective.vectors, tower) for tower in TOWERS)

        def evaluate(runner: Runner) -> dict[str, float]:
            image_MD = collect(runner, "pictures", picture_vectors, PictureTask(inputs, size))
            text_ND = collect(runner, "texts", text_vectors, TextTask(inputs, size))[inputs.caption_texts]
            rankings.offer_vectors(runner, text_ND, image_MD)
            return retrieval_recall(text_ND, image_MD, inputs.relevance)

        return evaluate

    def describe(self, split: str) -> SplitFacts:
        pictures = self.data.split(split)
        return SplitFacts(pictures.fingerprint, {"images": len(pictures), "captions": len(pictures.caption_images)})

    def parameter_rule(self, path: str) -> ParameterRule:
        config = self.model.config
        tower = path.partition("/")[0]
        if tower not in TOWERS:  # The logit's scale or bias. CLIP's training keeps its scale below 100.
            never_frozen = self.settings.optimizer.freeze_below
            limit = None if config.siglip else math.log(100)
            return ParameterRule(decayed=False, layer=never_frozen, top=never_frozen, limit=limit)
        rule = tower_rule(path, config)
        return dataclasses.replace(rule, frozen=rule.layer < self._frozen_layers[tower])

    def precompute(self, frozen: Callable[[], Weights]) -> None:
        layers = {tower: count for tower, count in self._frozen_layers.items() if count}
        if self.settings.cache_frozen and layers:
            cache_frozen_layers(self.model, frozen(), layers, self._inputs)

    def advice(self, model: str, data: str) -> str:
        return f"Next, search with it:\n  vlp-jax index {model} {data} --out tuned-index"

    def _split(self, name: str) -> SplitInputs:
        if name not in self._inputs:
            require_split(self.data.root, name, self.data.splits)
            self._inputs[name] = SplitInputs(self.data.split(name), self.tokenizer, self.model.config)
        return self._inputs[name]


def tower_rule(path: str, config: ClipConfig) -> ParameterRule:
    """Return the rule of a tower's parameter. Each tower is a stack of its own."""
    blocks = config.tower(path.partition("/")[0]).layers
    return ParameterRule(path.endswith(_DECAYED), layer_number(path, blocks), top=blocks + 1)


def _open_data(settings: ClipSettings) -> PictureSet:
    return open_pictures(settings.data.path, settings.data.held_out)
