"""The losses of a network that picks answers. N counts questions, and A answers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from vlp_jax.data.packing import Pack
from vlp_jax.nn.answering import AnswerLoss
from vlp_jax.nn.losses import kl_terms, masked_average
from vlp_jax.nn.parameters import Params
from vlp_jax.train.recipe import Objective, Outcome, Training, bound


def answer_objective(model: nn.Module, kind: AnswerLoss) -> Objective:
    """Return the objective of a model that has the method `answer_logits`."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        logits_NA = bound(model, params, training).answer_logits(pack)
        scores_NA, real_N = pack["answers"]["scores"], pack["answers"]["real"]
        earned_N = jnp.take_along_axis(scores_NA, logits_NA.argmax(1, keepdims=True), 1)[:, 0]
        return Outcome(
            terms={kind: masked_average(answer_losses(logits_NA, scores_NA, kind), real_N)},
            metrics={"acc": masked_average(100 * earned_N, real_N)},
            outputs={"logits": logits_NA, "labels": scores_NA, "real": real_N},
        )

    return Objective(loss)


def answer_losses(logits_NA: jax.Array, scores_NA: jax.Array, kind: AnswerLoss) -> jax.Array:
    """Return each question's loss. Except with "bce", it is 0 if the model lacks all the right answers."""
    if kind == "bce":
        return optax.sigmoid_binary_cross_entropy(logits_NA, scores_NA).sum(1)
    if kind == "kl":  # Oscar's, in which a question counts by the sum of its scores.
        return kl_terms(logits_NA, scores_NA).sum(1)
    total_N1 = scores_NA.sum(1, keepdims=True)
    return optax.softmax_cross_entropy(logits_NA, scores_NA / jnp.where(total_N1 > 0, total_N1, 1))
