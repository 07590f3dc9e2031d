"""The recipe that classifies the sentiment and emotion of idioms, alone or in their passages."""

import dataclasses
import hashlib
import shlex
import string
from collections.abc import Sequence

import numpy as np

from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts, train_from
from vlp_jax.data.idioms.demo import IDIOMS
from vlp_jax.data.idioms.idiom import CLASSES, IdiomSet
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.idioms.reading import mostly_chinese
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.affection.evaluation import AffectionEvaluator
from vlp_jax.recipes.affection.model import Affection, AffectionConfig, HeadConfig
from vlp_jax.recipes.affection.objectives import objective
from vlp_jax.recipes.affection.settings import AffectionSettings, Variant
from vlp_jax.recipes.affection.tasks import AffectionTask, IdiomExamples, SelectedUses
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.train.recipe import EvaluateSplit, Recipe, SplitFacts
from vlp_jax.train.starting import choose_word_pieces, fit_bert, matching_weights, new_model, open_start, word_pieces_of
from vlp_jax.weights.folder import Model, ModelCard

_OBJECTIVE = "affection"


class AffectionRecipe(Recipe):
    """Trains any variant of the idiom classifier, from an earlier one, from BERT or from scratch."""

    settings_type = AffectionSettings
    families = (AFFECTION, BERT)
    unused = ("trunk/pooler/",)
    prepare_arguments = "lexicon.tsv"
    score = "acc"
    model: Affection

    @classmethod
    def starting_model(cls, settings: AffectionSettings) -> Model:
        data = _open_data(settings)
        encoder = settings.encoders.chinese if _is_chinese(data, "train") else settings.encoders.english
        start = open_start(settings.init or encoder, cls.families)
        earlier = start.config_as(AFFECTION)
        # Idioms are few and short, and are scored on others, whose letters the training ones may lack.
        tokenizer = choose_word_pieces(start, settings.tokenizer, data, alphabet=string.ascii_lowercase)
        trunk = fit_bert(start, settings.model, len(tokenizer))
        variant = settings.model.chosen(earlier.variant if earlier else Variant())
        use_context = settings.model.use_context
        if use_context is None:
            use_context = earlier is not None and earlier.use_context

        training = _select_uses(settings, data, "train", tokenizer, masked=variant.masked)
        counts = {head: training.class_counts(data.project, head) for head in CLASSES[data.project]}
        labelled = [head for head in counts if counts[head].any()]
        candidates = training.candidates(settings.data.use_unlabeled) if variant.latent else []
        config = AffectionConfig(
            trunk,
            data.project,
            variant,
            tuple(HeadConfig(head, class_weights(counts[head], settings.class_weights)) for head in labelled),
            use_context,
            settings.data.max_txt_len or (earlier or AffectionConfig).max_txt_len,
            settings.use_focal,
            tuple(idiom.number for idiom in candidates),
            tuple(idiom.text for idiom in candidates),
        )
        if earlier and earlier.variant.latent and variant.latent:
            start = start.with_weights(
                {"idioms": _idiom_table(start.weights["idioms"], earlier, config, settings.seed)}
            )
        # Another variant or project gives some layers other sizes, and those start afresh.
        return new_model(AFFECTION, config, matching_weights(start, Affection(config)), tokenizer)

    def __init__(self, settings: AffectionSettings, card: ModelCard) -> None:
        config = AFFECTION.config_of(card)
        self.settings = settings
        self.data = _open_data(settings)
        if config.project != self.data.project:
            raise UserError(
                f"The model is for {config.project}, and {self.data.root} is of {self.data.project}. "
                "Give data of its own project, or train from it in a new --workdir."
            )
        config = _with_input_options(config, settings)
        self.tokenizer = word_pieces_of(settings.init, card, settings.tokenizer)
        self.model = Affection(config, settings.model.dropout, activation_dtype(settings.precision))
        self.blocks = config.trunk.layers
        self.objectives = {_OBJECTIVE: objective(self.model)}
        if settings.data.path == IDIOMS:
            log.info("Data: synthetic idioms, in which one word has a mood.")
        log.info(f"Variant: {config.variant.name}, use_context={config.use_context}")

    def splits(self) -> Sequence[str]:
        return self.data.splits

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        config = self.model.config
        for split in splits:
            if split not in self.data.splits:
                continue
            purpose = TextPurpose.TRAINING if training and split == "train" else TextPurpose.SCORING
            place = f"{split} of {self.data.root}"
            idioms = [idiom.text for idiom in self.data.members(split)]
            passages = sampled_texts(self.data, split) if config.reads_context else []
            for texts in (idioms, passages):
                require_coverage(self.tokenizer, texts, place, _vocabulary_remedy, purpose)
            # The masked view has a refusal of its own, since it cannot run without passages at all.
            passages_optional = config.use_context and not config.variant.masked
            if passages_optional and (self.data.uses(split, self.tokenizer)["key"] == b"").all():
                raise UserError(
                    f"The model reads idioms in their passages, and {place} has none. Prepare the data with "
                    "--contexts, or read the idioms alone: --config.model.use_context=False."
                )

    def sources(self) -> Sequence[Source]:
        _, examples = self.examples("train")
        task = AffectionTask(examples, np.arange(len(examples)), self.settings.examples_per_pack)
        return [Source(_OBJECTIVE, "main", task, 1.0)]

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        selection, examples = self.examples(split)
        heads = self.model.config.heads
        if not any(selection.class_counts(self.data.project, head.name).any() for head in heads):
            raise UserError(f"No idiom in {split} of {self.data.root} has a {heads[0].name} label. Name another split.")
        training = self.data.members("train") if "train" in self.data.splits else ()
        per_pack = self.settings.examples_per_pack
        return AffectionEvaluator(self.model, split, selection, examples, per_pack, training, self.tokenizer)

    def describe(self, split: str) -> SplitFacts:
        members = self.data.members(split)
        contents = repr(members) + self.data.uses(split, self.tokenizer)["digest"].item()
        labelled = sum(bool(idiom.labels) for idiom in members)
        return SplitFacts(hashlib.sha256(contents.encode()).hexdigest(), {"idioms": labelled})

    def advice(self, model: str, data: str) -> str:
        idiom, context = "see red", "It made me see red."
        if _is_chinese(self.data, self.data.splits[0]):
            idiom, context = "心花怒放", "听到这个消息他心花怒放。"
        passage = f" --context {shlex.quote(context)}" if self.model.config.reads_context else ""
        return f"Next, try it:\n  vlp-jax predict {model} --text {shlex.quote(idiom)}{passage}"

    def examples(self, split: str) -> tuple[SelectedUses, IdiomExamples]:
        """Return the uses of idioms that the model reads in a split, and the examples that they make."""
        config = self.model.config
        selection = _select_uses(self.settings, self.data, split, self.tokenizer, masked=config.variant.masked)
        labelled = {place for place, idiom in enumerate(selection.idioms) if idiom.labels}
        if lacking := len(labelled - set(selection.idiom_N.tolist())):
            log.info(f"{split}: leaving out {lacking:,} of {len(labelled):,} labelled idioms, which have no passage.")
        examples = IdiomExamples(selection, config, self.tokenizer)
        longest = int(examples.width_N.max())
        if longest + 2 > config.trunk.positions:
            raise UserError(f"An idiom in {split} has {longest} pieces, too many for the model. Leave it out.")
        if config.reads_context and (cut := examples.cut_passages):
            log.info(f"{split}: {cut:,} passages are cut to about {config.max_txt_len} word pieces around the idiom.")
        return selection, examples


