"""The part of a recipe that opens data sets of captions and regions, checks them, and makes tasks of them."""

import abc
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar

from vlp_jax.console import log
from vlp_jax.data import demo
from vlp_jax.data.corpus import Corpus, HeldOutCorpus, check_same_tokenizer, open_corpus
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts, train_from
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.nn.block import block_number
from vlp_jax.regiontext.masked import head_predictions
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.settings import PairSettings
from vlp_jax.regiontext.tasks import PairTask, has_negatives, require_negatives, share_shape
from vlp_jax.train.predictions import PackPredictions
from vlp_jax.train.recipe import Objective, ParameterRule, Recipe, Runner, SplitFacts
from vlp_jax.train.starting import require_split, word_pieces_of
from vlp_jax.weights.folder import ModelCard

# The originals exempt names with "bias" or "LayerNorm.weight", and so decay the scales of their other norms.
_UNDECAYED = re.compile(
    r".*/bias|.*/(embeddings/norm|regions/norm|attention_norm|ffn_norm)/scale|(mlm|nce)_head/transform/norm/scale"
)


@dataclasses.dataclass(frozen=True)
class InputLimits:
    """What a model can read."""

    positions: int
    feature_width: int
    classes: int
    max_regions: int


def rule_in_stack(path: str, layers: int, used: bool) -> ParameterRule:
    """A stack is the embeddings, `layers` blocks, and on top everything else."""
    layer = block_number(path) or (0 if re.search("/embeddings/|/regions/", path) else 1 + layers)
    return ParameterRule(not _UNDECAYED.fullmatch(path), layer, 1 + layers, used)


def preset_for(layers: int) -> str:
    """The preset of a further recipe that suits a model of this depth."""
    return "base" if layers >= 12 else "small"


def validation_figures(
    runner: Runner, name: str, objective: Objective, task: PairTask, guesses: PackPredictions | None = None
) -> dict[str, float]:
    figures = runner.outcome(name, objective.loss, task, guesses)
    if "kl" in figures:  # The originals validate mrckl per region.
        figures["loss"] = figures.pop("kl")
    return {f"{name}/{key}": value for key, value in figures.items()}


def _tell_of_long_captions(name: str, data: Selection) -> None:
    if count := int((data.pairs.caption_lengths > data.longest_caption).sum()):
        fate = "cut to that length" if data.cut_captions else "left out of training"
        log.info(f"{name}: {count:,} captions have over {data.longest_caption} word pieces and are {fate}.")


