"""VLP-MABSA's recipes: pre-training on five tasks in turn, and fine-tuning to find aspects and their sentiments."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from vlp_jax.backbones.bart.model import BartConfig, Dropouts, StackConfig
from vlp_jax.backbones.bart.weights import BART, WORDS, first_layers
from vlp_jax.console import log
from vlp_jax.data.posts.demo import POSTS
from vlp_jax.data.posts.opening import open_posts, splits_with_validation
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.byte_pairs import BytePairs, learn_byte_pairs
from vlp_jax.errors import UserError
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.mabsa.evaluation import DecodingTask, evaluate_aspects
from vlp_jax.recipes.mabsa.examples import PostInputs
from vlp_jax.recipes.mabsa.model import TEXT_START, HeadDropouts, Mabsa, MabsaConfig, TrainedTask
from vlp_jax.recipes.mabsa.objectives import head_predictions, objective
from vlp_jax.recipes.mabsa.settings import FinetuneSettings, MabsaModelSettings, MabsaSettings, PretrainSettings
from vlp_jax.recipes.mabsa.tasks import NEEDS, TrainingTask, posts_serving
from vlp_jax.recipes.mabsa.tokens import (
    ADDED_ROWS,
    ADDED_TOKENS,
    AddedTokens,
    TokenLayout,
    extend_word_table,
    moved_rows,
)
from vlp_jax.recipes.mabsa.weights import MABSA
from vlp_jax.train.recipe import EvaluateSplit, ParameterRule, Recipe, Runner, SplitFacts, layer_number, require_split
from vlp_jax.train.starting import (
    Start,
    checked_weights,
    heads_for,
    layers_to_keep,
    named_tokenizer,
    new_model,
    open_start,
    require_vocabulary_size,
    warn_of_other_sizes,
)
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.sizes import warn_of_assumed_heads

_FIXED_BIASES = ("mlm_head/bias", "anp_head/bias")  # The original never trains them.
_PARTS = {  # The paths of the parts that `model.reinit` can name.
    "feature_projection": ("regions/",),
    "pointer_head": ("pointer_head/",),
    "mrm_head": ("mrm_head/",),
    "sentiment_head": ("sentiment_head/",),
}
_SCORES = {"jmasa": "aesc_f", "mate": "oe_f", "masc": "sc_acc"}  # What picks the best checkpoint, by task.


class MabsaRecipe(Recipe):
    """What both recipes share: a model that starts from VLP-MABSA, from BART or from scratch, and its posts."""

    families = (MABSA, BART)
    unused = _FIXED_BIASES
    prepare_arguments = "posts.json --images photos/"
    model: Mabsa

    @classmethod
    def starting_model_for(cls, settings: MabsaSettings, task: TrainedTask) -> Model:
        """Return a new run's model, with the heads of `task`."""
        data = open_posts(settings.data.path)
        features = None if settings.text_only else data.features
        start = open_start(settings.init, cls.families)
        earlier = start.config_as(MABSA)
        if start.card:
            warn_of_assumed_heads(start.name, start.card)
            trunk = earlier.trunk if earlier else BART.config_of(start.card)
            tokenizer = _tokenizer_of(settings, start.card, earlier.base_vocab if earlier else trunk.vocab_size)
            trunk = _pretrained_trunk(trunk, settings.model, start.name)
        else:
            if settings.tokenizer:
                tokenizer = load_tokenizer(settings.tokenizer, BytePairs)
            else:
                words = (word for post in data.split("train") for word in (*post.words, *(post.pair or "").split()))
                tokenizer = learn_byte_pairs(words)
            trunk = _new_trunk(settings.model)

        # A model that goes on with its task keeps its layout, which decides the tokens that its classes are fed as.
        layout: TokenLayout = "2023"
        if earlier and earlier.task == task and task != "pretraining":
            layout = earlier.layout
        earlier_text_start = earlier.text_start if earlier else 0
        init_std = settings.model.init_std or trunk.init_std
        config = MabsaConfig(
            trunk=dataclasses.replace(trunk, vocab_size=len(tokenizer) + ADDED_ROWS, init_std=init_std),
            base_vocab=len(tokenizer),
            layout=layout,
            task=task,
            feature_width=features.width if features else 0,
            classes=features.classes if features and task == "pretraining" else 0,
            text_start=TEXT_START if features else earlier_text_start,
        )
        if start.card:
            start = _with_added_tokens(start, config, tokenizer, settings)
        weights = checked_weights(
            start, Mabsa(config), data.root, features, parts=_PARTS, reinit=settings.model.reinit, unused=cls.unused
        )
        return new_model(MABSA, config, weights, tokenizer, features)

    def __init__(self, settings: MabsaSettings, card: ModelCard) -> None:
        config = MABSA.config_of(card)
        if config.known_tokens < ADDED_TOKENS:
            raise UserError(f"{settings.init} has other added tokens than ours, so it cannot be scored. Train from it.")
        self.settings = settings
        self.data = open_posts(settings.data.path)
        self.tokenizer = _tokenizer_of(settings, card, config.base_vocab)
        self.model = Mabsa(config, *_dropouts(settings.model), activation_dtype(settings.precision))
        self.blocks = config.trunk.encoder.layers + config.trunk.decoder.layers
        self.inputs = functools.cache(self._open_inputs)  # by split
        self._splits = splits_with_validation(self.data, settings.data.held_out, settings.data.held_out_with_copies)
        self._trained_on = card.features
        self._reads_images = self._can_read_images()
        if settings.data.path == POSTS:
            log.info("Data: synthetic posts about invented places and products, with drawings of shapes.")

    def splits(self) -> Sequence[str]:
        return list(self._splits)

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        if self.settings.text_only or not self.model.config.feature_width:
            return
        if not self.data.features:
            raise UserError(
                f"The model was trained on posts with their images, and {self.data.root} has none. "
                "Give data with images, or score the text alone: --config.text_only=True."
            )
        if self._trained_on:
            self._trained_on.require_like(self.data.features, "The model", self.data.root)

    def describe(self, split: str) -> SplitFacts:
        return SplitFacts(self._splits[split].fingerprint, {"posts": len(self._splits[split])})

    def parameter_rule(self, path: str) -> ParameterRule:
        """Return the usual rule, in a stack of the embeddings, the encoder's blocks, the decoder's, and the heads."""
        below = self.model.config.trunk.encoder.layers if path.startswith("trunk/decoder/") else 0
        layer = layer_number(path, self.blocks, inputs=("trunk", "regions"), blocks_below=below)
        return dataclasses.replace(super().parameter_rule(path), layer=layer)

    def task(self, objective: str, split: str, rate: float = 0.0) -> TrainingTask:
        """Return an objective's task on a split, which masks at `rate`. It is empty if no post serves the objective."""
        inputs = self.inputs(split)
        posts = self.usable_posts(objective, split)
        task = TrainingTask(inputs, posts, self.settings.examples_per_pack, objective, rate)
        if len(task) and task.shape.longest["decoder"] > self.model.config.trunk.positions:
            raise UserError(f"A post in {split} of {self.data.root} has more spans than the model can write. Split it.")
        return task

    def usable_posts(self, objective: str, split: str) -> np.ndarray:
        """Return the numbers of the posts that have what an objective needs, and say how many do not."""
        posts = posts_serving(self.inputs(split), objective)
        total = len(self._splits[split])
        if 0 < len(posts) < total:
            log.info(f"{split}: {objective} leaves out {total - len(posts):,} posts without {NEEDS[objective]}.")
        return posts

    def _open_inputs(self, split: str) -> PostInputs:
        require_split(self.data.root, split, self.splits())
        limit = min(self.settings.data.max_txt_len, self.model.config.most_pieces)
        inputs = PostInputs(self._splits[split], self.tokenizer, self.model.config, limit, self._reads_images)
        if split == "val" and split not in self.data.splits:
            log.info(f"The data has no validation split, so {len(inputs.posts):,} training posts are held out for one.")
        if cut := int((inputs.sizes.pieces > limit).sum()):
            log.info(f"{split}: {cut:,} posts have over {limit} pieces, and are cut to that length.")
        return inputs

    def _can_read_images(self) -> bool:
        """Return whether the settings, the model and the data all allow images. Refuse features of another width."""
        width = self.model.config.feature_width
        features = self.data.features
        if self.settings.text_only or not width or not features:
            log.info("Reading the text alone, without images.")
            return False
        if features.width != width:
            raise UserError(
                f"{self.data.root} has {features.width}-wide features, but the model reads {width}. "
                "Give data with the model's own features, or set --config.text_only=True."
            )
        return True


