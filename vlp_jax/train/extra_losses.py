"""Losses that a user adds to a recipe's objectives."""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from vlp_jax.errors import UserError, closest
from vlp_jax.nn.losses import over
from vlp_jax.train.recipe import Outcome
from vlp_jax.train.settings import ExtraLoss


@dataclasses.dataclass(frozen=True)
class Forward:
    """What the function of an extra loss is given, for one pack."""

    outputs: Mapping[str, jax.Array]  # a row for each thing that the objective scores
    real: jax.Array  # which rows are not padding
    params: Mapping[str, jax.Array]  # by path
    step: jax.Array  # from 1


class _Outputs(dict[str, jax.Array]):
    def __init__(self, outputs: Mapping[str, jax.Array], asker: str) -> None:
        super().__init__((name, jax.tree.map(_widened, rows)) for name, rows in outputs.items() if name != "real")
        self._asker = asker

    def __missing__(self, name: str) -> jax.Array:
        raise UserError(
            f"{self._asker} reads outputs[{name!r}], and that objective has only {', '.join(self)}. "
            "Read one of those, or name the objectives that the loss is for in its `objectives`."
        )


def _widened(rows: jax.Array) -> jax.Array:
    return rows.astype(jnp.float32) if jnp.issubdtype(rows.dtype, jnp.floating) else rows


def check_objectives(losses: Mapping[str, ExtraLoss], objectives: Collection[str]) -> None:
    for name, loss in losses.items():
        for unknown in (one for one in loss.objectives if one not in objectives):
            raise UserError(
                f"config.extra_losses.{name}.objectives names {unknown}, which this run does not train. "
                + closest(unknown, objectives)
            )


@dataclasses.dataclass(frozen=True)
class ExtraLosses:
    """Those of `losses` that are for one objective. Each is a weighted term, and a metric without its weight."""

    objective: str = ""
    losses: Mapping[str, ExtraLoss] = dataclasses.field(default_factory=dict)

    def added(self, outcome: Outcome, params: Mapping[str, jax.Array], step: jax.Array) -> Outcome:
        terms, metrics, outputs = dict(outcome.terms), dict(outcome.metrics), outcome.outputs or {}
        for name, loss in self.losses.items():
            if loss.objectives and self.objective not in loss.objectives:
                continue
            asker, real_N = f"config.extra_losses.{name}, in the objective {self.objective},", outputs["real"]
            if {name, f"weighted_{name}"} & {"loss", *terms, *metrics}:
                raise UserError(f"{asker} has the name of a figure that is logged already. Give it another.")
            values = loss.function(Forward(_Outputs(outputs, asker), real_N, params, step))
            if not isinstance(values, jax.Array) or values.shape not in ((), real_N.shape):
                found = f"the shape {values.shape}" if isinstance(values, jax.Array) else f"a {type(values).__name__}"
                raise UserError(
                    f"{asker} returns {found}. Return a JAX scalar, or a value for each row: {real_N.shape}."
                )
            values_N = jnp.broadcast_to(values, real_N.shape)
            metrics[name] = over(values_N, real_N)
            if loss.weight:  # Zero times a gradient that is not finite would spoil the step.
                terms[f"weighted_{name}"] = over(loss.weight * values_N, real_N)
        return Outcome(terms, metrics)
