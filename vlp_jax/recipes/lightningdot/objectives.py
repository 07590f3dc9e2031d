"""The masked pre-training objectives."""

from vlp_jax.data.layout import Pack
from vlp_jax.imagetext.masked import base_task, masked_outcome, predictions
from vlp_jax.models.parameters import Params
from vlp_jax.recipes.lightningdot.distillation import Distiller
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.train.recipe import Objective, Outcome, Training, bound


def masked_objective(model: TwoTowers, name: str, distiller: Distiller | None = None) -> Objective:
    task = base_task(name)

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        output_MK = predictions(bound(model, params, training), task, pack)
        outcome = masked_outcome(task, output_MK, pack)
        if distiller and training:
            outcome.terms["distillation"] = distiller.masked_term(task, output_MK, params, pack)
        return outcome

    return Objective(loss)