class MabsaPretrain(MabsaRecipe):
    """Pre-training, in which the tasks that the data has labels for take turns."""

    settings_type = PretrainSettings
    settings: PretrainSettings

    @classmethod
    def starting_model(cls, settings: PretrainSettings) -> Model:
        return cls.starting_model_for(settings, "pretraining")

    def __init__(self, settings: PretrainSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if self.model.config.task != "pretraining":
            raise UserError(f"{settings.init} is a fine-tuned model. Score it with --config=mabsa_finetune.")
        inputs = self.inputs("train" if "train" in self.splits() else settings.eval_split)
        self.objectives = {
            name: objective(self.model, name) for name in settings.tasks.on if len(posts_serving(inputs, name))
        }
        for name in settings.tasks.on:
            if name not in self.objectives:
                log.warning(f"{name} is not trained: this run has no post with {NEEDS[name]}.")
        if not self.objectives:
            raise UserError(f"{self.data.root} serves none of config.tasks. Set --config.tasks.mlm=True.")
        features = self.data.features
        if "mrm" in self.objectives and features and features.classes != self.model.config.classes:
            raise UserError(
                f"{self.data.root} has probabilities of {features.classes} classes, and the model predicts "
                f"{self.model.config.classes}. Set --config.tasks.mrm=False."
            )

    def sources(self) -> Sequence[Source]:
        return [Source(name, "main", task, 1.0, in_turn=True) for name, task in self._tasks("train").items()]

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        tasks = self._tasks(split)
        if not tasks:
            raise UserError(f"No post in {split} of {self.data.root} serves config.tasks. Set another eval_split.")

        def validate(runner: Runner) -> dict[str, float]:
            figures: dict[str, float] = {}
            for name, task in tasks.items():
                means = runner.outcome(name, self.objectives[name].loss, task, head_predictions(self.model, task))
                figures |= {f"{name}/{key}": value for key, value in means.items()}
            return figures | {"loss": sum(figures[f"{name}/loss"] for name in tasks)}

        return validate

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, fine-tune it on posts with aspects:\n  python -m vlp_jax.main --config=mabsa_finetune:small "
            f"--config.init={model} --config.data.path=POSTS"
        )

    def _tasks(self, split: str) -> dict[str, TrainingTask]:
        """Return the task of each objective that some post of the split serves."""
        rates = {"mlm": self.settings.mlm_probability, "mrm": self.settings.mrm_probability}
        tasks = {name: self.task(name, split, rates.get(name, 0)) for name in self.objectives}
        return {name: task for name, task in tasks.items() if len(task)}


