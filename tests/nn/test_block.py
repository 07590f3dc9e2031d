import flax.linen as nn
import jax
import jax.numpy as jnp

from vlp_jax.nn.block import Block


class Stack(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, x_TD):
        for number in range(self.layers):
            x_TD = Block(2, 12, "gelu", 1e-5, dropout=0.1, name=f"layer_{number}")(x_TD, jnp.ones((1, 1, 1), bool))
        return x_TD.sum()


def test_a_deeper_stack_lowers_no_more_products():
    def products(layers):
        x_TD, model = jnp.ones((5, 8)), Stack(layers)
        params = jax.eval_shape(model.init, jax.random.key(0), x_TD)
        gradient = jax.grad(lambda params, x: model.apply(params, x, rngs={"dropout": jax.random.key(1)}), (0, 1))
        return jax.jit(gradient).lower(params, x_TD).as_text().count("stablehlo.dot_general")

    assert 0 < products(2) == products(6)
