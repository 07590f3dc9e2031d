"""The originals' Adam family as optax transformations, with layer-wise decay and freezing."""

import fnmatch
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from vlp_jax.errors import UserError, some
from vlp_jax.models.parameters import Params, parts_of
from vlp_jax.train.recipe import Role
from vlp_jax.train.settings import OptimizerSettings


class Moments(NamedTuple):
    count: jax.Array  # updates of this tensor; 0 until its first gradient
    first: jax.Array
    second: jax.Array


def trainable_roles(roles: Mapping[str, Role], settings: OptimizerSettings) -> dict[str, Role]:
    """The parameters that get a gradient and optimiser state."""
    frozen = {path for path, role in roles.items() if not role.used or role.layer < settings.freeze_below}
    for pattern in settings.freeze:
        matched = {*fnmatch.filter(roles, pattern), *fnmatch.filter(roles, pattern.rstrip("/") + "/*")}
        if not matched:
            raise UserError(
                f"config.optimizer.freeze: {pattern!r} matches no parameter. The parts are {some(parts_of(roles), 20)}."
            )
        frozen |= matched
    if len(frozen) == len(roles):
        raise UserError("config.optimizer.freeze and freeze_below leave nothing to train. Freeze less.")
    return {path: role for path, role in roles.items() if path not in frozen}


def make_optimizer(settings: OptimizerSettings, roles: Mapping[str, Role]) -> optax.GradientTransformationExtraArgs:
    """`update` takes the step's `rate` as a keyword, since the schedule also moves on over a skipped step.

    As in PyTorch before 2.0, a tensor is left alone, decay included, until its first gradient. From then on it
    moves on every step, whether or not that step's objective reaches it.
    """

    def init(params: Any) -> dict[str, Moments]:
        return {path: Moments(jnp.int32(0), jnp.zeros_like(p), jnp.zeros_like(p)) for path, p in params.items()}

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Params, dict[str, Moments]]:
        squares = {path: jnp.sum(grad * grad) for path, grad in grads.items()}
        norm = jnp.sqrt(sum(squares.values()))
        clip = jnp.minimum(1, settings.clip_norm / (norm + 1e-6)) if settings.clip_norm else 1.0
        updates, moments = {}, {}
        for path, role in roles.items():
            rate = extra["rate"] * settings.layer_decay ** (role.top - role.layer)
            started = (state[path].count > 0) | (squares[path] > 0)
            decay = jnp.where(started, settings.weight_decay, 0.0) if role.decayed else 0.0
            updates[path], moments[path] = _adam(
                settings, grads[path] * clip, state[path], params[path], rate, decay, started
            )
        return updates, moments

    return optax.GradientTransformationExtraArgs(init, update)


def _adam(
    settings: OptimizerSettings,
    grad: jax.Array,
    moments: Moments,
    param: jax.Array,
    rate: jax.Array,
    decay: jax.Array | float,
    started: jax.Array,
) -> tuple[jax.Array, Moments]:
    (beta1, beta2), name = settings.betas, settings.name
    eps = settings.eps or (1e-6 if name == "adamw" else 1e-8)
    count = moments.count + started
    debias1, debias2 = 1 - beta1 ** jnp.maximum(count, 1), 1 - beta2 ** jnp.maximum(count, 1)
    if name != "adamw":
        grad = grad + decay * param
    first = beta1 * moments.first + (1 - beta1) * grad

    if name == "adamax":
        second = jnp.maximum(beta2 * moments.second, jnp.abs(grad) + eps)
        return -rate / debias1 * first / second, Moments(count, first, second)
    second = beta2 * moments.second + (1 - beta2) * grad * grad
    if name == "adam":
        return -rate / debias1 * first / (jnp.sqrt(second / debias2) + eps), Moments(count, first, second)
    # Not optax.adamw: eps meets the uncorrected moment, and decay acts on the parameter after its update.
    change = -rate * jnp.sqrt(debias2) / debias1 * first / (jnp.sqrt(second) + eps)
    return change - rate * decay * (param + change), Moments(count, first, second)
