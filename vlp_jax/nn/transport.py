"""The optimal-transport distance between an example's words and its regions, in float32."""

import jax
import jax.numpy as jnp

from vlp_jax.nn.products import product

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
