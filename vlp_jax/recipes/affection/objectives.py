"""The loss: each head's, and that of finding the idiom among the candidates."""

import jax
import jax.numpy as jnp
import optax

from vlp_jax.data.layout import Pack
from vlp_jax.nn.losses import cross_entropy, over
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.affection.model import LATENT, Affection, AffectionConfig, Prediction
from vlp_jax.train.recipe import Objective, Outcome, Training, bound


def focal_loss(logits_NC: jax.Array, labels_N: jax.Array) -> jax.Array:
    one_hot_NC = jax.nn.one_hot(labels_N, logits_NC.shape[1])
    return optax.sigmoid_focal_loss(logits_NC, one_hot_NC, alpha=0.25, gamma=2.0).sum(1)


def losses(config: AffectionConfig, prediction: Prediction, pack: Pack) -> dict[str, jax.Array]:
    """Of each example, by head. It is 0 without a label."""
    weights, found = {head.name: jnp.array(head.weights) for head in config.heads}, {}
    for name, logits_NC in prediction.logits.items():
        labels_N = pack["targets"][name]["label"]
        if name == LATENT:
            loss_N = cross_entropy(logits_NC, labels_N)
        elif config.focal:
            loss_N = focal_loss(logits_NC, labels_N)
        else:
            loss_N = weights[name][labels_N] * cross_entropy(logits_NC, labels_N)
        found[name] = jnp.where(pack["targets"][name]["known"], loss_N, 0)
    return found


def outcome(
    model: Affection, params: Params, pack: Pack, training: Training | None, gumbel_KNW: jax.Array | None
) -> Outcome:
    """As in the original, every term is divided by all examples, and not by the labelled ones or their weights."""
    prediction = bound(model, params, training)(pack, gumbel_KNW)
    terms = {
        f"{name}_loss": over(loss_N, pack["width"] > 0)
        for name, loss_N in losses(model.config, prediction, pack).items()
    }
    metrics = {
        f"{name}_acc": over(prediction.logits[name].argmax(1) == target["label"], target["known"])
        for name, target in pack["targets"].items()
    }
    outputs = {"real": pack["width"] > 0}
    for name, target in pack["targets"].items():
        outputs[f"{name}_logits"] = prediction.logits[name]
        outputs[f"{name}_labels"] = jnp.where(target["known"], target["label"], -1)
    return Outcome(terms, metrics, outputs)


def objective(model: Affection) -> Objective:
    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        pairs = len(pack["places"]) - 1
        noisy = training and model.config.variant.reader == "compose"
        gumbel_KNW = jax.random.gumbel(training.key, (pairs, len(pack["width"]), pairs)) if training and noisy else None
        return outcome(model, params, pack, training, gumbel_KNW)

    return Objective(loss)
