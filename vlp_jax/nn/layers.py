"""Small layers, with PyTorch's conventions written out where Flax has other defaults."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.nn.products import dense_product


def gelu(x: jax.Array) -> jax.Array:
    """The exact form. `jax.nn.gelu` defaults to the tanh form, and builds its exact one on the slower erfc."""
    return 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "swish": jax.nn.silu,
}


def layer_norm(eps: float, dtype: DTypeLike, name: str | None = None) -> nn.LayerNorm:
    """Statistics are in float32, whatever `dtype` is."""
    return nn.LayerNorm(epsilon=eps, use_fast_variance=False, dtype=dtype, name=name)


def dense(width: int, init_std: float, dtype: DTypeLike, name: str | None = None, use_bias: bool = True) -> nn.Dense:
    """BERT's initialisation: normal weights, not truncated, and zero biases."""
    normal = nn.initializers.normal(init_std)
    return nn.Dense(width, use_bias, dtype=dtype, kernel_init=normal, dot_general=dense_product, name=name)


def torch_uniform(fan_in: int) -> Callable[..., jax.Array]:
    """PyTorch's initialisation of weights and biases: uniform within 1/sqrt(fan_in)."""

    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -(fan_in**-0.5), fan_in**-0.5)

    return uniform


def torch_dense(fan_in: int, width: int, dtype: DTypeLike, name: str | None = None, use_bias: bool = True) -> nn.Dense:
    uniform = torch_uniform(fan_in)
    return nn.Dense(
        width, use_bias, dtype, kernel_init=uniform, bias_init=uniform, dot_general=dense_product, name=name
    )


def projected(
    x_TD: jax.Array, width: int, init_std: float | None, dtype: DTypeLike, name: str, use_bias: bool = True
) -> jax.Array:
    """Through a layer with BERT's initialisation, or without `init_std` with PyTorch's."""
    if init_std is None:
        return torch_dense(x_TD.shape[-1], width, dtype, name, use_bias)(x_TD)
    return dense(width, init_std, dtype, name, use_bias)(x_TD)
