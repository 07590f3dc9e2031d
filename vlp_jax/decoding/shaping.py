"""From a model's logits to the distribution that a token is chosen from."""

import dataclasses

import jax
import jax.numpy as jnp

from vlp_jax.nn.extremes import top_k
from vlp_jax.nn.losses import excluding


@dataclasses.dataclass(frozen=True)
class Shaping:
    """Applied in this order. The defaults change nothing."""

    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0

    def log_probs(
        self, logits_V: jax.Array, ids_G: jax.Array, length: jax.Array, spared: jax.Array | None = None
    ) -> jax.Array:
        """After the first `length` of `ids_G`. Leading axes broadcast. Top-k and top-p never remove the id `spared`."""
        # Fused with the softmax, the product that makes the logits is three to five times slower on a CPU.
        logits_V = jax.lax.optimization_barrier(logits_V.astype(jnp.float32))
        if self.repetition_penalty != 1:
            seen_G = jnp.where(jnp.arange(ids_G.shape[-1]) < length, ids_G, ids_G[..., :1])
            own_G = jnp.take_along_axis(logits_V, seen_G, -1)
            own_G = jnp.where(own_G < 0, own_G * self.repetition_penalty, own_G / self.repetition_penalty)
            logits_V = jnp.put_along_axis(logits_V, seen_G, own_G, -1, inplace=False)
        logits_V = logits_V / self.temperature
        if self.top_k or self.top_p < 1:
            kept_V = self.kept(jax.lax.stop_gradient(logits_V))
            if spared is not None:
                kept_V |= jnp.arange(logits_V.shape[-1]) == spared[..., None]
            logits_V = excluding(logits_V, kept_V)
        return jax.nn.log_softmax(logits_V)

    def kept(self, logits_V: jax.Array) -> jax.Array:
        """The k likeliest tokens, and of those each one that has at most `top_p` of their mass above it."""
        size = logits_V.shape[-1]
        best_K = top_k(logits_V, min(size, self.top_k or size))[0]
        probs_K = jax.nn.softmax(best_K)
        within_K = (self.top_p == 1) | (probs_K.cumsum(-1) - probs_K <= self.top_p)
        return logits_V >= jnp.min(best_K, -1, keepdims=True, where=within_K, initial=jnp.inf)
