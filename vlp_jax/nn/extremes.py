"""The largest of many scores, in the forms that XLA runs quickly on a CPU as well."""

import jax
import jax.numpy as jnp


def top_k(scores_V: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """If XLA merges a slice of the results into the operation, it sorts all scores, which is 70 times slower."""
    # One barrier around both would make JAX 0.10's compiler abort.
    values_K, places_K = map(jax.lax.optimization_barrier, jax.lax.top_k(scores_V, k))
    return values_K, places_K


def ranks_first(scores_MC: jax.Array, class_M: jax.Array) -> jax.Array:
    """Whether `argmax` would give that class. `argmax` itself is not vectorised."""
    scores_MC = jax.lax.stop_gradient(scores_MC)
    own_M1 = jnp.take_along_axis(scores_MC, class_M[:, None], 1)
    earlier_MC = jnp.arange(scores_MC.shape[1]) < class_M[:, None]
    ahead_MC = (scores_MC > own_M1) | (earlier_MC & (scores_MC == own_M1))
    return (ahead_MC.astype(jnp.float32).sum(1) == 0) & ~jnp.isnan(own_M1[:, 0])
