"""The losses of captioning and of retrieval, for one pack."""

import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vlp_jax.data.layout import Pack
from vlp_jax.nn.extremes import ranks_first
from vlp_jax.nn.losses import cross_entropy, over, smoothed_kl
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.oscar.model import Oscar
from vlp_jax.train.recipe import Objective, Outcome, Training, bound


def caption_objective(model: Oscar, smoothing: float, drop_ratio: float, drop_after: int) -> Objective:
    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        oscar, real_M = bound(model, params, training), pack["scored"]["real"]
        logits_MV = oscar.word_logits(oscar.caption_states(pack["joint"], pack["joint"]["scored"]))
        loss_M = smoothed_kl(logits_MV, pack["labels"], smoothing)
        term = over(loss_M, real_M)
        if training and drop_ratio:
            term = _without_worst(loss_M, real_M, drop_ratio, training.step > drop_after)
        outputs = {"real": real_M, "logits": logits_MV, "labels": pack["labels"]}
        return Outcome({"caption": term}, {"acc": over(ranks_first(logits_MV, pack["labels"]), real_M)}, outputs)

    return Objective(loss)


def _without_worst(loss_M: jax.Array, real_M: jax.Array, ratio: float, active: jax.Array) -> Average:
    """The original truncates a float64 product, which float32 would round otherwise. We keep at least one."""
    counts = np.arange(len(loss_M) + 1)
    kept = jnp.asarray(np.maximum((counts * (1 - ratio)).astype(np.int32), counts > 0))[real_M.sum()]
    kept = jnp.where(active, kept, real_M.sum())
    place_M = jnp.where(real_M, jax.lax.stop_gradient(loss_M), jnp.inf).argsort().argsort()
    return Average(loss_M.sum(where=place_M < kept), kept)


def match_objective(model: Oscar) -> Objective:
    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        logits_NC = bound(model, params, training).match_logits(pack["joint"])
        match_N, real_N = pack["image"] == pack["described"], pack["real"]
        if logits_NC.shape[1] == 1:
            loss_N, guess_N = (logits_NC[:, 0] - match_N) ** 2, logits_NC[:, 0] >= 0
        else:
            loss_N, guess_N = cross_entropy(logits_NC, match_N.astype(jnp.int32)), logits_NC.argmax(1) == 1
        outputs = {"real": real_N, "logits": logits_NC, "labels": match_N.astype(jnp.int32)}
        return Outcome({"match": over(loss_N, real_N)}, {"acc": over(guess_N == match_N, real_N)}, outputs)

    return Objective(loss)


def match_scores(model: Oscar, params: Params, pack: Pack) -> jax.Array:
    """The log-odds of a match, which rank as its probabilities do but do not saturate; with one label, its logit."""
    logits_NC = bound(model, params, None).match_logits(pack["joint"])
    return logits_NC[:, 0] if logits_NC.shape[1] == 1 else logits_NC[:, 1] - logits_NC[:, 0]
