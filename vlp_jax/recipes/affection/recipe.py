"""Assembles a new run's model from an affection model, from BERT or from nothing."""

import dataclasses
import hashlib
import shlex
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts, train_from
from vlp_jax.data.idioms.demo import IDIOMS
from vlp_jax.data.idioms.idiom import CLASSES, IdiomSet
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.idioms.reading import are_chinese
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError
from vlp_jax.metrics.tables import figure_table
from vlp_jax.nn.block import block_number
from vlp_jax.nn.parameters import parts_of, shapes_of
from vlp_jax.recipes.affection.evaluation import Evaluator
from vlp_jax.recipes.affection.model import Affection, AffectionConfig, Head
from vlp_jax.recipes.affection.objectives import objective
from vlp_jax.recipes.affection.settings import AffectionSettings, Variant
from vlp_jax.recipes.affection.tasks import AffectionTask, Examples, SelectedUses
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import ParameterRule, Recipe, Runner, SplitFacts
from vlp_jax.train.starting import choose_tokenizer, fitted_trunk, word_pieces_of
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

FAMILIES = (AFFECTION, BERT)


def selected(
    settings: AffectionSettings, data: IdiomSet, split: str, tokenizer: WordPiece, masked: bool
) -> SelectedUses:
    unlabelled, drawn = masked and settings.data.use_unlabeled, data.project == "slide"
    idioms, uses = data.members(split), data.uses(split, tokenizer)
    selection = SelectedUses.of(idioms, uses, masked, unlabelled, settings.data.max_contexts, drawn)
    if not any(idioms[place].labels for place in np.unique(selection.idiom_N)):
        remedy = "Prepare the data with --contexts, or do without the masked view: --config.model.variant=max-pooling"
        raise UserError(
            f"No labelled idiom in {split} of {data.root} has a passage. {remedy}."
            if masked
            else f"No example in {split} of {data.root} has a label. Check that the lexicon belongs to the data."
        )
    return selection


def class_weights(counts_C: np.ndarray, scheme: str) -> tuple[float, ...]:
    """With the inverse weights, the mean over examples is 1."""
    if scheme == "original":
        return tuple((counts_C / counts_C.max()).tolist())
    if scheme == "inverse":
        return tuple(((counts_C > 0) * counts_C.sum() / np.count_nonzero(counts_C) / counts_C.clip(min=1)).tolist())
    return (1.0,) * len(counts_C)


def starting_model(settings: AffectionSettings) -> Model:
    data = open_idioms(settings.data.path, settings.data.annotations, settings.project, settings.data.held_out)
    wanted = settings.model
    chinese = are_chinese([idiom.text for idiom in data.members("train")])
    name = settings.init or (settings.encoders.chinese if chinese else settings.encoders.english)
    start = load_model(name, FAMILIES) if name else None
    earlier = AFFECTION.config_of(start.card) if start and start.card.kind == AFFECTION.name else None
    tokenizer = choose_tokenizer(settings.tokenizer, (name, start.card) if start else None, None, data)
    trunk = fitted_trunk(wanted, name, start.card if start else None, len(tokenizer))
    variant = wanted.chosen(earlier.variant if earlier else Variant())

    training = selected(settings, data, "train", tokenizer, variant.masked)
    counts = {head: training.class_counts(data.project, head) for head in CLASSES[data.project]}
    candidates = training.candidates(settings.data.use_unlabeled) if variant.latent else []
    config = AffectionConfig(
        trunk,
        data.project,
        variant,
        tuple(Head(head, class_weights(own, settings.class_weights)) for head, own in counts.items() if own.any()),
        bool(earlier and earlier.use_context) if wanted.use_context is None else wanted.use_context,
        settings.data.max_txt_len or (earlier or AffectionConfig).max_txt_len,
        settings.use_focal,
        tuple(idiom.number for idiom in candidates),
        tuple(idiom.text for idiom in candidates),
    )
    weights = dict(start.weights) if start else {}
    if earlier and earlier.variant.latent and variant.latent:
        weights["idioms"] = _carried_rows(weights["idioms"], earlier, config, settings.seed)
    return Model(ModelCard(AFFECTION.name, dataclasses.asdict(config), tokenizer, None), _fitting(weights, config))


