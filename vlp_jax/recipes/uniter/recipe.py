"""Assembles a new run's cross-encoder from UNITER, from BERT or from nothing."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from typing import ClassVar

from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.backbones.uniter.model import UniterConfig, UniterWithHeads
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.data.corpus import Corpus, open_corpus
from vlp_jax.errors import UserError
from vlp_jax.metrics.recall import selecting_recall
from vlp_jax.metrics.tables import Scores, figure_table, recall_table
from vlp_jax.recipes.uniter.objectives import (
    hard_rank_objective,
    itm_objective,
    nce_objective,
    rank_objective,
    with_chance,
)
from vlp_jax.recipes.uniter.settings import UniterPretrainSettings, UniterRetrievalSettings, UniterSettings
from vlp_jax.recipes.uniter.tasks import ItmTask, NceTask, RankTask
from vlp_jax.regiontext.cross import pair_scorer
from vlp_jax.regiontext.masked import HEADS, base_task, masked_objective
from vlp_jax.regiontext.packs import BOTH, Selection, View, masked_view
from vlp_jax.regiontext.recipe import InputLimits, PairRecipe, preset_for, regions_to_read, rule_in_stack
from vlp_jax.regiontext.scoring import CANDIDATES, PAIRS_PER_PACK, among_all, among_candidates, warn_if_many
from vlp_jax.regiontext.tasks import PairTask, relevance_of, why_no_negatives
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import ParameterRule, Runner
from vlp_jax.train.starting import choose_tokenizer, fitted_trunk, fitted_weights
from vlp_jax.weights.folder import Model, ModelCard

FAMILIES = (UNITER, BERT)
_PATHS = {  # of the parts that `model.reinit` names
    **{head: (f"{head}/",) for head in ("mlm_head", "mrfr_head", "mrc_head")},
    "itm_head": ("itm_head/", "rank_head/"),
    "feature_projection": ("trunk/regions/features/", "trunk/regions/mask", "mrfr_head/bias"),
}


def starting_model(settings: UniterSettings, corpus: Corpus, ranks: bool, unused: tuple[str, ...]) -> Model:
    start = load_model(settings.init, FAMILIES) if settings.init else None
    earlier = UNITER.config_of(start.card) if start and start.card.kind == UNITER.name else None
    tokenizer = choose_tokenizer(settings.tokenizer, (settings.init, start.card) if start else None, None, corpus)
    trunk = fitted_trunk(settings.model, settings.init, start.card if start else None, len(tokenizer))
    trained = {HEADS.get(base_task(name), f"{name}_head") for name in settings.objectives}
    config = UniterConfig(
        trunk,
        corpus.features.width,
        classes=earlier.classes if earlier and not settings.classifies else corpus.features.classes,
        ranks=ranks,
        nce="mrm_nce" in settings.objectives,
        max_regions=regions_to_read(settings.data.max_bb, earlier.max_regions if earlier else None),
        idle_heads=tuple(sorted({*HEADS.values(), "itm_head"} - trained)),
    )
    weights = dict(start.weights) if start else {}
    if ranks and "rank_head/bias" not in weights and "itm_head/bias" in weights:  # It starts as the logit of a match.
        weights |= {f"rank_head/{name}": weights[f"itm_head/{name}"][..., 1:].copy() for name in ("kernel", "bias")}
    model, trained_on = UniterWithHeads(config), start.card.features if start else None
    weights = fitted_weights(
        weights, model, _PATHS, settings.model.reinit, corpus.root, corpus.features, trained_on, unused
    )
    return Model(ModelCard(UNITER.name, dataclasses.asdict(config), tokenizer, corpus.features), weights)


class UniterRecipe(PairRecipe):
    families = FAMILIES
    ranks: ClassVar[bool]
    unused: ClassVar[tuple[str, ...]]
    model: UniterWithHeads

    @classmethod
    def starting_model(cls, settings: UniterSettings) -> Model:
        return starting_model(settings, open_corpus(settings.data.path, settings.data.held_out), cls.ranks, cls.unused)

    def __init__(self, settings: UniterSettings, card: ModelCard) -> None:
        config = UNITER.config_of(card)
        intake = InputLimits(config.trunk.positions, config.feature_width, config.classes, config.max_regions)
        super().__init__(settings, card, intake)
        self.model = UniterWithHeads(config, settings.model.dropout, activation_dtype(settings.precision))

    def parameter_rule(self, path: str) -> ParameterRule:
        zero_shot = path.startswith("itm_head/") and not self.model.config.ranks
        return rule_in_stack(path, self.model.config.trunk.layers, zero_shot or not path.startswith(self.unused))


class UniterPretrain(UniterRecipe):
    settings_type = UniterPretrainSettings
    ranks, unused = False, ("rank_head/",)
    perfect_score = 1
    settings: UniterPretrainSettings

    def __init__(self, settings: UniterPretrainSettings, card: ModelCard) -> None:
        if "mrm_nce" in settings.objectives:  # A model that is only being evaluated may lack that head.
            card = dataclasses.replace(card, config=card.config | {"nce": True})
        super().__init__(settings, card)
        own = {
            "itm": itm_objective(self.model, settings.itm_ot_lambda, settings.ot_pos_only),
            "mrm_nce": nce_objective(self.model, settings.nce_temp),
        }
        self.objectives = {
            name: with_chance(name, own.get(name) or masked_objective(self.model, name)) for name in settings.objectives
        }
        self.score = "itm/acc" if "itm" in settings.shares() else "loss"

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        settings = self.settings
        if objective == "itm":
            return ItmTask(data, View(joint=BOTH, padded=settings.itm_ot_lambda > 0), settings.itm_neg_prob)
        if objective == "mrm_nce":
            return NceTask(data, masked_view("mrfr"), settings.neg_size, region_rate=settings.mrm_prob)
        return PairTask(data, masked_view(objective), region_rate=settings.mrm_prob)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        validate, main = self.validator(data), self.settings.data.name
        if selecting and not self.shares[main]:
            raise UserError("config.tasks are all 0, so nothing can pick the best checkpoint. Give one a share.")
        if selecting and self.score == "itm/acc" and (reason := why_no_negatives(self.task("itm", data[main], False))):
            raise UserError(
                f"The split {data[main].split} of {self.main.root} has no wrong pair to validate itm with: {reason}. "
                "Set config.eval_split to a larger one."
            )

        def score(runner: Runner, name: str) -> dict[str, float]:
            figures = validate(runner, name)
            if "itm/matches" in figures:  # The best guess that ignores the pair is the commoner label.
                matches = figures.pop("itm/matches")
                figures["itm/chance_acc"] = max(matches, 1 - matches)
            if self.score == "loss":
                for figure in ("loss", "chance_loss"):
                    if values := [value for key, value in figures.items() if key.endswith(f"/{figure}")]:
                        figures[figure] = statistics.fmean(values)
            return figures

        return score

    def table(self, scores: Scores) -> str:
        return figure_table(scores)

    def advice(self, model: str, data: str) -> str:
        config = f"uniter_retrieval:{preset_for(self.model.config.trunk.layers)}"
        return (
            "Next, fine-tune it for retrieval:\n"
            f"  python -m vlp_jax.main --config={config} --config.init={model} --config.data.path={data}"
        )


class UniterRetrieval(UniterRecipe):
    settings_type = UniterRetrievalSettings
    ranks, unused = True, ("mlm_head/", "mrfr_head/", "mrc_head/", "nce_head/", "itm_head/")
    settings: UniterRetrievalSettings

    def __init__(self, settings: UniterRetrievalSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if not self.model.config.ranks and "itm_head" in self.model.config.idle_heads:
            raise UserError(
                f"{settings.init} was trained without itm, so it has no zero-shot score. Fine-tune it first."
            )
        drawn, kept, margin = settings.negative_size, settings.hard_neg_size, settings.margin
        plain = rank_objective(self.model, 1 + 2 * drawn, margin)
        self.objectives = {"rank": hard_rank_objective(self.model, 1 + drawn, kept, margin) if kept else plain}
        self._prefix = CANDIDATES if settings.eval_candidates else ""
        self.score = f"{self._prefix}mean_recall"

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        hard = self.settings.hard_neg_size > 0
        return RankTask(data, View(joint=BOTH, padded=hard), self.settings.negative_size, hard)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        scorers = {name: pair_scorer(self.model, one, PAIRS_PER_PACK) for name, one in data.items()}
        main = data[self.settings.data.name]
        if selecting or main.split == self.settings.eval_split:
            self.score = self._prefix + selecting_recall(relevance_of(main))
        if selecting and (count := self.settings.eval_candidates):
            return lambda runner, name: among_candidates(runner, scorers[name], *scorers[name].everything(), count)
        if selecting:
            warn_if_many(sum(len(one.pairs.caption_images) * len(one.pairs.region_counts) for one in data.values()))
        return lambda runner, name: among_all(runner, scorers[name], *scorers[name].everything())

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, re-rank a search with it, if these scores beat those of the index's own model:\n"
            f'  vlp-jax search my-index "a dog in the snow" --rerank {model}'
        )
