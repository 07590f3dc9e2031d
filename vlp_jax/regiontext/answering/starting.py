"""The steps from a starting model's weights to those of a network that picks answers."""

from collections.abc import Sequence

import flax.linen as nn
import numpy as np

from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.regiontext.answering.answers import UNLISTED, is_numbered, logits_of
from vlp_jax.regiontext.answering.settings import AnswerSettings
from vlp_jax.train.starting import Start
from vlp_jax.weights.tables import Weights

_OUTPUT = "answer_head/output/"
_MEAN_GAIN = 10.0  # By so much the mean state outweighs the first token's own.
_POOLER_GAIN = 0.5  # It keeps most values where tanh is nearly linear.


def with_earlier_answers(weights: Weights, earlier: Sequence[str], answers: Sequence[str]) -> Weights:
    """Return starting weights whose last layer keeps what it knows of the `earlier` answers, in the new order.

    A new answer starts as unlikely as the rarest one. If all are new, the layer starts afresh.
    """
    gives_names = is_numbered(earlier) and len(earlier) == len(answers) and set(earlier) != set(answers)
    if f"{_OUTPUT}bias" not in weights or tuple(earlier) == tuple(answers) or gives_names:
        return weights
    old_A = logits_of(answers, earlier)
    is_kept_A = old_A != UNLISTED
    if not is_kept_A.any():
        return {path: weight for path, weight in weights.items() if not path.startswith(_OUTPUT)}
    log.info(f"The starting model knows {is_kept_A.sum():,} of the {len(answers):,} answers.")
    kernel_DA, bias_A = weights[f"{_OUTPUT}kernel"], weights[f"{_OUTPUT}bias"]
    return weights | {
        f"{_OUTPUT}kernel": kernel_DA[:, old_A] * is_kept_A,
        f"{_OUTPUT}bias": np.where(is_kept_A, bias_A[old_A], bias_A.min()),
    }


def with_pooling_block(model: nn.Module, weights: Weights, start: Start, settings: AnswerSettings) -> Weights:
    """Return weights whose last block and pooler give the mean of an example's states, if the settings ask for that.

    A head reads the first token. In the early blocks of a text encoder that token attends to little but itself, and a
    few thousand examples do not teach it otherwise. A new block attends evenly, so it only has to pass its values on.
    The head starts without a preference, so that it does not disturb the votes of any exemplars.
    """
    if not settings.pooling_block or not start.config_as(BERT):
        return weights
    trunk = model.config.trunk
    block = f"trunk/encoder/layer_{trunk.layers - 1}/"
    identity_DD = np.eye(trunk.width, dtype=np.float32)
    kept = {path: weight for path, weight in weights.items() if not path.startswith((block, "trunk/pooler/"))}
    return kept | {
        f"{block}attention/value/kernel": _MEAN_GAIN**0.5 * identity_DD,
        f"{block}attention/output/kernel": _MEAN_GAIN**0.5 * identity_DD,
        f"{block}ffn_out/kernel": np.zeros((trunk.ffn_width, trunk.width), np.float32),
        "trunk/pooler/kernel": _POOLER_GAIN * identity_DD,
        f"{_OUTPUT}kernel": np.zeros(shapes_of(model)[f"{_OUTPUT}kernel"].shape, np.float32),
    }
