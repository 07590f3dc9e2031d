"""Losses per position, in float32, and the sums and counts they are reported as."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average

from vlp_jax.nn.products import product

# If texts repeat, a pack has these: the number of each caption's shared text, and a list for each image. 0 is none.
SHARED_TEXTS = ("caption_text", "image_texts")
_EXCLUDED = -1e30  # Finite, so that a row with nothing in it has a finite loss and gradient.


def over(values_M: jax.Array, real_M: jax.Array) -> Average:
    """The sum and count of the real entries. A pack with nothing to score adds zero to both."""
    return Average.from_model_output(values_M.astype(jnp.float32), mask=real_M)


def cross_entropy(logits_MC: jax.Array, labels_M: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits_MC.astype(jnp.float32), labels_M)


def floored_cross_entropy(logits_MC: jax.Array, labels_M: jax.Array) -> jax.Array:
    """CLIP4MC's, which adds 1e-8 to the probability: a hopeless row costs 18.42 and has no gradient."""
    return -jnp.logaddexp(-cross_entropy(logits_MC, labels_M), math.log(1e-8))


def smoothed_kl(logits_MC: jax.Array, labels_M: jax.Array, smoothing: float) -> jax.Array:
    """From labels that give the share `smoothing` to the other classes. With none, this is the cross-entropy."""
    own_M = cross_entropy(logits_MC, labels_M)
    if not smoothing:
        return own_M
    each = smoothing / (logits_MC.shape[-1] - 1)
    others_M = -jax.nn.log_softmax(logits_MC.astype(jnp.float32)).sum(-1) - own_M
    return (1 - smoothing) * (own_M + math.log(1 - smoothing)) + each * others_M + smoothing * math.log(each)


def kl_terms(logits_MC: jax.Array, probs_MC: jax.Array) -> jax.Array:
    """The terms q (ln q - ln p), with 0 ln 0 = 0. `probs_MC` is taken as it is, not renormalised."""
    probs_MC = probs_MC.astype(jnp.float32)
    return jax.scipy.special.xlogy(probs_MC, probs_MC) - probs_MC * jax.nn.log_softmax(logits_MC.astype(jnp.float32))


def softened_kl(student_MK: jax.Array, teacher_MK: jax.Array, temperature: float) -> jax.Array:
    """Hinton's distillation loss of each row of logits."""
    student_MK, teacher_MK = (jax.nn.log_softmax(x.astype(jnp.float32) / temperature) for x in (student_MK, teacher_MK))
    return temperature**2 * jnp.sum(jnp.exp(teacher_MK) * (teacher_MK - student_MK), -1)


def excluding(scores: jax.Array, allowed: jax.Array) -> jax.Array:
    """Scores that a softmax gives no weight to where they are not allowed."""
    return jnp.where(allowed, scores, _EXCLUDED)


def has_equal_caption(labels: Mapping[str, jax.Array], own_B: jax.Array, pairs: int) -> tuple[jax.Array, jax.Array]:
    """Return where an image has a caption's shared text, for some pairs of a step against all its `pairs`.

    `labels` are those of the stacked packs. The first result has a row for each pair's caption and a column for each
    image, and the second a row for each pair's image and a column for each caption.
    """
    if "caption_text" not in labels:
        nowhere_BC = jnp.zeros((len(own_B), pairs), bool)
        return nowhere_BC, nowhere_BC
    text_C = labels["caption_text"].reshape(pairs)
    texts_CW = labels["image_texts"].reshape(pairs, -1)
    text_C = jnp.where(text_C > 0, text_C, -1)  # so that it never meets the padding of a list
    return (text_C[own_B, None, None] == texts_CW).any(2), (texts_CW[own_B, None] == text_C[:, None]).any(2)


def contrastive(scores_NK: jax.Array, own_N: jax.Array, negative_NK: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's loss against its negatives, and whether its own column ranks first among them."""
    scores_NK = excluding(scores_NK, negative_NK | (own_N[:, None] == jnp.arange(scores_NK.shape[1])))
    return cross_entropy(scores_NK, own_N), scores_NK.argmax(1) == own_N


_BETA, _ITERATIONS = 0.5, 50
_PADDING = 1e4  # in a denominator that would be zero


def cosine_cost(words_NTD: jax.Array, regions_NRD: jax.Array, real_NTR: jax.Array) -> jax.Array:
    def unit(x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-10))

    cosine_NTR = product("ntd,nrd->ntr", unit(words_NTD), unit(regions_NRD), words_NTD.dtype, exact=True)
    return jnp.where(real_NTR, 1 - cosine_NTR, 0)


def transport_plan(cost_NTR: jax.Array, real_NTR: jax.Array) -> jax.Array:
    """By the inexact proximal point method (IPOT; Xie et al., 2019), between uniform masses. It has no gradient."""
    word_NT1, region_N1R = real_NTR.any(2, keepdims=True), real_NTR.any(1, keepdims=True)
    words_N11, regions_N11 = jnp.maximum(word_NT1.sum(1, keepdims=True), 1), region_N1R.sum(2, keepdims=True)
    kernel_NTR = jnp.where(real_NTR, jnp.exp(-jax.lax.stop_gradient(cost_NTR) / _BETA), 0)

    def improve(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        plan_NTR, sigma_NT1 = state
        plan_NTR *= kernel_NTR
        delta_N1R = 1 / (regions_N11 * jnp.sum(plan_NTR * sigma_NT1, 1, keepdims=True) + _PADDING * ~region_N1R)
        sigma_NT1 = 1 / (words_N11 * jnp.sum(plan_NTR * delta_N1R, 2, keepdims=True) + _PADDING * ~word_NT1)
        return sigma_NT1 * plan_NTR * delta_N1R, sigma_NT1

    start = (jnp.ones_like(kernel_NTR), jnp.zeros_like(kernel_NTR[..., :1]) + word_NT1 / words_N11)
    return jax.lax.fori_loop(0, _ITERATIONS, improve, start)[0]


def transport_distance(words_NTD: jax.Array, regions_NRD: jax.Array, real_NTR: jax.Array) -> jax.Array:
    cost_NTR = cosine_cost(words_NTD, regions_NRD, real_NTR)
    return jnp.sum(cost_NTR * transport_plan(cost_NTR, real_NTR), (1, 2))