class MabsaFinetune(MabsaRecipe):
    """Fine-tuning on one task: finding aspects (mate), their sentiments (masc), or both (jmasa)."""

    settings_type = FinetuneSettings
    settings: FinetuneSettings

    @classmethod
    def starting_model(cls, settings: FinetuneSettings) -> Model:
        return cls.starting_model_for(settings, settings.task)

    def __init__(self, settings: FinetuneSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        trained = self.model.config.task
        if trained != settings.task:
            remedy = f"Set --config.task={trained}" if trained in _SCORES else "Fine-tune it first"
            raise UserError(f"{settings.init or 'The model'} was trained for {trained}, not {settings.task}. {remedy}.")
        self.score = _SCORES[settings.task]
        self.objectives = {settings.task: objective(self.model, settings.task)}

    def sources(self) -> Sequence[Source]:
        task = self.task(self.settings.task, "train")
        if not len(task):
            raise self._unlabelled("train", "Add them, or use mabsa_pretrain")
        return [Source(self.settings.task, "main", task, 1.0)]

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        posts = self.usable_posts(self.settings.task, split)
        if not len(posts):
            raise self._unlabelled(split, "Name other splits in config.eval_split and config.final_splits")
        decoding = self.settings.decoding
        aspects_given = self.settings.task == "masc"
        task = DecodingTask(self.inputs(split), posts, decoding.posts_per_pack, decoding, given=aspects_given)
        return lambda runner: evaluate_aspects(runner, self.model, task, split)

    def advice(self, model: str, data: str) -> str:
        aspect = " --aspect soup" if self.settings.task == "masc" else ""
        return f'Next, try it:\n  vlp-jax predict {model} --text "The soup was great"{aspect}'

    def _unlabelled(self, split: str, remedy: str) -> UserError:
        return UserError(f"No post in {split} of {self.data.root} has {NEEDS[self.settings.task]}. {remedy}.")


def _tokenizer_of(settings: MabsaSettings, card: ModelCard, pieces: int) -> BytePairs:
    """Return the tokeniser for a model that knows so many `pieces`: its own, or else config.tokenizer."""
    tokenizer = card.byte_pairs or named_tokenizer(settings.init, settings.tokenizer, BytePairs)
    require_vocabulary_size(settings.init, pieces, tokenizer)
    return tokenizer


def _new_trunk(settings: MabsaModelSettings) -> BartConfig:
    width = settings.width or 768
    stack = StackConfig(settings.layers or 6, heads_for(width, settings.heads), settings.ffn_width or 4 * width)
    return BartConfig(0, width, stack, stack)


def _pretrained_trunk(trunk: BartConfig, settings: MabsaModelSettings, name: str) -> BartConfig:
    sizes = {"width": trunk.width, "heads": trunk.encoder.heads, "ffn_width": trunk.encoder.ffn_width}
    warn_of_other_sizes(settings, name, sizes)
    depth = max(trunk.encoder.layers, trunk.decoder.layers)
    return first_layers(trunk, layers_to_keep(settings.layers, name, depth))


def _with_added_tokens(start: Start, config: MabsaConfig, tokenizer: BytePairs, settings: MabsaSettings) -> Start:
    """Give the start a row for every added token, in the place that the token has in the new model."""
    earlier = start.config_as(MABSA)
    layout = earlier.layout if earlier else config.layout
    known = earlier.known_tokens if earlier else 0
    weights = dict(start.weights)
    if known < ADDED_TOKENS:
        overwrite = settings.model.overwrite_pieces
        weights[WORDS] = extend_word_table(weights[WORDS], tokenizer, layout, known, overwrite, settings.seed)
        weights = {path: weight for path, weight in weights.items() if path not in _FIXED_BIASES}
    rows = moved_rows(AddedTokens(config.base_vocab, layout), config.layout)
    weights[WORDS] = weights[WORDS][rows]
    weights |= {path: weights[path][:, rows] for path in _FIXED_BIASES if path in weights}
    return dataclasses.replace(start, weights=weights)


def _dropouts(settings: MabsaModelSettings) -> tuple[Dropouts, HeadDropouts]:
    attention = settings.dropout if settings.attention_dropout is None else settings.attention_dropout
    activation = settings.dropout if settings.activation_dropout is None else settings.activation_dropout
    heads = HeadDropouts(settings.pointer_dropout, settings.pointer_mlp_dropout, settings.classif_dropout)
    return Dropouts(settings.dropout, attention, activation), heads
