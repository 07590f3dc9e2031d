"""The arithmetic that a training step needs, and the most that this device does in a second."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.data.streams import PackPlan
from vlp_jax.models.bert import BertConfig


def needed_flops(model: Any, objective: str, plan: PackPlan) -> float:
    """Of the matrix products that real tokens need, forward and backward, for a model config of either kind."""
    drawn, examples = plan.drawn, plan.examples
    scored = int(drawn["scored"].sum()) if "scored" in drawn else 0
    if "joint" in plan.starts:  # Optimal transport reads every state.
        trunk, on_first = model.trunk, model.trunk.width**2
        products = _encoder_products(trunk, drawn["joint"], scored or drawn["joint"].sum())
    else:
        trunk, on_first = model.image, 4 * model.image.width * (model.image.width + model.project_dim)
        words, regions = (scored, 0) if objective == "mlm" else (0, scored)
        products = _encoder_products(model.text, drawn["text"], words or examples)
        products += _encoder_products(model.image, drawn["regions"], regions or examples)
    outputs = {"mlm": trunk.vocab_size, "mrfr": model.feature_width, "mrckl": model.classes}
    products += scored * trunk.width * (trunk.width + outputs[objective]) if scored else examples * on_first
    return (
        6 * products + 4 * float(drawn["region_count"].sum()) * model.feature_width * trunk.width
    )  # No gradient to features.


def _encoder_products(encoder: BertConfig, lengths: np.ndarray, read: int) -> float:
    """Multiply-adds. The last layer needs keys and values everywhere, and the rest only where it is read."""
    width, whole, lengths = encoder.width, encoder.layers - 1, lengths.astype(float)
    keys_and_values = encoder.layers * lengths.sum() * 2 * width**2
    dense = (whole * lengths.sum() + read) * (2 * width**2 + 2 * width * encoder.ffn_width)
    return keys_and_values + dense + (whole * (lengths**2).sum() + read * lengths.mean()) * 2 * width


def matmul_flops(dtype: np.dtype) -> float:
    """The best rate of a large matrix product."""
    size = 4096 if jax.default_backend() == "cpu" else 8192
    matrix, product = jnp.ones((size, size), dtype), jax.jit(jnp.matmul)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
