"""The originals' Adam family as an optax transformation, with freezing, rate schedules and float16's loss scale."""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from vlp_jax.errors import UserError, some
from vlp_jax.nn.parameters import Params, parts_of
from vlp_jax.train.recipe import ParameterRule
from vlp_jax.train.settings import OptimizerSettings

_LOWEST_RATE = 1e-8  # UNITER's rate in place of zero
_LARGEST_LOSS_SCALE = 2.0**24

_Pair = tuple[jax.Array, jax.Array]


class Moments(NamedTuple):
    """The optimiser's state. P counts the trainable parameters."""

    updates_P: jax.Array  # of each tensor, in the order of their sorted paths; 0 until its first gradient
    first: Params
    second: Params


def trainable_rules(rules: Mapping[str, ParameterRule], settings: OptimizerSettings) -> dict[str, ParameterRule]:
    """Return the rules of the parameters that are not frozen, and so get a gradient and optimiser state."""
    frozen = {path for path, rule in rules.items() if rule.frozen or not rule.used}
    frozen |= {path for path, rule in rules.items() if rule.layer < settings.freeze_below}
    for pattern in settings.freeze:
        matched = {*fnmatch.filter(rules, pattern), *fnmatch.filter(rules, pattern.rstrip("/") + "/*")}
        if not matched:
            raise UserError(
                f"config.optimizer.freeze: {pattern!r} matches no parameter. The parts are {some(parts_of(rules), 20)}."
            )
        frozen |= matched
    if len(frozen) == len(rules):
        raise UserError("config.optimizer.freeze and freeze_below leave nothing to train. Freeze less.")
    return {path: rule for path, rule in rules.items() if path not in frozen}


def make_optimizer(
    settings: OptimizerSettings, rules: Mapping[str, ParameterRule]
) -> optax.GradientTransformationExtraArgs:
    """Return the optimiser that `settings` name, for the parameters in `rules`.

    Its `update` takes the step's `rate` as a keyword, since the schedule also moves on over a skipped step.

    As in PyTorch before 2.0, a tensor is left alone, decay included, until its first gradient. From then on it
    moves on every step, whether or not that step's objective reaches it, unless `skip_unreached` is set.
    """
    paths = sorted(rules)
    name = settings.name
    beta1, beta2 = settings.betas
    decoupled = name in ("adamw", "bertadam")
    eps = settings.eps or (1e-6 if decoupled else 1e-8)
    tensor_P = np.unique([rules[path].fused or path for path in paths], return_inverse=True)[1]
    layer_factor_P = np.array([settings.layer_decay ** (rules[path].top - rules[path].layer) for path in paths])
    rate_factor_P = layer_factor_P * [rules[path].rate_scale for path in paths]
    weight_decay_P = np.array([settings.weight_decay * rules[path].decayed for path in paths])

    def init(params: Any) -> Moments:
        zeros = optax.tree.zeros_like
        return Moments(jnp.zeros(len(paths), jnp.int32), zeros(params), zeros(params))

    def clipping(grads: Params) -> tuple[jax.Array, jax.Array]:
        """Return the factor that clips each gradient, and its squared norm together with those fused with it."""
        squares_P = squared_norms(grads)
        clip = jnp.minimum(1, settings.clip_norm / (jnp.sqrt(squares_P.sum()) + 1e-6)) if settings.clip_norm else 1.0
        squares_P = jax.ops.segment_sum(squares_P, tensor_P, len(paths))[tensor_P]
        clip_P = jnp.full_like(squares_P, clip)
        if settings.clip_tensor_norm:
            clip_P *= jnp.minimum(1, settings.clip_tensor_norm / (clip * jnp.sqrt(squares_P) + 1e-6))
        return clip_P, squares_P

    def scalars(rate: jax.Array, updates_P: jax.Array, started_P: jax.Array, clip_P: jax.Array) -> jax.Array:
        """Return each tensor's six scalars. They are computed as vectors: a kernel for each takes long to compile."""
        debias1_P, debias2_P = (1 - beta ** jnp.maximum(updates_P, 1) for beta in (beta1, beta2))
        if name == "bertadam":
            debias1_P = debias2_P = jnp.ones_like(debias1_P)
        root_P = jnp.ones_like(debias2_P) if name == "adamax" else jnp.sqrt(debias2_P)
        rate_P = rate * rate_factor_P
        decay_P = started_P * weight_decay_P
        # Unlike optax.adamw, the originals' adamw adds eps to the uncorrected moment.
        eps_P = jnp.full_like(root_P, eps) if decoupled else eps * root_P
        return jnp.stack([rate_P * root_P / debias1_P, eps_P, decay_P, rate_P * decay_P, clip_P, started_P], axis=1)

    @functools.partial(jax.jit, static_argnames="limit")  # It is traced once for each shape.
    def of_tensor(
        grad: jax.Array, param: jax.Array, moments: _Pair, scalars_P6: jax.Array, row: jax.Array, limit: float | None
    ) -> tuple[jax.Array, _Pair]:
        """Return one tensor's change, and its new moments."""
        step_size, floor, decay, shrink, clip, started = jax.lax.dynamic_index_in_dim(scalars_P6, row, keepdims=False)
        first, second = moments
        grad = grad * clip
        if not decoupled:
            grad += decay * param
        first = beta1 * first + (1 - beta1) * grad
        if name == "adamax":
            spread = second = jnp.maximum(beta2 * second, jnp.abs(grad) + eps)
        else:
            second = beta2 * second + (1 - beta2) * grad * grad
            spread = jnp.sqrt(second) + floor
        change = -step_size * first / spread
        if name == "adamw":  # It decays the parameter that the update leaves.
            change -= shrink * (param + change)
        elif name == "bertadam":
            change -= shrink * param
        if limit:
            change = jnp.clip(param + change, -limit, limit) - param
        if settings.skip_unreached:
            return optax.tree.where(started > 0, (change, (first, second)), (0.0, moments))
        return change, (first, second)

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Params, Moments]:
        if settings.clip_value:
            grads = {path: grad.clip(-settings.clip_value, settings.clip_value) for path, grad in grads.items()}
        clip_P, squares_P = clipping(grads)
        started_P = squares_P > 0 if settings.skip_unreached else (state.updates_P > 0) | (squares_P > 0)
        updates_P = state.updates_P + started_P
        # The barrier hides each tensor's row from the compiler, which then makes one kernel for all of one shape.
        scalars_P6, rows = jax.lax.optimization_barrier(
            (scalars(extra["rate"], updates_P, started_P, clip_P), list(np.arange(len(paths), dtype=np.uint32)))
        )

        changes, first, second = {}, {}, {}
        for path, row in zip(paths, rows, strict=True):
            moments = state.first[path], state.second[path]
            changes[path], moments = of_tensor(grads[path], params[path], moments, scalars_P6, row, rules[path].limit)
            first[path], second[path] = moments
        return changes, Moments(updates_P, first, second)

    return optax.GradientTransformationExtraArgs(init, update)


