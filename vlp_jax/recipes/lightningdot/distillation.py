"""A frozen UNITER as the teacher of the two towers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from clu.metrics import Average

from vlp_jax.data.layout import Pack
from vlp_jax.errors import UserError
from vlp_jax.imagetext.cross import CrossModel
from vlp_jax.imagetext.masked import HEADS, predictions
from vlp_jax.models.parameters import Params, variables
from vlp_jax.nn.losses import over, softened_kl
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig
from vlp_jax.recipes.lightningdot.settings import Teacher
from vlp_jax.weights.tables import Weights

_PREFIX = "teacher/"


@dataclasses.dataclass(frozen=True)
class Distiller:
    teacher: CrossModel
    settings: Teacher

    @property
    def weights(self) -> Weights:
        return {_PREFIX + path: weight for path, weight in self.teacher.weights.items()}

    def variables(self, params: Params) -> dict[str, Any]:
        return variables({path.removeprefix(_PREFIX): w for path, w in params.items() if path.startswith(_PREFIX)})

    def masked_term(self, task: str, student_MK: jax.Array, params: Params, pack: Pack) -> Average:
        teacher_MK = predictions(self.teacher.module.bind(self.variables(params)), task, pack)
        temperature = self.settings.temperature
        if task == "mrfr":
            loss_M = jnp.mean((teacher_MK - student_MK) ** 2, -1) / temperature**2
        else:
            columns = student_MK.shape[-1] if self.settings.mean == "element" else 1
            loss_M = softened_kl(student_MK, teacher_MK, temperature) / columns
        return over(self.settings.weight * loss_M, pack["scored"]["real"])

    def check_outputs(self, tasks: Sequence[str], student: TwoTowerConfig) -> None:
        own = self.teacher.module.config
        sizes = {
            "mlm_head": ("word pieces", own.trunk.vocab_size, student.image.vocab_size),
            "mrc_head": ("classes", own.classes, student.classes),
        }
        for head in {HEADS[task] for task in tasks} & sizes.keys():
            what, theirs, ours = sizes[head]
            if theirs != ours:
                raise UserError(
                    f"The teacher {self.teacher.name} predicts {theirs:,} {what}, and the student {ours:,}. "
                    "Use a teacher that was trained on the same kind of data, or leave that task out."
                )
