"""The losses that a user adds to a recipe's objectives, with `config.extra_losses`."""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from vlp_jax.errors import UserError, closest
from vlp_jax.nn.losses import masked_average
from vlp_jax.train.recipe import Outcome
from vlp_jax.train.settings import ExtraLoss


@dataclasses.dataclass(frozen=True)
class Forward:
    """What the function of an extra loss is given, for one pack."""

    outputs: Mapping[str, jax.Array]  # a row for each thing that the objective scores
    real: jax.Array  # which rows are not padding
    params: Mapping[str, jax.Array]  # by path
    step: jax.Array  # from 1


@dataclasses.dataclass(frozen=True)
class ExtraLosses:
    """The extra losses, as they apply to one objective."""

    objective: str = ""
    losses: Mapping[str, ExtraLoss] = dataclasses.field(default_factory=dict)

    def add_to(self, outcome: Outcome, params: Mapping[str, jax.Array], step: jax.Array) -> Outcome:
        """Return `outcome` with each loss as a weighted term, and as a metric without its weight."""
        terms, metrics = dict(outcome.terms), dict(outcome.metrics)
        outputs = outcome.outputs or {}
        for name, loss in self.losses.items():
            if loss.objectives and self.objective not in loss.objectives:
                continue
            where = f"config.extra_losses.{name}, in the objective {self.objective},"
            real_N = outputs["real"]
            if {name, f"weighted_{name}"} & {"loss", *terms, *metrics}:
                raise UserError(f"{where} has the name of a figure that is logged already. Give it another.")
            values = loss.function(Forward(_Outputs(outputs, where), real_N, params, step))
            if not isinstance(values, jax.Array) or values.shape not in ((), real_N.shape):
                result = f"the shape {values.shape}" if isinstance(values, jax.Array) else f"a {type(values).__name__}"
                raise UserError(
                    f"{where} returns {result}. Return a JAX scalar, or a value for each row: {real_N.shape}."
                )
            values_N = jnp.broadcast_to(values, real_N.shape)
            metrics[name] = masked_average(values_N, real_N)
            if loss.weight:  # Zero times a gradient that is not finite would spoil the step.
                terms[f"weighted_{name}"] = masked_average(loss.weight * values_N, real_N)
        return Outcome(terms, metrics)


def check_objectives(losses: Mapping[str, ExtraLoss], objectives: Collection[str]) -> None:
    """Refuse an extra loss for an objective that the run does not train."""
    for name, loss in losses.items():
        for objective in loss.objectives:
            if objective not in objectives:
                raise UserError(
                    f"config.extra_losses.{name}.objectives names {objective}, which this run does not train. "
                    + closest(objective, objectives)
                )


class _Outputs(dict[str, jax.Array]):
    """An objective's outputs in float32, with a message for a name that it lacks."""

    def __init__(self, outputs: Mapping[str, jax.Array], where: str) -> None:
        super().__init__((name, jax.tree.map(_widened, rows)) for name, rows in outputs.items() if name != "real")
        self._where = where

    def __missing__(self, name: str) -> jax.Array:
        raise UserError(
            f"{self._where} reads outputs[{name!r}], and that objective has only {', '.join(self)}. "
            "Read one of those, or name the objectives that the loss is for in its `objectives`."
        )


def _widened(rows: jax.Array) -> jax.Array:
    return rows.astype(jnp.float32) if jnp.issubdtype(rows.dtype, jnp.floating) else rows