def as_asked(config: AffectionConfig, settings: AffectionSettings) -> AffectionConfig:
    """Evaluation follows the settings of what a model reads. Its variant lies in its weights."""
    wanted, own = settings.model, config.variant
    if (variant := wanted.chosen(own)) != own:
        log.warning(
            f"config.model names the variant {variant.name}, but the model is {own.name}, and is scored as that. "
            f"To change it, train from it; to keep it, set --config.model.variant={own.name}."
        )
    use_context = config.use_context if wanted.use_context is None else wanted.use_context
    if use_context != config.use_context:
        log.warning(
            f"The model was trained with use_context={config.use_context}, and config.model gives it {use_context}. "
            "To keep its own, set --config.model.use_context=None."
        )
    length = settings.data.max_txt_len or config.max_txt_len
    return dataclasses.replace(config, use_context=use_context, max_txt_len=length)


def _carried_rows(table_CD: np.ndarray, earlier: AffectionConfig, config: AffectionConfig, seed: int) -> np.ndarray:
    """The idioms that the earlier model was trained on keep their vectors."""
    rows = earlier.candidates if earlier.idiom_rows else range(len(earlier.candidates))
    known = dict(zip(earlier.candidate_texts or earlier.candidates, rows, strict=True))
    names = config.candidate_texts if earlier.candidate_texts else config.candidates
    fresh_CD = np.random.default_rng(seed).normal(0, config.trunk.init_std, (len(names), table_CD.shape[1]))
    return np.array([table_CD[known[n]] if n in known else row for n, row in zip(names, fresh_CD, strict=True)], "f4")


def _fitting(weights: Weights, config: AffectionConfig) -> Weights:
    """Another variant or project gives some layers other sizes. Those start afresh."""
    shapes = shapes_of(Affection(config))
    misfits = {path.rpartition("/")[0] for path in weights.keys() & shapes if weights[path].shape != shapes[path].shape}
    kept = {
        path: weight for path, weight in weights.items() if path in shapes and path.rpartition("/")[0] not in misfits
    }
    if kept and (
        fresh := {part.removesuffix("/kernel").removesuffix("/bias") for part in parts_of(shapes.keys() - kept)}
    ):
        log.info(f"Starting afresh: {', '.join(sorted(fresh))}")
    return kept


def rule(layers: int, path: str) -> ParameterRule:
    layer = block_number(path) or (0 if path.startswith("trunk/embeddings/") else layers + 1)
    return ParameterRule(
        not path.endswith(("/bias", "/scale")), layer, layers + 1, not path.startswith("trunk/pooler/")
    )


