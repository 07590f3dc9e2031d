"""Assembles a new run's model from VLP-MABSA, from BART or from nothing."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vlp_jax.backbones.bart.model import BartConfig, Dropouts, StackConfig
from vlp_jax.backbones.bart.weights import BART, WORDS, first_layers
from vlp_jax.console import log
from vlp_jax.data.posts.demo import POSTS
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.byte_pairs import BytePairs, learn_byte_pairs
from vlp_jax.errors import UserError
from vlp_jax.metrics.tables import figure_table
from vlp_jax.nn.block import block_number
from vlp_jax.recipes.mabsa.evaluation import DecodingTask, scored
from vlp_jax.recipes.mabsa.inputs import Inputs, splits_of
from vlp_jax.recipes.mabsa.model import TEXT_START, HeadDropouts, Mabsa, MabsaConfig, Trained
from vlp_jax.recipes.mabsa.objectives import head_predictions, objective
from vlp_jax.recipes.mabsa.settings import FinetuneSettings, MabsaModelSettings, MabsaSettings, PretrainSettings
from vlp_jax.recipes.mabsa.tasks import NEEDS, TrainingTask, usable
from vlp_jax.recipes.mabsa.tokens import ADDED, ADDED_ROWS, Layout, Tokens, extended, moved_rows
from vlp_jax.recipes.mabsa.weights import MABSA
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import ParameterRule, Recipe, Runner, SplitFacts
from vlp_jax.train.starting import fitted_weights, heads_for, kept_layers, require_split, warn_of_other_sizes
from vlp_jax.weights.convert import load_byte_pairs, warn_of_assumed_heads
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

FAMILIES = (MABSA, BART)
FIXED = ("mlm_head/bias", "anp_head/bias")  # The original never trains them.
_PATHS = {"feature_projection": ("regions/",)} | {f"{n}_head": (f"{n}_head/",) for n in ("pointer", "mrm", "sentiment")}


def starting_model(settings: MabsaSettings, task: Trained) -> Model:
    data, wanted = open_posts(settings.data.path), settings.model
    features = None if settings.text_only else data.features
    start = load_model(settings.init, FAMILIES) if settings.init else None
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


class MabsaRecipe(Recipe):
    families = FAMILIES
    prepare_arguments = "posts.json --images photos/"
    model: Mabsa

    def __init__(self, settings: MabsaSettings, card: ModelCard) -> None:
        config, m = MABSA.config_of(card), settings.model
        if config.known_tokens < ADDED:
            raise UserError(f"{settings.init} has other added tokens than ours, so it cannot be scored. Train from it.")
        self.settings, self.data = settings, open_posts(settings.data.path)
        self.tokenizer = tokenizer_of(settings, card, config.base_vocab)
        inner = (m.dropout if rate is None else rate for rate in (m.attention_dropout, m.activation_dropout))
        heads = HeadDropouts(m.pointer_dropout, m.pointer_mlp_dropout, m.classif_dropout)
        self.model = Mabsa(config, Dropouts(m.dropout, *inner), heads, activation_dtype(settings.precision))
        self._splits = splits_of(self.data, settings.data.held_out, settings.data.held_out_with_copies)
        self._images, self._trained_on = self._reads_images(), card.features
        self.inputs = functools.cache(self._inputs)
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
        """The stack is the embeddings, the encoder's blocks, the decoder's, and the heads."""
        trunk = self.model.config.trunk
        top = 1 + trunk.encoder.layers + trunk.decoder.layers
        layer = 0 if path.startswith(("trunk/", "regions/")) else top
        if block := block_number(path):
            layer = block + trunk.encoder.layers * path.startswith("trunk/decoder/")
        return ParameterRule(not path.endswith(("/bias", "/scale")), layer, top, path not in FIXED)

    def task(self, objective: str, split: str, rate: float = 0.0) -> TrainingTask:
        """It may be empty."""
        inputs = self.inputs(split)
        task = TrainingTask(inputs, self.usable(objective, split), self.settings.examples_per_pack, objective, rate)
        if len(task) and task.shape.longest["decoder"] > self.model.config.trunk.positions:
            raise UserError(f"A post in {split} of {self.data.root} has more spans than the model can write. Split it.")
        return task

    def usable(self, objective: str, split: str) -> np.ndarray:
        items, total = usable(self.inputs(split), objective), len(self._splits[split])
        if 0 < len(items) < total:
            log.info(f"{split}: {objective} leaves out {total - len(items):,} posts without {NEEDS[objective]}.")
        return items

    def table(self, scores: Mapping[str, Mapping[str, float]]) -> str:
        return figure_table(scores)

    def _inputs(self, split: str) -> Inputs:
        require_split(self.data.root, split, self.splits())
        limit = min(self.settings.data.max_txt_len, self.model.config.most_pieces)
        inputs = Inputs(self._splits[split], self.tokenizer, self.model.config, limit, self._images)
        if split == "val" and split not in self.data.splits:
            log.info(f"The data has no validation split, so {len(inputs.posts):,} training posts are held out for one.")
        if cut := int((inputs.sizes.pieces > limit).sum()):
            log.info(f"{split}: {cut:,} posts have over {limit} pieces, and are cut to that length.")
        return inputs

    def _reads_images(self) -> bool:
        config = self.model.config
        if self.settings.text_only or not config.feature_width or not (features := self.data.features):
            log.info("Reading the text alone, without images.")
            return False
        if features.width != config.feature_width:
            raise UserError(
                f"{self.data.root} has {features.width}-wide features, but the model reads {config.feature_width}. "
                "Give data with the model's own features, or set --config.text_only=True."
            )
        return True


class MabsaPretrain(MabsaRecipe):
    settings_type, score = PretrainSettings, "loss"
    settings: PretrainSettings

    @classmethod
    def starting_model(cls, settings: PretrainSettings) -> Model:
        return starting_model(settings, "pretraining")

    def __init__(self, settings: PretrainSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if self.model.config.task != "pretraining":
            raise UserError(f"{settings.init} is a fine-tuned model. Score it with --config=mabsa_finetune.")
        inputs = self.inputs("train" if "train" in self.splits() else settings.eval_split)
        self.objectives = {n: objective(self.model, n) for n in settings.tasks.on if len(usable(inputs, n))}
        for name in settings.tasks.on:
            if name not in self.objectives:
                log.warning(f"{name} is not trained: this run has no post with {NEEDS[name]}.")
        if not self.objectives:
            raise UserError(f"{self.data.root} serves none of config.tasks. Set --config.tasks.mlm=True.")
        found = self.data.features.classes if "mrm" in self.objectives and self.data.features else None
        if found not in (None, self.model.config.classes):
            raise UserError(
                f"{self.data.root} has probabilities of {found} classes, and the model predicts "
                f"{self.model.config.classes}. Set --config.tasks.mrm=False."
            )

    def sources(self) -> Sequence[Source]:
        return [Source(name, "main", task, 1.0, in_turn=True) for name, task in self._tasks("train").items()]

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        if not (tasks := self._tasks(split)):
            raise UserError(f"No post in {split} of {self.data.root} serves config.tasks. Set another eval_split.")

        def validate(runner: Runner) -> dict[str, float]:
            each = {
                name: runner.outcome(name, self.objectives[name].loss, task, head_predictions(self.model, task))
                for name, task in tasks.items()
            }
            figures = {f"{name}/{key}": value for name, own in each.items() for key, value in own.items()}
            return figures | {"loss": sum(own["loss"] for own in each.values())}

        return validate

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, fine-tune it on posts with aspects:\n  python -m vlp_jax.main --config=mabsa_finetune:small "
            f"--config.init={model} --config.data.path=POSTS"
        )

    def _tasks(self, split: str) -> dict[str, TrainingTask]:
        rates = {"mlm": self.settings.mlm_probability, "mrm": self.settings.mrm_probability}
        return {name: task for name in self.objectives if len(task := self.task(name, split, rates.get(name, 0)))}


_SCORES = {"jmasa": "aesc_f", "mate": "oe_f", "masc": "sc_acc"}


class MabsaFinetune(MabsaRecipe):
    settings_type = FinetuneSettings
    settings: FinetuneSettings

    @classmethod
    def starting_model(cls, settings: FinetuneSettings) -> Model:
        return starting_model(settings, settings.task)

    def __init__(self, settings: FinetuneSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if (trained := self.model.config.task) != settings.task:
            remedy = f"Set --config.task={trained}" if trained in _SCORES else "Fine-tune it first"
            raise UserError(f"{settings.init or 'The model'} was trained for {trained}, not {settings.task}. {remedy}.")
        self.score, self.objectives = _SCORES[settings.task], {settings.task: objective(self.model, settings.task)}

    def sources(self) -> Sequence[Source]:
        if not len(task := self.task(self.settings.task, "train")):
            raise self._unlabelled("train", "Add them, or use mabsa_pretrain")
        return [Source(self.settings.task, "main", task, 1.0)]

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        name, decoding = self.settings.task, self.settings.decoding
        if not len(items := self.usable(name, split)):
            raise self._unlabelled(split, "Name other splits in config.eval_split and config.final_splits")
        task = DecodingTask(self.inputs(split), items, decoding.posts_per_pack, decoding, given=name == "masc")
        return lambda runner: scored(runner, self.model, task, split)

    def advice(self, model: str, data: str) -> str:
        aspect = " --aspect soup" * (self.settings.task == "masc")
        return f'Next, try it:\n  vlp-jax predict {model} --text "The soup was great"{aspect}'

    def _unlabelled(self, split: str, remedy: str) -> UserError:
        return UserError(f"No post in {split} of {self.data.root} has {NEEDS[self.settings.task]}. {remedy}.")