def squared_norms(grads: Params) -> jax.Array:
    """Return each tensor's squared norm, in the order of their sorted paths."""
    return jnp.stack([jnp.sum(grads[path] * grads[path]) for path in sorted(grads)])


def make_schedule(settings: OptimizerSettings, steps: int) -> optax.Schedule:
    """Return the function that gives the learning rate of update 1, 2, ..., `steps`."""
    peak = settings.learning_rate
    warmup: Any = settings.warmup_steps if settings.warmup_fraction is None else settings.warmup_fraction * steps
    if settings.whole_warmup:
        warmup = int(warmup)
    remaining = max(1, steps - warmup)
    decays: dict[str, optax.Schedule] = {
        "linear": lambda since: peak * (remaining - since) / remaining,
        "cosine": optax.cosine_decay_schedule(peak, remaining),
        "whole_cosine": lambda since: peak * (1 + jnp.cos(jnp.pi * (since + warmup) / steps)) / 2,
        "invsqrt": lambda since: peak * jnp.sqrt(max(1, warmup) / jnp.maximum(1, since + warmup)),
        "constant": optax.constant_schedule(peak),
    }
    joined = optax.join_schedules([lambda step: peak * step / max(1, warmup), decays[settings.decay]], [warmup])

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        if settings.count_from_zero:  # As the schedules of transformers do, which have no floor either.
            return jnp.asarray(joined(step - 1), jnp.float32)
        rate = jnp.asarray(joined(step), jnp.float32)
        return jnp.where(rate > 0, rate, _LOWEST_RATE)

    return schedule


class LossScale(NamedTuple):
    """The dynamic factor on the loss, which keeps float16 gradients from underflowing."""

    value: jax.Array
    finite_steps: jax.Array  # since the value last changed

    def after(self, finite: jax.Array, growth_interval: int) -> "LossScale":
        """Return the next step's scale: half after an overflow, and double after `growth_interval` finite steps."""
        steps = jnp.where(finite, self.finite_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(steps >= growth_interval, 2.0, 1.0), 0.5)
        return LossScale(jnp.clip(self.value * factor, 1.0, _LARGEST_LOSS_SCALE), steps % growth_interval)
