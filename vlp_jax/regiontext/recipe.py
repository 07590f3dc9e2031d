"""The base of the recipes that train on captions and regions: it opens data sets, checks them and makes tasks."""

import abc
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar

from vlp_jax.console import log
from vlp_jax.data import demo
from vlp_jax.data.corpus import Corpus, check_same_tokenizer, open_corpus
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts, train_from
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.metrics.retrieval import selecting_recall
from vlp_jax.regiontext.objectives import head_predictions
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.settings import PairSettings
from vlp_jax.regiontext.tasks import PairTask, has_negatives, require_negatives, share_shape
from vlp_jax.regiontext.teacher import DualTeacher
from vlp_jax.train.recipe import (
    EvaluateSplit,
    Objective,
    PackPredictions,
    ParameterRule,
    Recipe,
    Runner,
    SplitFacts,
    require_split,
)
from vlp_jax.train.starting import word_pieces_of
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import Weights

# The originals exempt names with "bias" or "LayerNorm.weight", and so decay the scales of their other norms.
_UNDECAYED = re.compile(
    r".*/bias|.*/(embeddings/norm|regions/norm|attention_norm|ffn_norm)/scale|(mlm|nce)_head/transform/norm/scale"
)

EvaluateDataset = Callable[[Runner, str], dict[str, float]]  # It scores one split of the data set with that name.


@dataclasses.dataclass(frozen=True)
class InputLimits:
    """What a model can read."""

    positions: int
    feature_width: int
    classes: int
    max_regions: int

    @property
    def caption_pieces(self) -> int:
        """The most word pieces that fit between [CLS] and [SEP]."""
        return self.positions - 2


