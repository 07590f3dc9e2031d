"""LightningDOT's recipes: pre-training the two towers, and fine-tuning them for retrieval.

Hard negatives are mined in each data set's training split. The draw is saved with the checkpoints.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, cast

import numpy as np

import vlp_jax  # A re-ranker may be of any system, and `vlp_jax.opening` knows them all.
from vlp_jax.console import log
from vlp_jax.data.splits import validation_split
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.metrics.tables import Scores, recall_table
from vlp_jax.precision import activation_dtype, auto_means
from vlp_jax.recipes.lightningdot.evaluation import Reranking, retrieval_figures
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.objectives import ContrastiveMatching, Distiller
from vlp_jax.recipes.lightningdot.settings import (
    PretrainSettings,
    RetrievalSettings,
    TwoTowerSettings,
)
from vlp_jax.recipes.lightningdot.starting import FAMILIES, starting_towers
from vlp_jax.recipes.lightningdot.tasks import ContrastTask, FineTuningTask, HardNegativeTask, read_generated
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.cross import CrossModel
from vlp_jax.regiontext.objectives import MASKED_HEADS, base_task, masked_objective
from vlp_jax.regiontext.packs import BOTH, Selection, View, masked_view
from vlp_jax.regiontext.recipe import (
    EvaluateDataset,
    InputLimits,
    PairRecipe,
    region_text_rule,
    training_command,
)
from vlp_jax.regiontext.settings import OWN_TEACHER
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.regiontext.teacher import dual_teacher_name
from vlp_jax.regiontext.vectors import SplitVectors
from vlp_jax.train.recipe import ParameterRule, Runner, warn_of_unused_options
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights


class TwoTowerRecipe(PairRecipe):
    """What pre-training and fine-tuning share: the model, an optional teacher, and evaluation by retrieval."""

    families = FAMILIES
    unused: ClassVar[tuple[str, ...]] = ("text/trunk/pooler/", "image/trunk/pooler/", "itm_head/")
    model: TwoTowers
    settings: TwoTowerSettings

    @classmethod
    def starting_model(cls, settings: TwoTowerSettings) -> Model:
        return starting_towers(settings, cls.unused)

    def __init__(self, settings: TwoTowerSettings, card: ModelCard) -> None:
        config = LIGHTNINGDOT.config_of(card)
        limits = InputLimits(config.text.positions, config.feature_width, config.classes, config.max_regions)
        super().__init__(settings, card, limits)
        warn_of_unused_options(
            settings.model, score=config.score, temperature=config.temperature, cls_concat=config.cls_concat
        )
        self.model = TwoTowers(config, settings.model.dropout, activation_dtype(settings.precision))
        self.distiller = None
        self.dual_teacher = dual_teacher_name(settings.teacher.model, self.main.features, config.shortcut)
        self.imitated = config.shortcut.teacher if config.shortcut else ""
        if not self.dual_teacher and settings.teacher.model not in ("", OWN_TEACHER):
            self.distiller = Distiller(CrossModel.load(settings.teacher.model, self.model.dtype), settings.teacher)

    @functools.cached_property
    def score(self) -> str:
        return self.recall_metric()

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        super().check_inputs(splits, training=training)
        if self.distiller:
            for corpus in self.corpora.values():
                self.distiller.teacher.require_data(corpus)

    def check_teacher(self, teacher: CrossModel, heads: Sequence[str]) -> None:
        """Refuse a teacher that lacks one of the `heads`, or cannot read the captions that the student reads."""
        teacher.require_heads(heads)
        teacher.require_vocabulary(self.tokenizer)
        room = teacher.module.config.trunk.positions - 2
        if room < min(self.settings.data.max_txt_len, self.limits.caption_pieces):
            raise UserError(f"{teacher.name} reads captions of {room} word pieces. Set config.data.max_txt_len={room}.")

    def fixed_weights(self) -> Weights:
        return self.distiller.weights if self.distiller else {}

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        per_pack = self.settings.examples_per_pack
        vectors = {name: SplitVectors(self.model, selection, per_pack) for name, selection in data.items()}
        if selecting or not self.settings.rerank.model:
            return lambda runner, name: retrieval_figures(runner, vectors[name])
        reranking = self._reranking
        scorers = {name: reranking.model.pair_scorer(self.corpora[name], data[name].split) for name in data}
        return lambda runner, name: reranking.figures(runner, vectors[name], scorers[name])

    def parameter_rule(self, path: str) -> ParameterRule:
        return tower_rule(path, self.model.config, self.unused)

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    @functools.cached_property
    def _reranking(self) -> Reranking:
        """The re-ranker, with the main data set's validation split if its weight is to be fitted."""
        options = self.settings.rerank
        with auto_means(self.settings.precision):
            reranker = vlp_jax.opening.load_reranker(options.model, self.tokenizer)
        validation = None
        if options.weight is None and (split := validation_split(self.splits())):
            data = self.evaluation_data(split)[self.settings.data.name]
            vectors = SplitVectors(self.model, data, self.settings.examples_per_pack)
            validation = vectors, reranker.pair_scorer(self.main, split)
        return Reranking(reranker, options.depths, self.model.config.temperature, options.weight, validation)


