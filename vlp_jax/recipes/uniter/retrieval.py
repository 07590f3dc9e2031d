"""UNITER fine-tuning for retrieval, as a recipe for the engine. In evaluation it also scores pre-trained models."""

from collections.abc import Callable, Mapping

from vlp_jax.errors import UserError
from vlp_jax.imagetext.cross import pair_scorer
from vlp_jax.imagetext.scoring import CANDIDATES, PAIRS_PER_PACK, among_all, among_candidates, warn_if_many
from vlp_jax.imagetext.tables import Scores, recall_table
from vlp_jax.imagetext.tasks import PairTask, relevance_of
from vlp_jax.imagetext.views import BOTH, Selection, View
from vlp_jax.metrics.recall import selecting_recall
from vlp_jax.recipes.uniter.objectives import hard_rank_objective, rank_objective
from vlp_jax.recipes.uniter.recipe import UniterRecipe
from vlp_jax.recipes.uniter.settings import UniterRetrievalSettings
from vlp_jax.recipes.uniter.tasks import RankTask
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.folder import ModelCard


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