class PairRecipe(Recipe):
    """A recipe on a mixture of data sets of captions and regions. A subclass defines `task` and `scorer`."""

    prepare_arguments = "captions.csv --images photos/"
    writes_text: ClassVar[bool] = False  # If it does, the vocabulary must also keep the captions' accents.
    dual_teacher = ""  # The name of the dual encoder that teaches, if one does. Only training opens it.
    imitated = ""  # The identity of the dual encoder in whose space the model's vectors lie, if its loss uses that.

    def __init__(self, settings: PairSettings, card: ModelCard, limits: InputLimits) -> None:
        self.settings = settings
        self.limits = limits
        self.trained_on = card.features
        self.corpora = open_mixture(settings)
        self.main = self.corpora[settings.data.name]  # the one at `data.path`
        self._max_regions = regions_to_read(self.main.features, settings.data.max_bb, limits.max_regions)
        self.shares = {name: shares for name, (_, shares) in settings.mixture.items()}  # by data set and objective
        check_same_tokenizer(list(self.corpora.values()))
        self.tokenizer = word_pieces_of(settings.init, card, settings.tokenizer)
        self.evaluation_data = functools.cache(self._open_for_evaluation)
        for name, corpus in self.corpora.items():
            self._check_features(corpus, self.shares[name])
        if settings.data.path == demo.SHAPES:
            log.info("Data: synthetic drawings of coloured shapes with generated captions, not photographs.")

    @abc.abstractmethod
    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        """Return the task that makes an objective's packs from one split of one data set."""

    @abc.abstractmethod
    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        """Return the function that scores a data set. `data` holds one split of each data set that has it."""

    def splits(self) -> Sequence[str]:
        return self.main.splits

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        if training:
            for name, corpus in self.corpora.items():
                if corpus is not self.main and self.shares[name] and "train" in corpus.splits:
                    self.main.require_unseen_by(corpus, self.tokenizer)
        for corpus in self.corpora.values():
            if self.trained_on:
                reader = f"The model of {self.main.root}" if training else "The model"
                self.trained_on.require_like(corpus.features, reader, corpus.root)
            for split in splits:
                purpose = TextPurpose.TRAINING if training and split == "train" else TextPurpose.SCORING
                texts = sampled_texts(corpus, split)
                place = f"{split} of {corpus.root}"
                require_coverage(self.tokenizer, texts, place, self.vocabulary_remedy, purpose, writes=self.writes_text)

    def vocabulary_remedy(self, encoder: str) -> str:
        """Return what to tell a user whose texts need the vocabulary of `encoder`, or with "" a learnt one."""
        return train_from(encoder, self.settings.encoder_flags(encoder))

    def sources(self) -> Sequence[Source]:
        room = self.limits.caption_pieces
        longest = min(self.settings.data.caption_limit or room, room)
        cut = self.settings.data.cuts_captions
        data = {name: self._select(name, "train", longest, cut=cut) for name, shares in self.shares.items() if shares}
        sources, read_by_caption = [], set()
        for objective in self.objectives:
            shares = {name: shares[objective] for name, shares in self.shares.items() if objective in shares}
            tasks = {name: self.task(objective, data[name], training=True) for name in shares}
            for name, task in tasks.items():
                self._check_training_task(name, task)
            share_shape(list(tasks.values()), list(shares.values()), self.settings.examples_per_pack)
            for name, task in tasks.items():
                if self.dual_teacher and task.taught:
                    vectors = self._teacher.vectors(self.settings.mixture[name][0], self.corpora[name], task.pairs)
                    task.teacher = dataclasses.replace(vectors, imitated=vectors.teacher == self.imitated)
                sources.append(Source(objective, name, task, shares[name], mined=hasattr(task, "with_mined")))
                if not task.view.per_image:
                    read_by_caption.add(name)
        for name in sorted(read_by_caption):
            _report_long_captions(name, data[name])
        return sources

    def precompute(self, frozen: Callable[[], Weights]) -> None:
        if self.dual_teacher:
            self._teacher.fill()

    @functools.cached_property
    def _teacher(self) -> DualTeacher:
        return DualTeacher(self.dual_teacher, self.settings.precision)

    def evaluator(self, split: str, selecting: bool) -> EvaluateSplit:
        """Return the function that scores a split of every data set. A further one's figures begin with its name."""
        data = self.evaluation_data(split)
        for name, selection in data.items():
            _report_long_captions(f"{name}, {split}", selection)
        score = self.scorer(data, selecting)

        def evaluate(runner: Runner) -> dict[str, float]:
            figures: dict[str, float] = {}
            for name in data:
                prefix = "" if name == self.settings.data.name else f"{name}/"
                figures |= {prefix + key: value for key, value in score(runner, name).items()}
            return figures

        return evaluate

    def validator(self, data: Mapping[str, Selection], without_predictions: Collection[str] = ()) -> EvaluateDataset:
        """Return a `scorer` for the losses and metrics of the objectives that each data set is trained with."""
        tasks = {objective: self._validation_tasks(objective, data) for objective in self.objectives}

        def validate(runner: Runner, dataset: str) -> dict[str, float]:
            figures: dict[str, float] = {}
            for name, objective in self.objectives.items():
                if task := tasks[name].get(dataset):
                    predictions = None if name in without_predictions else head_predictions(name, objective.loss, task)
                    figures |= validation_figures(runner, name, objective, task, predictions)
            return figures

        return validate

    def recall_metric(self) -> str:
        """Return the name of the recall that picks the best checkpoint. It depends on whether captions repeat."""
        data = self.evaluation_data(self.settings.eval_split)
        return selecting_recall(data[self.settings.data.name].relevance)

    def describe(self, split: str) -> SplitFacts:
        corpora = [corpus for corpus in self.corpora.values() if split in corpus.splits]
        main, *further = (corpus.pairs(split, self.tokenizer, self._max_regions) for corpus in corpora)
        fingerprint = "-".join(pairs.fingerprint for pairs in (main, *further))
        return SplitFacts(fingerprint, {"images": len(main.region_counts), "captions": len(main.caption_images)})

    def parameter_rule(self, path: str) -> ParameterRule:
        return region_text_rule(path, self.blocks, self.unused)

    def _select(self, name: str, split: str, longest: int, *, cut: bool) -> Selection:
        pairs = self.corpora[name].pairs(split, self.tokenizer, self._max_regions)
        prefix = "" if name == self.settings.data.name else f"{name}."
        return Selection(pairs, self.tokenizer, longest, cut, split, prefix)

    def _open_for_evaluation(self, split: str) -> dict[str, Selection]:
        """Return a split of each data set that has captions in it. The main one must."""
        require_split(self.main.root, split, self.splits())
        names = [name for name, corpus in self.corpora.items() if split in corpus.splits]
        data = {name: self._select(name, split, self.limits.caption_pieces, cut=True) for name in names}
        data = {name: selection for name, selection in data.items() if len(selection.pairs.caption_images)}
        if self.settings.data.name not in data:
            raise UserError(
                f"The split {split} of {self.main.root} has no captions to score against. Name others in "
                "config.eval_split and config.final_splits (which may be empty), and use `vlp-jax predict` on this one."
            )
        return data

    def _validation_tasks(self, objective: str, data: Mapping[str, Selection]) -> dict[str, PairTask]:
        """Return an objective's task, in one shape, for each data set that trains with it and can validate it."""
        tasks = {}
        for name, selection in data.items():
            if objective in self.shares[name]:
                task = self.task(objective, selection, training=False)
                if len(task) and (not task.recombines or has_negatives(task)):
                    tasks[name] = task
        if tasks:
            share_shape(list(tasks.values()), [1] * len(tasks), self.settings.examples_per_pack)
        return tasks

    def _check_features(self, corpus: Corpus, objectives: Collection[str]) -> None:
        """Refuse features of another width, and class probabilities that do not suit an objective on them."""
        corpus.require_width(self.limits.feature_width, "the model")
        classifying = [name for name in objectives if name.startswith("mrc")]
        classes = corpus.features.classes
        same_words = self.trained_on is None or self.trained_on.words == corpus.features.words
        if not classifying or (classes and classes == self.limits.classes and same_words):
            return
        fault = "no class probabilities"
        if classes and not same_words:
            fault = "other words as its classes than the model's, which `vlp-jax prepare --like` would give it"
        elif classes:
            fault = f"probabilities of {classes} classes, and the model predicts {self.limits.classes}"
        raise UserError(
            f"{corpus.root} has {fault}, so {classifying[0]} cannot run. Set --config.tasks.{classifying[0]}=0."
        )

    def _check_training_task(self, name: str, task: PairTask) -> None:
        root = self.corpora[name].root
        if not len(task):
            remedy = "Raise config.data.max_txt_len, or set config.data.long_captions=cut."
            if task.data.cut_captions:
                remedy = "Add captions."
            raise UserError(f"{root} has no training caption of 1 to {task.data.longest_caption} word pieces. {remedy}")
        require_negatives(task, root)


