"""UNITER fine-tuning for retrieval, as a recipe for the engine. In evaluation it also scores pre-trained models."""

from collections.abc import Callable, Mapping

import numpy as np

from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.imagetext.cross import PairScorer
from vlp_jax.imagetext.tables import Scores, recall_table
from vlp_jax.imagetext.tasks import BOTH, PairTask, Selection, View
from vlp_jax.metrics.recall import DEPTHS, candidate_ranks, chance_mean_recall, matrix_recall, recall_of_ranks
from vlp_jax.recipes.uniter.objectives import hard_rank_objective, rank_objective
from vlp_jax.recipes.uniter.recipe import UniterRecipe
from vlp_jax.recipes.uniter.settings import UniterRetrievalSettings
from vlp_jax.recipes.uniter.tasks import RankTask
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.folder import ModelCard

_PAIRS_PER_PACK = 128  # in evaluation; `examples_per_pack` counts whole groups
_MANY_PAIRS = 10_000_000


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
        self.score = "candidates/mean_recall" if settings.eval_candidates else "mean_recall"

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        hard = self.settings.hard_neg_size > 0
        return RankTask(data, View(joint=BOTH, padded=hard), self.settings.negative_size, hard)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        scorers = {name: PairScorer(self.model, one, _PAIRS_PER_PACK) for name, one in data.items()}
        if selecting and self.settings.eval_candidates:
            return lambda runner, name: _among_candidates(runner, scorers[name], self.settings.eval_candidates)
        pairs = sum(len(one.pairs.caption_images) * len(one.pairs.region_counts) for one in data.values())
        if selecting and pairs > _MANY_PAIRS:
            log.warning(f"Each evaluation will score {pairs:,} pairs. To score fewer, set config.eval_candidates=400.")
        return lambda runner, name: _among_all(runner, scorers[name])

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, re-rank a search with it, if these scores beat those of the index's own model:\n"
            f'  vlp-jax search my-index "a dog in the snow" --rerank {model}'
        )


def _among_all(runner: Runner, scorer: PairScorer) -> dict[str, float]:
    scores_NM, image_of_N = scorer.matrix(runner), scorer.data.pairs.caption_images
    chance = chance_mean_recall(image_of_N, scores_NM.shape[1])
    return matrix_recall(scores_NM, image_of_N) | {"chance_mean_recall": chance}


def _among_candidates(runner: Runner, scorer: PairScorer, count: int) -> dict[str, float]:
    """Each caption against the images that follow its own. Its own comes last, so that a tie is not a success."""
    image_of_N, images = scorer.data.pairs.caption_images, len(scorer.data.pairs.region_counts)
    count = min(count, images)
    image_NK = (image_of_N[:, None] + np.arange(count)[::-1]) % images
    scores_NK = scorer(runner, np.arange(len(image_NK)).repeat(count), image_NK.ravel()).reshape(-1, count)
    figures = recall_of_ranks(text_to_image=candidate_ranks(scores_NK, image_NK == image_of_N[:, None]))
    figures["chance_mean_recall"] = 100 * float(np.mean([min(1, k / count) for k in DEPTHS]))
    return {f"candidates/{key}": value for key, value in figures.items()}
