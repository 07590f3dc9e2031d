"""Losses per position, in float32, and the sums and counts that they are reported as."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from clu.metrics import Average

from vlp_jax.nn.products import product

# If texts repeat, a pack has these: the number of each caption's shared text, and a list for each image. 0 is none.
SHARED_TEXTS = ("caption_text", "image_texts")
_EXCLUDED = -1e30  # Finite, so that a row with nothing in it has a finite loss and gradient.
_IPOT_BETA = 0.5
_IPOT_ITERATIONS = 50
_IPOT_PADDING = 1e4  # in a denominator that would be zero


def masked_average(values_M: jax.Array, real_M: jax.Array) -> Average:
    """Return the sum and count of the real entries. A pack with nothing to score adds zero to both."""
    return Average.from_model_output(values_M.astype(jnp.float32), mask=real_M)


def mask_scores(scores: jax.Array, allowed: jax.Array) -> jax.Array:
    """Lower the scores that are not allowed so far that a softmax gives them no weight."""
    return jnp.where(allowed, scores, _EXCLUDED)


def ranks_first(scores_MC: jax.Array, class_M: jax.Array) -> jax.Array:
    """Return whether `argmax` would give each row's class. On a CPU, `argmax` itself is not vectorised."""
    scores_MC = jax.lax.stop_gradient(scores_MC)
    score_M1 = jnp.take_along_axis(scores_MC, class_M[:, None], 1)
    earlier_MC = jnp.arange(scores_MC.shape[1]) < class_M[:, None]
    ahead_MC = (scores_MC > score_M1) | (earlier_MC & (scores_MC == score_M1))
    return (ahead_MC.astype(jnp.float32).sum(1) == 0) & ~jnp.isnan(score_M1[:, 0])


def cross_entropy(logits_MC: jax.Array, labels_M: jax.Array) -> jax.Array:
    import optax  # At the top of the file, it would delay every search.

    return optax.softmax_cross_entropy_with_integer_labels(logits_MC.astype(jnp.float32), labels_M)


def smoothed_kl(logits_MC: jax.Array, labels_M: jax.Array, smoothing: float) -> jax.Array:
    """Return the KL divergence from labels that give the share `smoothing` to the other classes."""
    nll_M = cross_entropy(logits_MC, labels_M)
    if not smoothing:
        return nll_M
    share = smoothing / (logits_MC.shape[-1] - 1)
    others_nll_M = -jax.nn.log_softmax(logits_MC.astype(jnp.float32)).sum(-1) - nll_M
    return (1 - smoothing) * (nll_M + math.log(1 - smoothing)) + share * others_nll_M + smoothing * math.log(share)


def kl_terms(logits_MC: jax.Array, probs_MC: jax.Array) -> jax.Array:
    """Return the terms q (ln q - ln p) of the KL divergence, with 0 ln 0 = 0. `probs_MC` is not renormalised."""
    probs_MC = probs_MC.astype(jnp.float32)
    return jax.scipy.special.xlogy(probs_MC, probs_MC) - probs_MC * jax.nn.log_softmax(logits_MC.astype(jnp.float32))


def softened_kl(student_MK: jax.Array, teacher_MK: jax.Array, temperature: float) -> jax.Array:
    """Return Hinton's distillation loss of each row of logits."""
    student_MK = jax.nn.log_softmax(student_MK.astype(jnp.float32) / temperature)
    teacher_MK = jax.nn.log_softmax(teacher_MK.astype(jnp.float32) / temperature)
    return temperature**2 * jnp.sum(jnp.exp(teacher_MK) * (teacher_MK - student_MK), -1)


def contrastive(scores_NK: jax.Array, positive_N: jax.Array, negative_NK: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return each row's loss against its negatives, and whether its positive column ranks first among them."""
    scores_NK = mask_scores(scores_NK, negative_NK | (positive_N[:, None] == jnp.arange(scores_NK.shape[1])))
    return cross_entropy(scores_NK, positive_N), scores_NK.argmax(1) == positive_N


def has_equal_caption(labels: Mapping[str, jax.Array], pair_B: jax.Array, pairs: int) -> tuple[jax.Array, jax.Array]:
    """Return where an image has a caption's shared text, for the pairs `pair_B` of a step against all its `pairs`.

    `labels` are those of the stacked packs. The first result has a row for each pair's caption and a column for each
    image, and the second a row for each pair's image and a column for each caption.
    """
    if "caption_text" not in labels:
        nowhere_BC = jnp.zeros((len(pair_B), pairs), bool)
        return nowhere_BC, nowhere_BC
    text_C = labels["caption_text"].reshape(pairs)
    texts_CW = labels["image_texts"].reshape(pairs, -1)
    return has_text(texts_CW, text_C[pair_B]).T, has_text(texts_CW[pair_B], text_C)


def has_text(image_texts_IW: jax.Array, caption_text_T: jax.Array) -> jax.Array:
    """Return, for each of I images and T captions, whether the caption's shared text is among the image's."""
    return (caption_text_T > 0) & (image_texts_IW[:, None] == caption_text_T[:, None]).any(2)


def transport_distance(words_NTD: jax.Array, regions_NRD: jax.Array, real_NTR: jax.Array) -> jax.Array:
    """Return the optimal-transport distance between each example's words and its regions."""
    cost_NTR = cosine_cost(words_NTD, regions_NRD, real_NTR)
    return jnp.sum(cost_NTR * transport_plan(cost_NTR, real_NTR), (1, 2))


def cosine_cost(words_NTD: jax.Array, regions_NRD: jax.Array, real_NTR: jax.Array) -> jax.Array:
    """Return one minus the cosine of each word and region, and zero at padding."""

    def unit(x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-10))

    cosine_NTR = product("ntd,nrd->ntr", unit(words_NTD), unit(regions_NRD), words_NTD.dtype, exact=True)
    return jnp.where(real_NTR, 1 - cosine_NTR, 0)


def transport_plan(cost_NTR: jax.Array, real_NTR: jax.Array) -> jax.Array:
    """Return the cheapest way to move a uniform mass on the words to a uniform mass on the regions.

    It is found by the inexact proximal point method (IPOT; Xie et al., 2019), and has no gradient.
    """
    is_word_NT1 = real_NTR.any(2, keepdims=True)
    is_region_N1R = real_NTR.any(1, keepdims=True)
    words_N11 = jnp.maximum(is_word_NT1.sum(1, keepdims=True), 1)
    regions_N11 = is_region_N1R.sum(2, keepdims=True)
    kernel_NTR = jnp.where(real_NTR, jnp.exp(-jax.lax.stop_gradient(cost_NTR) / _IPOT_BETA), 0)

    def improve(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        plan_NTR, sigma_NT1 = state
        plan_NTR *= kernel_NTR
        delta_N1R = 1 / (regions_N11 * jnp.sum(plan_NTR * sigma_NT1, 1, keepdims=True) + _IPOT_PADDING * ~is_region_N1R)
        sigma_NT1 = 1 / (words_N11 * jnp.sum(plan_NTR * delta_N1R, 2, keepdims=True) + _IPOT_PADDING * ~is_word_NT1)
        return sigma_NT1 * plan_NTR * delta_N1R, sigma_NT1

    start = (jnp.ones_like(kernel_NTR), jnp.zeros_like(kernel_NTR[..., :1]) + is_word_NT1 / words_N11)
    return jax.lax.fori_loop(0, _IPOT_ITERATIONS, improve, start)[0]
