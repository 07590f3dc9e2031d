"""The network: attention picks a word piece of each caption, and a linear layer names its colour.

Shapes: T slots of a pack, E examples of a pack, D width, C colours.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from vlp_jax.data.packing import Pack

_IGNORED = -1e9  # It is finite, so that an example without tokens has finite gradients.


@dataclasses.dataclass(frozen=True)
class FirstColourConfig:
    """The network's sizes, and the names of its classes."""

    vocab_size: int
    width: int
    colours: tuple[str, ...]


class FirstColour(nn.Module):
    """Attention that must learn both to seek colours and to prefer early pieces."""

    config: FirstColourConfig

    @nn.compact
    def __call__(self, text: Pack, examples: int) -> tuple[jax.Array, jax.Array]:
        """Return each example's logits, and the position in its caption of the piece that it attends to most."""
        vectors_TD = nn.Embed(self.config.vocab_size, self.config.width, name="embeddings")(text["ids"])
        placed = jnp.concatenate([vectors_TD, text["positions"][:, None]], axis=1)
        score_T = nn.Dense(1, kernel_init=nn.initializers.zeros, name="attention")(placed)[:, 0]
        own_ET = text["segments"].ravel() == jnp.arange(1, examples + 1)[:, None]
        attention_ET = nn.softmax(jnp.where(own_ET, score_T, _IGNORED))
        logits_EC = nn.Dense(len(self.config.colours), name="output")(attention_ET @ vectors_TD)
        return logits_EC, text["positions"][attention_ET.argmax(1)]

    def probe(self) -> tuple[jax.Array, jax.Array]:
        """Run every parameter on a made-up input."""
        return self(dict.fromkeys(("ids", "positions", "segments"), jnp.ones(1, jnp.int32)), 1)
