"""What pre-training and fine-tuning of the two towers have in common."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, cast

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.metrics.recall import selecting_recall
from vlp_jax.metrics.tables import Scores, recall_table
from vlp_jax.recipes.lightningdot.evaluation import Reranking, SplitVectors, mine_negatives, retrieval_figures
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.objectives import Distiller, Matching
from vlp_jax.recipes.lightningdot.settings import PretrainSettings, RetrievalSettings, TwoTowerSettings
from vlp_jax.recipes.lightningdot.starting import FAMILIES, starting_model
from vlp_jax.recipes.lightningdot.tasks import ContrastTask, FineTuningTask, HardNegativeTask, read_generated
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.cross import CrossModel, pair_scorer
from vlp_jax.regiontext.masked import HEADS, base_task, masked_objective
from vlp_jax.regiontext.packs import BOTH, Selection, View, masked_view
from vlp_jax.regiontext.recipe import InputLimits, PairRecipe, preset_for, rule_in_stack
from vlp_jax.regiontext.tasks import PairTask, relevance_of
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import ParameterRule, Runner
from vlp_jax.train.starting import warn_of_unused_options
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights


class TwoTowerRecipe(PairRecipe):
    families = FAMILIES
    score = "mean_recall"
    unused: ClassVar[tuple[str, ...]] = ("text/trunk/pooler/", "image/trunk/pooler/", "itm_head/")
    model: TwoTowers
    settings: TwoTowerSettings

    @classmethod
    def starting_model(cls, settings: TwoTowerSettings) -> Model:
        return starting_model(settings, open_corpus(settings.data.path, settings.data.held_out), cls.unused)

    def __init__(self, settings: TwoTowerSettings, card: ModelCard) -> None:
        config = LIGHTNINGDOT.config_of(card)
        intake = InputLimits(config.text.positions, config.feature_width, config.classes, config.max_regions)
        super().__init__(settings, card, intake)
        warn_of_unused_options(
            settings.model, score=config.score, temperature=config.temperature, cls_concat=config.cls_concat
        )
        self.model = TwoTowers(config, settings.model.dropout, activation_dtype(settings.precision))
        self.distiller = None
        if settings.teacher.model:
            self.distiller = Distiller(CrossModel.load(settings.teacher.model, self.model.dtype), settings.teacher)

    @classmethod
    def rule_of(cls, path: str, config: TwoTowerConfig) -> ParameterRule:
        tower = config.text if path.startswith(("text/", "mlm_head/")) else config.image
        return rule_in_stack(path, tower.layers, not path.startswith(cls.unused))

    def parameter_rule(self, path: str) -> ParameterRule:
        return self.rule_of(path, self.model.config)

    def fixed_weights(self) -> Weights:
        return self.distiller.weights if self.distiller else {}

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        super().check_inputs(splits, training=training)
        if self.distiller:
            for corpus in self.corpora.values():
                self.distiller.teacher.require_data(corpus)

    def check_teacher(self, teacher: CrossModel, heads: Sequence[str]) -> None:
        teacher.require(heads, None)
        teacher.require_vocabulary(self.tokenizer)
        room = teacher.module.config.trunk.positions - 2
        if room < min(self.settings.data.max_txt_len, self.intake.positions - 2):
            raise UserError(f"{teacher.name} reads captions of {room} word pieces. Set config.data.max_txt_len={room}.")

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        main = data[self.settings.data.name]
        if selecting or main.split == self.settings.eval_split:
            self.score = selecting_recall(relevance_of(main))
        vectors = {name: SplitVectors(self.model, one, self.settings.examples_per_pack) for name, one in data.items()}
        rerankings = {} if selecting or not self.settings.rerank.model else self._rerankings(data)
        return lambda runner, name: retrieval_figures(runner, vectors[name], rerankings.get(name))

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    def _rerankings(self, data: Mapping[str, Selection]) -> dict[str, Reranking]:
        model = CrossModel.load(self.settings.rerank.model, self.model.dtype)
        model.require([model.score_head], None)
        tokenizer, config = model.tokenizer_or(self.tokenizer), model.module.config
        rerankings = {}
        for name, one in data.items():
            corpus = self.corpora[name]
            model.require_data(corpus)
            texts, place = sampled_texts(corpus, one.split), f"{one.split} of {corpus.root}"
            require_coverage(tokenizer, texts, place, _reranker_remedy, TextPurpose.SCORING)
            pairs = corpus.pairs(one.split, tokenizer, config.max_regions)
            own = dataclasses.replace(one, pairs=pairs, tokenizer=tokenizer, longest_caption=config.trunk.positions - 2)
            scorer = pair_scorer(model.module, own, self.settings.examples_per_pack)
            rerankings[name] = Reranking(model, scorer, self.settings.rerank.depths)
        return rerankings


def _reranker_remedy(encoder: str) -> str:
    return f"Re-rank with a UNITER that was trained from {encoder or 'scratch on such text'}."


def view_of(objective: str, fused: bool, taught: bool = False) -> View:
    """A teacher sees the whole pair even where the student, without fusion, reads one half of it."""
    if objective == "itm":
        return View(BOTH)
    view = masked_view(objective)
    towers = view.joint if fused else (str(view.masked),)
    return dataclasses.replace(view, towers=towers, joint=view.joint if taught else ())


class Pretrain(TwoTowerRecipe):
    settings_type = PretrainSettings
    settings: PretrainSettings

    def __init__(self, settings: PretrainSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        itm = Matching(self.model, settings.same_image_negatives).objective(settings.negatives == "step")
        distil = self.distiller.masked_term if self.distiller else None
        self.objectives = {
            name: itm if name == "itm" else masked_objective(self.model, name, distil) for name in settings.objectives
        }
        if self.distiller:
            taught = [base_task(name) for name in self.objectives if name != "itm"]
            if not taught:
                raise UserError("config.teacher.model teaches masked tasks only, and there is none. Give one a share.")
            self.check_teacher(self.distiller.teacher, [HEADS[task] for task in taught])
            self.distiller.check_outputs(taught, self.model.config)

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        view = view_of(objective, self.model.config.cls_concat != "none", training and self.distiller is not None)
        if objective == "itm":
            return ContrastTask(data, view)
        return PairTask(data, view, region_rate=self.settings.mrm_prob)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        retrieval, validation = super().scorer(data, selecting), self.validator(data, unlisted=["itm"])
        return lambda runner, name: retrieval(runner, name) | validation(runner, name)

    def advice(self, model: str, data: str) -> str:
        preset = preset_for(self.model.config.text.layers)
        return (
            "Next, fine-tune it for retrieval, or search with it as it is:\n"
            f"  python -m vlp_jax.main --config=retrieval:{preset} --config.init={model} --config.data.path={data}\n"
            f"  vlp-jax index {model} {data} --out my-index"
        )


class Retrieval(TwoTowerRecipe):
    settings_type = RetrievalSettings
    unused = (*TwoTowerRecipe.unused, "mlm_head/", "mrfr_head/", "mrc_head/")
    settings: RetrievalSettings

    def __init__(self, settings: RetrievalSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if self.distiller:
            self.check_teacher(self.distiller.teacher, [self.distiller.teacher.score_head])
        if settings.data.generated.path and not settings.data.generated.weight:
            log.warning("config.data.generated.path has no effect while config.data.generated.weight is 0.")
        matching = Matching(
            self.model,
            settings.same_image_negatives,
            1 + settings.hard_negatives,
            settings.data.generated.weight,
            self.distiller,
            settings.teacher.images,
        )
        self.objectives = {"itm": matching.objective(settings.negatives == "step")}

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        wanted, generated = self.settings.data.generated, None
        if wanted.weight:
            path = Path(wanted.path).expanduser()
            generated = read_generated(path, data.pairs.image_names(), self.tokenizer, self.intake.positions)
        view = View((*BOTH, "generated") if generated else BOTH, padded=self.distiller is not None)
        if self.settings.hard_negatives:
            return HardNegativeTask(data, view, generated, self.settings.hard_negatives)
        return FineTuningTask(data, view, generated)

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        task = cast(HardNegativeTask, source.task)
        text_NP, image_MP = SplitVectors(self.model, task.data, self.settings.examples_per_pack)(runner)
        return mine_negatives(text_NP, image_MP, task.items, task.relevance, task.negatives, rng, runner.mesh)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, search with it. In place of the data set, `index` also takes a folder of photos:\n"
            f"  vlp-jax index {model} {data} --out my-index\n"
            '  vlp-jax search my-index "a dog in the snow" --html results.html'
        )
