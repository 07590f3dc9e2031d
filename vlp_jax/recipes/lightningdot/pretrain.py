"""LightningDOT pre-training, as a recipe for the engine."""

import dataclasses
from collections.abc import Callable, Mapping

from vlp_jax.errors import UserError
from vlp_jax.imagetext.masked import HEADS, base_task, masked_objective
from vlp_jax.imagetext.recipe import preset_for
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.imagetext.views import BOTH, Selection, View, masked_view
from vlp_jax.recipes.lightningdot.matching import Matching
from vlp_jax.recipes.lightningdot.recipe import TwoTowerRecipe
from vlp_jax.recipes.lightningdot.settings import PretrainSettings
from vlp_jax.recipes.lightningdot.tasks import ContrastTask
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.folder import ModelCard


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