def open_mixture(settings: PairSettings) -> dict[str, Corpus]:
    """Open a run's data sets, by name. Only the first, at `data.path`, has a missing `val` drawn for it."""
    return {
        name: open_corpus(path, settings.data.held_out if name == settings.data.name else 0.0)
        for name, (path, _) in settings.mixture.items()
    }


def regions_to_read(features: FeatureInfo, asked: int | None, trained: int | None, default: int = 100) -> int:
    """Return the most regions to read of an image: as config.data.max_bb asks, or else as the model was trained.

    A detector's best regions come first. A grid's cells come row by row, so all of them are read, or none.
    """
    if features.grid is not None:
        whole_grid = 1 + features.grid**2
        asked, trained = (whole_grid if count and count > 1 else count for count in (asked, trained))
        default = whole_grid if default > 1 else 1
    if asked and trained and asked != trained:
        log.warning(
            f"The model was trained on up to {trained} regions of an image, and config.data.max_bb gives it {asked}. "
            "To keep its own number, set --config.data.max_bb=None."
        )
    return asked or trained or default


def region_text_rule(path: str, blocks: int, unused: tuple[str, ...] = ()) -> ParameterRule:
    """Return the usual parameter rule, with weight decay where UNITER, LightningDOT and Oscar apply it."""
    rule = ParameterRule.in_stack(path, blocks, unused)
    return dataclasses.replace(rule, decayed=not _UNDECAYED.fullmatch(path))


def validation_figures(
    runner: Runner, name: str, objective: Objective, task: PairTask, predictions: PackPredictions | None = None
) -> dict[str, float]:
    """Return an objective's loss and metrics on a task, each as NAME/FIGURE."""
    figures = runner.outcome(name, objective.loss, task, predictions)
    if "kl" in figures:  # The originals validate mrckl per region.
        figures["loss"] = figures.pop("kl")
    return {f"{name}/{key}": value for key, value in figures.items()}


def training_command(recipe: str, layers: int, model: str, data: str) -> str:
    """Return the command that trains a model further, with the preset of `recipe` that suits its depth."""
    preset = "base" if layers >= 12 else "small"
    return f"python -m vlp_jax.main --config={recipe}:{preset} --config.init={model} --config.data.path={data}"


def _report_long_captions(name: str, data: Selection) -> None:
    if count := int((data.pairs.caption_lengths > data.longest_caption).sum()):
        fate = "cut to that length" if data.cut_captions else "left out of training"
        log.info(f"{name}: {count:,} captions have over {data.longest_caption} word pieces and are {fate}.")
