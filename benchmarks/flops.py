"""The arithmetic that a training step needs, and the most that this device does in a second.

`oscar_scst` cannot exceed a `ceiling_share` of about 0.76. If a sample's forward pass costs 2, a step needs 32: 6 for
each of five samples and 2 for the greedy caption. Drawing the samples costs 10 more. Decoding also multiplies few rows
at a time, which is slow.
"""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.clip.config import ClipConfig, TowerConfig
from vlp_jax.data.posts.post import SENTIMENTS
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.affection.model import AffectionConfig
from vlp_jax.recipes.clip4mc.model import Clip4mcConfig
from vlp_jax.recipes.mabsa.model import MabsaConfig
from vlp_jax.recipes.oscar.model import BOX_COLUMNS, OscarConfig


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


def caption_flops(model: OscarConfig, plan: PackPlan) -> float:
    scored = int(plan.drawn["scored"].sum())
    products = _encoder_products(model.trunk, plan.drawn["joint"], scored) + _head_products(model.trunk, scored)
    return 6 * products + 4 * _region_products(model, plan)


def scst_flops(model: OscarConfig, plan: PackPlan, samples: int) -> float:
    """The samples once forward and once backward, and the greedy captions. Scoring the samples again is not counted."""
    trunk, steps, context = model.trunk, model.lengths.generated - 1, plan.drawn["joint"] - 1
    read, shared = plan.examples * steps, _encoder_products(trunk, context, 0)
    lane = _encoder_products(trunk, np.full_like(context, 2 * steps), read, seen=context + steps / 2 + 1)
    lane += _head_products(trunk, read)
    return 6 * (shared + samples * lane) + 2 * (shared + lane) + (4 + 2) * _region_products(model, plan)


def mabsa_flops(model: MabsaConfig, objective: str, plan: PackPlan) -> float:
    trunk, width = model.trunk, model.trunk.width
    source, fed, scored, text = (plan.drawn[name].astype(float) for name in ("encoder", "decoder", "scored", "text"))
    encoder, decoder = (
        BertConfig(trunk.vocab_size, width, stack.layers, stack.heads, stack.ffn_width)
        for stack in (trunk.encoder, trunk.decoder)
    )
    products = _encoder_products(encoder, source, int(source.sum()))
    products += _encoder_products(decoder, fed, int(scored.sum()), seen=(fed + 1) / 2)
    queries = (decoder.layers - 1) * fed + scored  # of the attention to the encoder
    products += 2 * width * (width * (decoder.layers * source + queries) + queries * source).sum()
    if objective == "ae_oe":
        products += width * (text * (2 * width + scored)).sum()
    else:
        classifiers = {"mrm": width + model.classes, "sentiment": width + len(SENTIMENTS)}
        products += width * scored.sum() * classifiers.get(objective, trunk.vocab_size)
    return float(6 * products + 4 * float(plan.drawn["regions"].sum()) * model.feature_width * width)


def clip_flops(model: Clip4mcConfig, text_lengths: np.ndarray, trained: int) -> float:
    """Forward through both towers, and backward through their last `trained` blocks. The small rest is left out."""

    def tower(sizes: TowerConfig, lengths: np.ndarray) -> float:
        whole, top = (BertConfig(0, sizes.width, n, sizes.heads, sizes.ffn_width) for n in (sizes.layers, trained))
        spared = lengths.sum() * 2 * sizes.width**2  # The last block's one query needs no keys and values projected.
        forward, backward = (_encoder_products(part, lengths, len(lengths)) - spared for part in (whole, top))
        return 2 * forward + 4 * backward

    frames, patches = len(text_lengths) * model.frames, model.grid[0] * model.grid[1]
    stem = 2 * frames * patches * 3 * model.patch**2 * model.image.width
    return stem + tower(model.image, np.full(frames, 1 + patches)) + tower(model.text, text_lengths)


def siglip_flops(model: ClipConfig, pairs: int) -> float:
    """Forward and backward through the blocks of both towers. The small rest is left out."""
    lengths = {"image": model.grid[0] * model.grid[1], "text": model.positions}
    products = 0.0
    for tower, length in lengths.items():
        sizes = model.tower(tower)
        encoder = BertConfig(0, sizes.width, sizes.layers, sizes.heads, sizes.ffn_width)
        products += _encoder_products(encoder, np.full(pairs, length), pairs * (1 if tower == "text" else length))
    return 6 * (products - pairs * model.positions * 2 * model.text.width**2)  # as in `clip_flops`


def affection_flops(model: AffectionConfig, plan: PackPlan) -> float:
    """Of the encoder. The heads add under a thousandth."""
    return 6 * sum(_encoder_products(model.trunk, plan.drawn[view], plan.drawn["pieces"].sum()) for view in model.views)


def _head_products(encoder: BertConfig, read: int) -> float:
    return read * encoder.width * (encoder.width + encoder.vocab_size)


def _region_products(model: OscarConfig, plan: PackPlan) -> float:
    return float(plan.drawn["region_count"].sum()) * (model.feature_width + BOX_COLUMNS) * model.trunk.width


def _encoder_products(encoder: BertConfig, lengths: np.ndarray, read: int, seen: np.ndarray | None = None) -> float:
    """Multiply-adds. The last layer needs keys and values everywhere, and the rest only where it is read.

    `seen` is the mean number of keys of a sequence's tokens, if that is not its length.
    """
    width, whole, lengths = encoder.width, encoder.layers - 1, lengths.astype(float)
    seen = lengths if seen is None else seen
    keys_and_values = encoder.layers * lengths.sum() * 2 * width**2
    dense = (whole * lengths.sum() + read) * (2 * width**2 + 2 * width * encoder.ffn_width)
    return keys_and_values + dense + (whole * (lengths * seen).sum() + read * seen.mean()) * 2 * width


def matmul_flops(dtype: np.dtype, compiler_options: dict[str, Any]) -> float:
    """Return the best rate of a large product of random matrices. A GPU is quicker on constant ones."""
    size, queued = (4096, 1) if jax.default_backend() == "cpu" else (8192, 10)
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
    product, times = jax.jit(jnp.matmul, compiler_options=compiler_options).lower(matrix, matrix).compile(), []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(queued):
            result = product(matrix, matrix)
        result.block_until_ready()
        times.append((time.perf_counter() - began) / queued)
    return 2 * size**3 / min(times)
