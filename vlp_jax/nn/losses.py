"""Losses per position, in float32, and the sums and counts they are reported as."""

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average

_EXCLUDED = -1e30  # Finite, so that a row with nothing in it has a finite loss and gradient.


def over(values_M: jax.Array, real_M: jax.Array) -> Average:
    """The sum and count of the real entries. A pack with nothing to score adds zero to both."""
    return Average.from_model_output(values_M.astype(jnp.float32), mask=real_M)


def cross_entropy(logits_MC: jax.Array, labels_M: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits_MC.astype(jnp.float32), labels_M)


def kl_terms(logits_MC: jax.Array, probs_MC: jax.Array) -> jax.Array:
    """The terms q (ln q - ln p), with 0 ln 0 = 0. `probs_MC` is taken as it is, not renormalised."""
    probs_MC = probs_MC.astype(jnp.float32)
    return jax.scipy.special.xlogy(probs_MC, probs_MC) - probs_MC * jax.nn.log_softmax(logits_MC.astype(jnp.float32))


def two_way_contrastive(scores_NN: jax.Array, negative_NN: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each pair's loss and whether it ranks first, averaged over both directions. Pairs lie on the diagonal."""
    own_N = jnp.arange(len(scores_NN))
    scores_NN = jnp.where(negative_NN | (own_N[:, None] == own_N), scores_NN, _EXCLUDED)
    loss_N = (cross_entropy(scores_NN, own_N) + cross_entropy(scores_NN.T, own_N)) / 2
    first_2N = jnp.stack([scores_NN.argmax(1), scores_NN.argmax(0)]) == own_N
    return loss_N, first_2N.mean(0)
