"""UNITER pre-training, as a recipe for the engine."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping

from vlp_jax.errors import UserError
from vlp_jax.imagetext.masked import masked_objective
from vlp_jax.imagetext.negatives import why_no_negatives
from vlp_jax.imagetext.recipe import preset_for
from vlp_jax.imagetext.tables import Scores, figure_table
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.imagetext.views import BOTH, Selection, View, masked_view
from vlp_jax.recipes.uniter.objectives import itm_objective, nce_objective, with_chance
from vlp_jax.recipes.uniter.recipe import UniterRecipe
from vlp_jax.recipes.uniter.settings import UniterPretrainSettings
from vlp_jax.recipes.uniter.tasks import MatchTask, NceTask
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.folder import ModelCard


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
            return MatchTask(data, View(joint=BOTH, padded=settings.itm_ot_lambda > 0), settings.itm_neg_prob)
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