class AffectionRecipe(Recipe):
    settings_type, families, score = AffectionSettings, FAMILIES, "acc"
    prepare_arguments = "lexicon.tsv"
    model: Affection

    @classmethod
    def starting_model(cls, settings: AffectionSettings) -> Model:
        return starting_model(settings)

    def __init__(self, settings: AffectionSettings, card: ModelCard) -> None:
        self.settings, config = settings, AFFECTION.config_of(card)
        self.data = open_idioms(settings.data.path, settings.data.annotations, settings.project, settings.data.held_out)
        if config.project != self.data.project:
            raise UserError(
                f"The model is for {config.project}, and {self.data.root} is of {self.data.project}. "
                "Give data of its own project, or train from it in a new --workdir."
            )
        config = as_asked(config, settings)
        self.tokenizer = word_pieces_of(settings.init, card, settings.tokenizer)
        self.model = Affection(config, settings.model.dropout, activation_dtype(settings.precision))
        self.objectives = {"affection": objective(self.model)}
        if settings.data.path == IDIOMS:
            log.info("Data: synthetic idioms, in which one word has a mood.")
        log.info(f"Variant: {config.variant.name}, use_context={config.use_context}")

    def parameter_rule(self, path: str) -> ParameterRule:
        return rule(self.model.config.trunk.layers, path)

    def sources(self) -> Sequence[Source]:
        examples = self.examples("train")[1]
        task = AffectionTask(examples, np.arange(len(examples)), self.settings.examples_per_pack)
        return [Source("affection", "main", task, 1.0)]

    def splits(self) -> Sequence[str]:
        return self.data.splits

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        config = self.model.config
        for split in (split for split in splits if split in self.data.splits):
            use, place = (
                TextPurpose.TRAINING if training and split == "train" else TextPurpose.SCORING,
                f"{split} of {self.data.root}",
            )
            idioms = [idiom.text for idiom in self.data.members(split)]
            passages = sampled_texts(self.data, split) if config.reads_context else []
            for texts in (idioms, passages):
                require_coverage(self.tokenizer, texts, place, self._vocabulary_remedy, use)
            # The masked view has a refusal of its own, since it cannot run without passages at all.
            optional = config.use_context and not config.variant.masked
            if optional and (self.data.uses(split, self.tokenizer)["key"] == b"").all():
                raise UserError(
                    f"The model reads idioms in their passages, and {place} has none. Prepare the data with "
                    "--contexts, or read the idioms alone: --config.model.use_context=False."
                )

    def _vocabulary_remedy(self, encoder: str) -> str:
        scratch = "--config.init= --config.tokenizer= --config.encoders.chinese= --config.encoders.english="
        return train_from(encoder, f"--config.init={encoder}" if encoder else scratch)

    def describe(self, split: str) -> SplitFacts:
        members = self.data.members(split)
        contents = repr(members) + self.data.uses(split, self.tokenizer)["digest"].item()
        labelled = sum(bool(idiom.labels) for idiom in members)
        return SplitFacts(hashlib.sha256(contents.encode()).hexdigest(), {"idioms": labelled})

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        (selection, examples), heads = self.examples(split), self.model.config.heads
        if not any(selection.class_counts(self.data.project, head.name).any() for head in heads):
            raise UserError(f"No idiom in {split} of {self.data.root} has a {heads[0].name} label. Name another split.")
        training = self.data.members("train") if "train" in self.data.splits else ()
        per_pack = self.settings.examples_per_pack
        return Evaluator(self.model, split, selection, examples, per_pack, training, self.tokenizer)

    def examples(self, split: str) -> tuple[SelectedUses, Examples]:
        config = self.model.config
        selection = selected(self.settings, self.data, split, self.tokenizer, config.variant.masked)
        used = set(selection.idiom_N.tolist())
        labelled = [n for n, idiom in enumerate(selection.idioms) if idiom.labels]
        if lacking := len(set(labelled) - used):
            log.info(f"{split}: leaving out {lacking:,} of {len(labelled):,} labelled idioms, which have no passage.")
        examples = Examples(selection, config, self.tokenizer)
        if (longest := int(examples.width_N.max())) + 2 > config.trunk.positions:
            raise UserError(f"An idiom in {split} has {longest} pieces, too many for the model. Leave it out.")
        if config.reads_context and (cut := examples.cut_passages):
            log.info(f"{split}: {cut:,} passages are cut to about {config.max_txt_len} word pieces around the idiom.")
        return selection, examples

    def table(self, scores: Mapping[str, Mapping[str, float]]) -> str:
        return figure_table(scores)

    def advice(self, model: str, data: str) -> str:
        chinese = are_chinese([idiom.text for idiom in self.data.members(self.data.splits[0])])
        idiom, context = ("心花怒放", "听到这个消息他心花怒放。") if chinese else ("see red", "It made me see red.")
        passage = f" --context {shlex.quote(context)}" * self.model.config.reads_context
        return f"Next, try it:\n  vlp-jax predict {model} --text {shlex.quote(idiom)}{passage}"
