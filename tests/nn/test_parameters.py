import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.compilations import Compilations
from vlp_jax.nn.layers import dense
from vlp_jax.nn.parameters import complete, initialise


class Stack(nn.Module):
    layers: int

    @nn.compact
    def probe(self):
        x = jnp.ones((1, 13))
        for number in range(self.layers):
            x = dense(13, 0.02, jnp.float32, f"layer_{number}")(x)
        return x


def test_further_layers_are_initialised_without_further_compiling():
    complete(Stack(1), {}, seed=3)
    compilations = Compilations()
    params = complete(Stack(4), {}, seed=3)
    assert compilations.programs == 0
    jax.tree.map(np.testing.assert_array_equal, params, initialise(Stack(4), jax.random.key(3)))
