"""The pre-training losses of one pack."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from clu.metrics import Average

from vlp_jax.data.layout import Pack
from vlp_jax.models.parameters import Params, variables
from vlp_jax.nn.losses import cross_entropy, kl_terms, over, two_way_contrastive
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.train.recipe import Objective, Outcome, Training


def make_objective(model: TwoTowers, name: str, same_image_negatives: bool) -> Objective:
    """A variant such as mlm_blind has its base task's loss, on packs that lack the other stream."""
    losses: dict[str, Callable[[Any, Pack], Outcome]] = {
        "itm": functools.partial(_itm, same_image_negatives=same_image_negatives),
        "mlm": _mlm,
        "mrfr": _mrfr,
        "mrc": _mrc,
        "mrckl": _mrckl,
    }

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        rngs = {"dropout": training.key} if training else {}
        return losses[name.partition("_")[0]](model.bind(variables(params), rngs=rngs), pack)

    return Objective(loss)


def _itm(model: TwoTowers, pack: Pack, same_image_negatives: bool) -> Outcome:
    text_NP, image_NP = model.vectors(pack, "text"), model.vectors(pack, "regions")
    scores_NN = jnp.matmul(text_NP, image_NP.T, precision="highest") / model.config.temperature
    real_N, image_N = pack["real"], pack["image"]
    negative_NN = real_N[:, None] & real_N
    if not same_image_negatives:
        negative_NN &= image_N[:, None] != image_N
    loss_N, right_N = two_way_contrastive(scores_NN, negative_NN)
    return Outcome({"itm": over(loss_N, real_N)}, {"acc": over(right_N, real_N)})


def _mlm(model: TwoTowers, pack: Pack) -> Outcome:
    logits_MV, labels_M, real_M = model.word_logits(pack), pack["labels"], pack["scored"]["real"]
    loss_M = cross_entropy(logits_MV, labels_M)
    return Outcome({"mlm": over(loss_M, real_M)}, {"acc": over(logits_MV.argmax(-1) == labels_M, real_M)})


def _mrfr(model: TwoTowers, pack: Pack) -> Outcome:
    targets_MF = pack["regions"]["features"][pack["scored"]["slot"]].astype(jnp.float32)
    loss_M = jnp.mean((model.region_features(pack) - targets_MF) ** 2, -1)
    return Outcome({"mrfr": over(loss_M, pack["scored"]["real"])}, {})


def _mrc(model: TwoTowers, pack: Pack) -> Outcome:
    logits_MC, real_M = model.region_logits(pack), pack["scored"]["real"]
    labels_M = _best_object(pack["class_probs"])
    loss_M = cross_entropy(logits_MC, labels_M)
    return Outcome({"mrc": over(loss_M, real_M)}, {"acc": over(_best_object(logits_MC) == labels_M, real_M)})


def _mrckl(model: TwoTowers, pack: Pack) -> Outcome:
    logits_MC, probs_MC, real_M = model.region_logits(pack), pack["class_probs"], pack["scored"]["real"]
    kl = over(kl_terms(logits_MC, probs_MC).sum(-1), real_M)
    # The original trains on the mean over regions and classes, and validates on the mean over regions.
    per_class = Average(kl.total / logits_MC.shape[-1], kl.count)
    return Outcome({"mrckl": per_class}, {"kl": kl, "acc": over(logits_MC.argmax(-1) == probs_MC.argmax(-1), real_M)})


def _best_object(scores_MC: jax.Array) -> jax.Array:
    """Class 0 is the background."""
    return 1 + scores_MC[:, 1:].argmax(-1)
