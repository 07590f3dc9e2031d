"""UNITER's recipes: pre-training the cross-encoder, and fine-tuning it as a ranker."""

import dataclasses
import functools
import statistics
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.backbones.uniter.model import UniterConfig, UniterWithHeads
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError
from vlp_jax.metrics.tables import Scores, recall_table
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.uniter.objectives import (
    hard_rank_objective,
    itm_objective,
    nce_objective,
    rank_objective,
    with_chance,
)
from vlp_jax.recipes.uniter.settings import UniterPretrainSettings, UniterRetrievalSettings, UniterSettings
from vlp_jax.recipes.uniter.tasks import ItmTask, NceTask, RankTask
from vlp_jax.regiontext.cross import pair_scorer, pair_scores
from vlp_jax.regiontext.evaluation import CANDIDATES, PAIRS_PER_PACK, among_all, among_candidates, warn_if_many
from vlp_jax.regiontext.objectives import MASKED_HEADS, base_task, masked_objective
from vlp_jax.regiontext.packs import BOTH, Selection, View, masked_view
from vlp_jax.regiontext.ranking import FirstStage, list_objective
from vlp_jax.regiontext.recipe import (
    EvaluateDataset,
    InputLimits,
    PairRecipe,
    open_mixture,
    regions_to_read,
    training_command,
)
from vlp_jax.regiontext.shortcut import with_pair_shortcut
from vlp_jax.regiontext.tasks import PairTask, why_no_negatives
from vlp_jax.train.recipe import Objective, ParameterRule, Runner
from vlp_jax.train.starting import Start, checked_weights, choose_word_pieces, fit_bert, new_model, open_start
from vlp_jax.weights.folder import Model, ModelCard

_PARTS = {  # The paths of the parts that `model.reinit` can name.
    "mlm_head": ("mlm_head/",),
    "mrfr_head": ("mrfr_head/",),
    "mrc_head": ("mrc_head/",),
    "itm_head": ("itm_head/", "rank_head/"),
    "feature_projection": ("trunk/regions/features/", "trunk/regions/mask", "mrfr_head/bias", "shortcut/"),
}


class UniterRecipe(PairRecipe):
    """What UNITER's recipes share: a cross-encoder that starts from UNITER, from BERT or from scratch."""

    families = (UNITER, BERT)
    ranks: ClassVar[bool]  # Whether the model that it trains has a ranking head.
    model: UniterWithHeads

    @classmethod
    def starting_model(cls, settings: UniterSettings) -> Model:
        corpora = open_mixture(settings)
        corpus = corpora[settings.data.name]
        start = open_start(settings.init, cls.families, corpora.values())
        earlier = start.config_as(UNITER)
        tokenizer = choose_word_pieces(start, settings.tokenizer, corpus)
        trained_heads = {MASKED_HEADS.get(base_task(name), f"{name}_head") for name in settings.objectives}
        is_trained = earlier is not None and (earlier.ranks or not cls.ranks)  # Then it keeps its way of scoring.
        adds_shortcut = settings.model.shortcut and not is_trained
        config = UniterConfig(
            fit_bert(start, settings.model, len(tokenizer)),
            corpus.features.width,
            classes=earlier.classes if earlier and not settings.classifies else corpus.features.classes,
            ranks=cls.ranks,
            nce="mrm_nce" in settings.objectives,
            max_regions=regions_to_read(
                corpus.features, settings.data.max_bb, earlier.max_regions if earlier else None
            ),
            idle_heads=tuple(sorted({*MASKED_HEADS.values(), "itm_head"} - trained_heads)),
            shortcut=earlier.shortcut if earlier and not adds_shortcut else None,
        )
        if cls.ranks:
            start = _with_rank_head(start)
        model, reinit = UniterWithHeads(config), settings.model.reinit
        weights = checked_weights(
            start, model, corpus.root, corpus.features, parts=_PARTS, reinit=reinit, unused=cls.unused
        )
        if adds_shortcut or config.shortcut:
            head = "rank_head/" if cls.ranks else "itm_head/"
            config, weights = with_pair_shortcut(
                model, weights, head, config.trunk.positions, settings, corpus, tokenizer
            )
        return new_model(UNITER, config, weights, tokenizer, corpus.features)

    def __init__(self, settings: UniterSettings, card: ModelCard) -> None:
        config = UNITER.config_of(card)
        limits = InputLimits(config.trunk.positions, config.feature_width, config.classes, config.max_regions)
        super().__init__(settings, card, limits)
        self.model = UniterWithHeads(config, settings.model.dropout, activation_dtype(settings.precision))
        self.blocks = config.trunk.layers


