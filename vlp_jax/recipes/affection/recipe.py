"""Idiom affection, as a recipe for the engine."""

import hashlib
import shlex
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.coverage import Use, require_coverage, sampled_texts, train_from
from vlp_jax.data.idioms.demo import IDIOMS
from vlp_jax.data.idioms.lexicon import are_chinese
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.mixing import Source
from vlp_jax.errors import UserError
from vlp_jax.imagetext.starting import word_pieces_of
from vlp_jax.imagetext.tables import figure_table
from vlp_jax.nn.block import block_number
from vlp_jax.recipes.affection.evaluation import Evaluator
from vlp_jax.recipes.affection.examples import Examples, Selection
from vlp_jax.recipes.affection.model import Affection
from vlp_jax.recipes.affection.objective import objective
from vlp_jax.recipes.affection.settings import AffectionSettings
from vlp_jax.recipes.affection.starting import KINDS, as_asked, selected, starting_model
from vlp_jax.recipes.affection.tasks import AffectionTask
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import Recipe, Role, Runner, SplitFacts
from vlp_jax.weights.folder import Model, ModelCard


def role(layers: int, path: str) -> Role:
    layer = block_number(path) or (0 if path.startswith("trunk/embeddings/") else layers + 1)
    return Role(not path.endswith(("/bias", "/scale")), layer, layers + 1, not path.startswith("trunk/pooler/"))


class AffectionRecipe(Recipe):
    settings_type, kinds, score = AffectionSettings, KINDS, "acc"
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

    def role(self, path: str) -> Role:
        return role(self.model.config.trunk.layers, path)

    def sources(self) -> Sequence[Source]:
        examples = self.examples("train")[1]
        task = AffectionTask(examples, np.arange(len(examples)), self.settings.examples_per_pack)
        return [Source("affection", "main", task, 1.0)]

    def splits(self) -> Sequence[str]:
        return self.data.splits

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        config = self.model.config
        for split in (split for split in splits if split in self.data.splits):
            use, place = Use.TRAINING if training and split == "train" else Use.SCORING, f"{split} of {self.data.root}"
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

    def examples(self, split: str) -> tuple[Selection, Examples]:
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