class Pretrain(TwoTowerRecipe):
    """Pre-training: matching captions with images, and the masked tasks, which a teacher may teach."""

    settings_type = PretrainSettings
    settings: PretrainSettings

    def __init__(self, settings: PretrainSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        matching = ContrastiveMatching(self.model, settings.same_image_negatives, teaching=settings.teacher)
        itm = matching.objective(settings.negatives == "step")
        distil = self.distiller.masked_term if self.distiller else None
        self.objectives = {
            name: itm if name == "itm" else masked_objective(self.model, name, distil) for name in settings.objectives
        }
        if self.dual_teacher and settings.teacher.model != OWN_TEACHER and "itm" not in self.objectives:
            raise UserError("A dual encoder as config.teacher.model teaches itm alone. Give that a share.")
        if self.distiller:
            taught = [base_task(name) for name in self.objectives if name != "itm"]
            if not taught:
                raise UserError("config.teacher.model teaches masked tasks only, and there is none. Give one a share.")
            self.check_teacher(self.distiller.teacher, [MASKED_HEADS[task] for task in taught])
            self.distiller.check_outputs(taught, self.model.config)

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        fused = self.model.config.cls_concat != "none"
        view = view_of(objective, fused=fused, taught=training and self.distiller is not None)
        if objective == "itm":
            return ContrastTask(data, view)
        return PairTask(data, view, region_rate=self.settings.mrm_prob)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        retrieve = super().scorer(data, selecting)
        validate = self.validator(data, without_predictions=["itm"])
        return lambda runner, name: retrieve(runner, name) | validate(runner, name)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, fine-tune it for retrieval, or search with it as it is:\n"
            f"  {training_command('retrieval', self.model.config.text.layers, model, data)}\n"
            f"  vlp-jax index {model} {data} --out my-index"
        )


class Retrieval(TwoTowerRecipe):
    """Fine-tuning on matching alone, optionally with mined negatives, generated captions and a teacher."""

    settings_type = RetrievalSettings
    unused = (*TwoTowerRecipe.unused, "mlm_head/", "mrfr_head/", "mrc_head/")
    settings: RetrievalSettings

    def __init__(self, settings: RetrievalSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if self.distiller:
            self.check_teacher(self.distiller.teacher, [self.distiller.teacher.score_head])
        if settings.data.generated.path and not settings.data.generated.weight:
            log.warning("config.data.generated.path has no effect while config.data.generated.weight is 0.")
        matching = ContrastiveMatching(
            self.model,
            settings.same_image_negatives,
            1 + settings.hard_negatives,
            settings.data.generated.weight,
            self.distiller,
            settings.teacher.images,
            settings.teacher,
        )
        self.objectives = {"itm": matching.objective(settings.negatives == "step")}

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        generated = None
        if self.settings.data.generated.weight:
            path = Path(self.settings.data.generated.path).expanduser()
            generated = read_generated(path, data.pairs.image_names(), self.tokenizer, self.limits.positions)
        view = View((*BOTH, "generated") if generated else BOTH, padded=self.distiller is not None)
        if self.settings.hard_negatives:
            return HardNegativeTask(data, view, generated, negatives=self.settings.hard_negatives)
        return FineTuningTask(data, view, generated)

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        task = cast(HardNegativeTask, source.task)
        text_NP, image_MP = SplitVectors(self.model, task.data, self.settings.examples_per_pack)(runner)
        return task.mine(text_NP, image_MP, rng, runner.mesh)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, search with it. In place of the data set, `index` also takes a folder of photos:\n"
            f"  vlp-jax index {model} {data} --out my-index\n"
            '  vlp-jax search my-index "a dog in the snow" --html results.html'
        )


def view_of(objective: str, *, fused: bool, taught: bool) -> View:
    """Return what a pre-training objective reads.

    A teacher sees the whole pair even where the student, without fusion, reads one half of it.
    """
    if objective == "itm":
        return View(BOTH)
    view = masked_view(objective)
    towers = view.joint if fused else (str(view.masked),)
    return dataclasses.replace(view, towers=towers, joint=view.joint if taught else ())


def tower_rule(path: str, config: TwoTowerConfig, unused: tuple[str, ...]) -> ParameterRule:
    """Return a parameter's rule. Each tower, with the heads that read it, is a stack of its own."""
    tower = config.text if path.startswith(("text/", "mlm_head/")) else config.image
    return region_text_rule(path, tower.layers, unused)