class UniterPretrain(UniterRecipe):
    """Pre-training on image-text matching and the masked tasks."""

    settings_type = UniterPretrainSettings
    ranks = False
    unused = ("rank_head/",)
    perfect_score = 1
    settings: UniterPretrainSettings

    def __init__(self, settings: UniterPretrainSettings, card: ModelCard) -> None:
        if "mrm_nce" in settings.objectives:  # A model that is only being evaluated may lack that head.
            card = dataclasses.replace(card, config=card.config | {"nce": True})
        super().__init__(settings, card)
        self.objectives = {name: with_chance(name, self._objective(name)) for name in settings.objectives}
        self.score = "itm/acc" if "itm" in settings.shares() else "loss"

    def _objective(self, name: str) -> Objective:
        if name == "itm":
            return itm_objective(self.model, self.settings.itm_ot_lambda, self.settings.ot_pos_only)
        if name == "mrm_nce":
            return nce_objective(self.model, self.settings.nce_temp)
        return masked_objective(self.model, name)

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        settings = self.settings
        if objective == "itm":
            return ItmTask(data, View(joint=BOTH, padded=settings.itm_ot_lambda > 0), settings.itm_neg_prob)
        if objective == "mrm_nce":
            return NceTask(data, masked_view("mrfr"), settings.neg_size, region_rate=settings.mrm_prob)
        return PairTask(data, masked_view(objective), region_rate=settings.mrm_prob)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        validate = self.validator(data)
        if selecting:
            self._check_can_select(data[self.settings.data.name])

        def score(runner: Runner, name: str) -> dict[str, float]:
            figures = validate(runner, name)
            if "itm/matches" in figures:  # The best prediction that ignores the pair is the commoner label.
                matches = figures.pop("itm/matches")
                figures["itm/chance_acc"] = max(matches, 1 - matches)
            if self.score == "loss":
                for figure in ("loss", "chance_loss"):
                    if values := [value for key, value in figures.items() if key.endswith(f"/{figure}")]:
                        figures[figure] = statistics.fmean(values)
            return figures

        return score

    def _check_can_select(self, data: Selection) -> None:
        """Refuse a split of the main data set on which `score` cannot be computed."""
        if not self.shares[self.settings.data.name]:
            raise UserError("config.tasks are all 0, so nothing can pick the best checkpoint. Give one a share.")
        if self.score != "itm/acc":
            return
        if reason := why_no_negatives(self.task("itm", data, training=False)):
            raise UserError(
                f"The split {data.split} of {self.main.root} has no wrong pair to validate itm with: {reason}. "
                "Set config.eval_split to a larger one."
            )

    def advice(self, model: str, data: str) -> str:
        return f"Next, fine-tune it for retrieval:\n  {training_command('uniter_retrieval', self.blocks, model, data)}"


class UniterRetrieval(UniterRecipe):
    """Fine-tuning as a ranker, with a hinge loss against random negatives or the hardest of them, or on mined lists."""

    settings_type = UniterRetrievalSettings
    ranks = True
    unused = ("mlm_head/", "mrfr_head/", "mrc_head/", "nce_head/", "itm_head/")
    settings: UniterRetrievalSettings

    def __init__(self, settings: UniterRetrievalSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if not self.model.config.ranks and "itm_head" in self.model.config.idle_heads:
            raise UserError(
                f"{settings.init} was trained without itm, so it has no zero-shot score. Fine-tune it first."
            )
        self._first_stage = FirstStage(self.model, self.model.config.shortcut, settings, self.main.features)
        self.dual_teacher = self._first_stage.teacher
        if settings.mined_negatives:
            logits = functools.partial(pair_scores, self.model)
            rank = list_objective(logits, settings.mined_negatives, settings.teacher)
        elif settings.hard_neg_size:
            rank = hard_rank_objective(self.model, 1 + settings.negative_size, settings.hard_neg_size, settings.margin)
        else:
            rank = rank_objective(self.model, 1 + 2 * settings.negative_size, settings.margin)
        self.objectives = {"rank": rank}

    @functools.cached_property
    def score(self) -> str:
        prefix = CANDIDATES if self.settings.eval_candidates and not self._first_stage.shortlist else ""
        return prefix + self.recall_metric()

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        if self.settings.mined_negatives:
            return self._first_stage.task(data, View(joint=BOTH))
        hard = self.settings.hard_neg_size > 0
        return RankTask(data, View(joint=BOTH, padded=hard), self.settings.negative_size, hard)

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        return self._first_stage.mine(source, runner, rng)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        scorers = {name: pair_scorer(self.model, selection, PAIRS_PER_PACK) for name, selection in data.items()}
        if self._first_stage.shortlist:
            evaluators = {name: self._first_stage.evaluator(scorers[name]) for name in data}
            return lambda runner, name: evaluators[name](runner)
        candidates = self.settings.eval_candidates
        if selecting and candidates:
            return lambda runner, name: among_candidates(
                runner, scorers[name], *scorers[name].whole_split(), candidates
            )
        if selecting:
            splits = [selection.pairs for selection in data.values()]
            warn_if_many(sum(len(pairs.caption_images) * len(pairs.region_counts) for pairs in splits))
        return lambda runner, name: among_all(runner, scorers[name], *scorers[name].whole_split())

    def parameter_rule(self, path: str) -> ParameterRule:
        rule = super().parameter_rule(path)
        if path.startswith("itm_head/") and not self.model.config.ranks:  # It gives the zero-shot score.
            return dataclasses.replace(rule, used=True)
        return rule

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, re-rank a search of a LightningDOT's index with it:\n"
            f'  vlp-jax search my-index "a dog in the snow" --rerank {model}'
        )


def _with_rank_head(start: Start) -> Start:
    """Give a model without a ranking head one that starts as its logit of a match."""
    if "rank_head/bias" in start.weights or "itm_head/bias" not in start.weights:
        return start
    head = {f"rank_head/{name}": start.weights[f"itm_head/{name}"][..., 1:].copy() for name in ("kernel", "bias")}
    return start.with_weights(head)
