"""The loss: each head's, and that of finding the idiom among the candidates."""

import jax
import jax.numpy as jnp
import optax

from vlp_jax.data.packing import Pack
from vlp_jax.nn.losses import cross_entropy, masked_average
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.affection.model import LATENT, Affection, AffectionConfig, AffectionOutput
from vlp_jax.train.recipe import Objective, Outcome, Training, bound


def objective(model: Affection) -> Objective:
    """Return the model's objective. In training, a tree chooses its merges with Gumbel noise."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        gumbel_KNW = None
        if training and model.config.variant.reader == "compose":
            pairs = len(pack["places"]) - 1
            gumbel_KNW = jax.random.gumbel(training.key, (pairs, len(pack["width"]), pairs))
        return outcome(model, params, pack, training, gumbel_KNW)

    return Objective(loss)


def outcome(
    model: Affection, params: Params, pack: Pack, training: Training | None, gumbel_KNW: jax.Array | None
) -> Outcome:
    """Return a pack's losses and accuracies.

    As in the original, every loss is divided by all examples, and not by the labelled ones or their weights.
    """
    prediction = bound(model, params, training)(pack, gumbel_KNW)
    real_N = pack["width"] > 0
    terms = {
        f"{name}_loss": masked_average(loss_N, real_N)
        for name, loss_N in example_losses(model.config, prediction, pack).items()
    }
    metrics, outputs = {}, {"real": real_N}
    for name, target in pack["targets"].items():
        metrics[f"{name}_acc"] = masked_average(prediction.logits[name].argmax(1) == target["label"], target["known"])
        outputs[f"{name}_logits"] = prediction.logits[name]
        outputs[f"{name}_labels"] = jnp.where(target["known"], target["label"], -1)
    return Outcome(terms, metrics, outputs)


def example_losses(config: AffectionConfig, prediction: AffectionOutput, pack: Pack) -> dict[str, jax.Array]:
    """Return each example's loss, by head. It is 0 without a label."""
    weights = {head.name: jnp.array(head.weights) for head in config.heads}
    by_head = {}
    for name, logits_NC in prediction.logits.items():
        labels_N = pack["targets"][name]["label"]
        if name == LATENT:
            loss_N = cross_entropy(logits_NC, labels_N)
        elif config.focal:
            loss_N = focal_loss(logits_NC, labels_N)
        else:
            loss_N = weights[name][labels_N] * cross_entropy(logits_NC, labels_N)
        by_head[name] = jnp.where(pack["targets"][name]["known"], loss_N, 0)
    return by_head


def focal_loss(logits_NC: jax.Array, labels_N: jax.Array) -> jax.Array:
    one_hot_NC = jax.nn.one_hot(labels_N, logits_NC.shape[1])
    return optax.sigmoid_focal_loss(logits_NC, one_hot_NC, alpha=0.25, gamma=2.0).sum(1)