class PairRecipe(Recipe):
    prepare_arguments = "captions.csv --images photos/"
    writes_text: ClassVar[bool] = False  # whether the vocabulary must also keep the captions' accents

    def __init__(self, settings: PairSettings, card: ModelCard, intake: InputLimits) -> None:
        self.settings, self.intake, self.trained_on = settings, intake, card.features
        self._max_regions = regions_to_read(settings.data.max_bb, intake.max_regions)
        self.corpora = open_mixture(settings)
        self.shares = {name: shares for name, (_, shares) in settings.mixture.items()}
        self.main = self.corpora[settings.data.name]
        check_same_tokenizer(list(self.corpora.values()))
        self.tokenizer = word_pieces_of(settings.init, card, settings.tokenizer)
        for name, corpus in self.corpora.items():
            self._check(corpus, self.shares[name])
        if settings.data.path == demo.SHAPES:
            log.info("Data: synthetic drawings of coloured shapes with generated captions, not photographs.")

    @abc.abstractmethod
    def task(self, objective: str, data: Selection, training: bool) -> PairTask: ...

    @abc.abstractmethod
    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        """Gets one split of each data set that has it, and returns the function that scores a data set, by name."""

    def splits(self) -> Sequence[str]:
        return self.main.splits

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        if training and isinstance(self.main, HeldOutCorpus):
            for name, corpus in self.corpora.items():
                if corpus is not self.main and self.shares[name] and "train" in corpus.splits:
                    self.main.require_unseen_by(corpus, self.tokenizer)
        for corpus in self.corpora.values():
            if self.trained_on:
                reader = f"The model of {self.main.root}" if training else "The model"
                self.trained_on.require_like(corpus.features, reader, corpus.root)
            for split in splits:
                use = TextPurpose.TRAINING if training and split == "train" else TextPurpose.SCORING
                texts, place = sampled_texts(corpus, split), f"{split} of {corpus.root}"
                require_coverage(self.tokenizer, texts, place, self.vocabulary_remedy, use, writes=self.writes_text)

    def vocabulary_remedy(self, encoder: str) -> str:
        return train_from(encoder, self.settings.encoder_flags(encoder))

    def describe(self, split: str) -> SplitFacts:
        having = [corpus for corpus in self.corpora.values() if split in corpus.splits]
        main, *further = (corpus.pairs(split, self.tokenizer, self._max_regions) for corpus in having)
        fingerprint = "-".join(pairs.fingerprint for pairs in (main, *further))
        return SplitFacts(fingerprint, {"images": len(main.region_counts), "captions": len(main.caption_images)})

    def sources(self) -> Sequence[Source]:
        room, cut = self.intake.positions - 2, self.settings.data.cuts_captions
        longest = min(self.settings.data.caption_limit or room, room)
        data = {name: self._select(name, "train", longest, cut) for name, shares in self.shares.items() if shares}
        sources, captioned = [], set()
        for objective in self.objectives:
            shares = {name: shares[objective] for name, shares in self.shares.items() if objective in shares}
            tasks = {name: self.task(objective, data[name], training=True) for name in shares}
            for name, task in tasks.items():
                if not len(task):
                    raise UserError(
                        f"{self.corpora[name].root} has no training caption of 1 to {longest} word pieces. "
                        + (
                            "Add captions."
                            if cut
                            else "Raise config.data.max_txt_len, or set config.data.long_captions=cut."
                        )
                    )
                require_negatives(task, self.corpora[name].root)
            captioned |= {name for name, task in tasks.items() if not task.view.per_image}
            share_shape(list(tasks.values()), list(shares.values()), self.settings.examples_per_pack)
            sources += [
                Source(objective, name, task, shares[name], hasattr(task, "with_mined")) for name, task in tasks.items()
            ]
        for name in sorted(captioned):
            _tell_of_long_captions(name, data[name])
        return sources

    def evaluator(self, split: str, selecting: bool) -> Callable[[Runner], dict[str, float]]:
        """Figures of the data set at `data.path` have plain names, and those of the others its name in front."""
        main = self.settings.data.name
        require_split(self.main.root, split, self.splits())
        names = [name for name, corpus in self.corpora.items() if split in corpus.splits]
        data = {name: self._select(name, split, self.intake.positions - 2, True) for name in names}
        data = {name: of_set for name, of_set in data.items() if len(of_set.pairs.caption_images)}
        if main not in data:
            raise UserError(
                f"The split {split} of {self.main.root} has no captions to score against. Name others in "
                "config.eval_split and config.final_splits (which may be empty), and use `vlp-jax predict` on this one."
            )
        for name, of_set in data.items():
            _tell_of_long_captions(f"{name}, {split}", of_set)
        score = self.scorer(data, selecting)
        return lambda runner: {
            key if name == main else f"{name}/{key}": value
            for name in data
            for key, value in score(runner, name).items()
        }

    def validator(
        self, data: Mapping[str, Selection], unlisted: Collection[str] = ()
    ) -> Callable[[Runner, str], dict[str, float]]:
        """Like `scorer`, for the losses and metrics of the objectives that each data set is trained with.

        The `unlisted` ones give no predictions.
        """
        tasks: dict[tuple[str, str], PairTask] = {}
        for objective in self.objectives:
            made = {name: self.task(objective, data[name], False) for name in data if objective in self.shares[name]}
            usable = {n: task for n, task in made.items() if len(task) and (not task.recombines or has_negatives(task))}
            if usable:
                share_shape(list(usable.values()), [1] * len(usable), self.settings.examples_per_pack)
            tasks |= {(objective, name): task for name, task in usable.items()}

        def validate(runner: Runner, name: str) -> dict[str, float]:
            figures: dict[str, float] = {}
            for key, objective in self.objectives.items():
                if task := tasks.get((key, name)):
                    guesses = None if key in unlisted else head_predictions(key, objective.loss, task)
                    figures |= validation_figures(runner, key, objective, task, guesses)
            return figures

        return validate

    def _select(self, name: str, split: str, longest: int, cut: bool) -> Selection:
        pairs = self.corpora[name].pairs(split, self.tokenizer, self._max_regions)
        return Selection(pairs, self.tokenizer, longest, cut, split, f"{name}." * (name != self.settings.data.name))

    def _check(self, corpus: Corpus, shares: Mapping[str, float]) -> None:
        features, intake = corpus.features, self.intake
        corpus.require_width(intake.feature_width, "the model")
        classified = [name for name in shares if name.startswith("mrc")]
        if classified and (features.classes != intake.classes or not features.classes):
            found = f"probabilities of {features.classes} classes, and the model predicts {intake.classes}"
            raise UserError(
                f"{corpus.root} has {found if features.classes else 'no class probabilities'}, "
                f"so {classified[0]} cannot run. Set --config.tasks.{classified[0]}=0."
            )


def open_mixture(settings: PairSettings) -> dict[str, Corpus]:
    """Open a run's data sets, by name. Only the first, at `data.path`, has a missing `val` drawn for it."""
    return {
        name: open_corpus(path, settings.data.held_out if name == settings.data.name else 0.0)
        for name, (path, _) in settings.mixture.items()
    }


def regions_to_read(wanted: int | None, trained: int | None, usual: int = 100) -> int:
    if wanted and trained and wanted != trained:
        log.warning(
            f"The model was trained on up to {trained} regions of an image, and config.data.max_bb gives it {wanted}. "
            "To keep its own number, set --config.data.max_bb=None."
        )
    return wanted or trained or usual
