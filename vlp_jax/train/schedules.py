"""Learning-rate schedules."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from vlp_jax.train.settings import OptimizerSettings

_FLOOR = 1e-8  # UNITER's rate in place of zero


def make_schedule(settings: OptimizerSettings, steps: int) -> optax.Schedule:
    """The rate of update 1, 2, ..., `steps`."""
    peak, share = settings.learning_rate, settings.warmup_fraction
    warmup: Any = settings.warmup_steps if share is None else share * steps
    warmup = int(warmup) if settings.whole_warmup else warmup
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
        return jnp.where(rate > 0, rate, _FLOOR)

    return schedule