def class_weights(counts_C: np.ndarray, scheme: str) -> tuple[float, ...]:
    """Return each class's weight in the loss, from its number of examples. The inverse ones average 1 over those."""
    if scheme == "original":
        return tuple((counts_C / counts_C.max()).tolist())
    if scheme == "inverse":
        weights_C = (counts_C > 0) * counts_C.sum() / np.count_nonzero(counts_C) / counts_C.clip(min=1)
        return tuple(weights_C.tolist())
    return (1.0,) * len(counts_C)


def _open_data(settings: AffectionSettings) -> IdiomSet:
    return open_idioms(settings.data.path, settings.data.annotations, settings.project, settings.data.held_out)


def _is_chinese(data: IdiomSet, split: str) -> bool:
    return mostly_chinese([idiom.text for idiom in data.members(split)])


def _select_uses(
    settings: AffectionSettings, data: IdiomSet, split: str, tokenizer: TextTokenizer, *, masked: bool
) -> SelectedUses:
    """Return the uses of idioms that a run reads in a split, and refuse a split in which none has a label."""
    idioms = data.members(split)
    uses = data.uses(split, tokenizer)
    unlabelled = masked and settings.data.use_unlabeled
    drawn = data.project == "slide"
    selection = SelectedUses.of(idioms, uses, masked, unlabelled, settings.data.max_contexts, drawn)
    if any(idioms[place].labels for place in np.unique(selection.idiom_N)):
        return selection
    if masked:
        raise UserError(
            f"No labelled idiom in {split} of {data.root} has a passage. Prepare the data with --contexts, "
            "or do without the masked view: --config.model.variant=max-pooling."
        )
    raise UserError(f"No example in {split} of {data.root} has a label. Check that the lexicon belongs to the data.")


def _with_input_options(config: AffectionConfig, settings: AffectionSettings) -> AffectionConfig:
    """Return the config with the inputs that the settings ask for. The variant stays, since it lies in the weights."""
    variant = settings.model.chosen(config.variant)
    if variant != config.variant:
        trained = config.variant.name
        log.warning(
            f"config.model names the variant {variant.name}, but the model is {trained}, and is scored as that. "
            f"To change it, train from it; to keep it, set --config.model.variant={trained}."
        )
    use_context = config.use_context if settings.model.use_context is None else settings.model.use_context
    if use_context != config.use_context:
        log.warning(
            f"The model was trained with use_context={config.use_context}, and config.model gives it {use_context}. "
            "To keep its own, set --config.model.use_context=None."
        )
    length = settings.data.max_txt_len or config.max_txt_len
    return dataclasses.replace(config, use_context=use_context, max_txt_len=length)


def _idiom_table(table_CD: np.ndarray, earlier: AffectionConfig, config: AffectionConfig, seed: int) -> np.ndarray:
    """Return the vectors of a new run's candidate idioms. Those that the earlier model knew keep theirs."""
    rows = earlier.candidates if earlier.idiom_rows else range(len(earlier.candidates))
    row_of = dict(zip(earlier.candidate_texts or earlier.candidates, rows, strict=True))
    idioms = config.candidate_texts if earlier.candidate_texts else config.candidates
    vectors_CD = np.random.default_rng(seed).normal(0, config.trunk.init_std, (len(idioms), table_CD.shape[1]))
    for row, idiom in enumerate(idioms):
        if idiom in row_of:
            vectors_CD[row] = table_CD[row_of[idiom]]
    return vectors_CD.astype(np.float32)


def _vocabulary_remedy(encoder: str) -> str:
    scratch = "--config.init= --config.tokenizer= --config.encoders.chinese= --config.encoders.english="
    return train_from(encoder, f"--config.init={encoder}" if encoder else scratch)
