"""UNITER's own losses: image-text matching, the contrast of masked regions, and ranking.

N counts a pack's examples, M its masked regions, K their keys, G its groups, and S a group's pairs, the true one first.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from vlp_jax.backbones.uniter.model import UniterWithHeads
from vlp_jax.data.packing import Pack
from vlp_jax.nn.losses import cross_entropy, kl_terms, mask_scores, masked_average, transport_distance
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.products import product
from vlp_jax.regiontext.cross import paired_rows, region_slots, token_slots
from vlp_jax.regiontext.objectives import classification_outcome, match_labels
from vlp_jax.train.recipe import Objective, Outcome, Training, bound


def itm_objective(model: UniterWithHeads, ot_weight: float, ot_pos_only: bool) -> Objective:
    """Return image-text matching, with a term that aligns words and regions by optimal transport."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        uniter = bound(model, params, training)
        first_N, real_N, label_N = pack["joint"]["first"], pack["real"], match_labels(pack)
        states_TD = uniter.trunk.encode(pack["joint"], None if ot_weight else first_N)
        logits_N2 = uniter.match_logits(states_TD[first_N] if ot_weight else states_TD)
        if model.config.shortcut:
            logits_N2 = logits_N2.at[:, 1].add(uniter.shortcut_logits(pack["joint"]))
        loss_N = cross_entropy(logits_N2, label_N)
        outcome = classification_outcome("itm", loss_N, logits_N2.argmax(-1) == label_N, real_N, logits_N2, label_N)
        if not ot_weight:
            return outcome

        match_N = label_N == 1
        real_NTR = pack["has_tokens"][:, :, None] & pack["has_regions"][:, None]
        distance_N = transport_distance(states_TD[token_slots(pack)], states_TD[region_slots(pack)], real_NTR)
        signed_N = distance_N * jnp.where(match_N, 1, 0 if ot_pos_only else -1)
        if training:  # The original's validation loss leaves this term out.
            outcome.terms["ot"] = masked_average(ot_weight * signed_N, real_N & match_N if ot_pos_only else real_N)
        parts = {"ot_loss": signed_N, "ot_pos": distance_N * match_N, "ot_neg": distance_N * ~match_N}
        outcome.metrics.update({name: masked_average(part_N, real_N) for name, part_N in parts.items()})
        return outcome

    return Objective(loss)


def nce_objective(model: UniterWithHeads, temperature: float) -> Objective:
    """Return the loss that tells each masked region's true features from those of other regions."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        logits_MK, real_K, query_MD, key_MD = nce_logits(bound(model, params, training), pack)
        logits_MK = mask_scores(logits_MK / (temperature if training else 1), real_K)  # as the original validates
        real_M = pack["scored"]["real"]
        label_M = jnp.arange(len(logits_MK))
        norms_M = jnp.sqrt(jnp.sum(query_MD**2, -1) * jnp.sum(key_MD**2, -1))
        metrics = {
            "acc": logits_MK.argmax(-1) == label_M,
            "cosine": jnp.sum(query_MD * key_MD, -1) / jnp.maximum(norms_M, 1e-8),
            "l2": jnp.mean((query_MD - key_MD) ** 2, -1),
        }
        terms = {"mrm_nce": masked_average(cross_entropy(logits_MK, label_M), real_M)}
        outputs = {"real": real_M, "logits": logits_MK, "labels": label_M}
        return Outcome(terms, {name: masked_average(value_M, real_M) for name, value_M in metrics.items()}, outputs)

    return Objective(loss)


def nce_logits(model: UniterWithHeads, pack: Pack) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Return the logits, which keys are real, the queries, and their true keys, which are the first columns."""
    nce = pack["nce"]
    key_KD = model.nce_keys(jnp.concatenate([nce["targets"], nce["negatives"], pack["joint"]["features"]]))
    query_MD = model.nce_queries(pack)
    logits_MK = product("md,kd->mk", query_MD, key_KD, model.dtype)
    return logits_MK, _real_nce_keys(pack), query_MD.astype(jnp.float32), key_KD[: len(query_MD)].astype(jnp.float32)


def _real_nce_keys(pack: Pack) -> jax.Array:
    return jnp.concatenate([pack["scored"]["real"], pack["nce"]["real_negatives"], pack["nce"]["unscored"]])


def rank_objective(model: UniterWithHeads, group: int, margin: float) -> Objective:
    """Return the hinge loss over packs in which each `group` of examples is a true pair and its negatives."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        scores_N = bound(model, params, training).rank_scores(pack["joint"])
        return _rank_outcome(scores_N.reshape(-1, group), pack["real"][::group], margin)

    return Objective(loss)


def hard_rank_objective(model: UniterWithHeads, pool: int, hardest: int, margin: float) -> Objective:
    """Return the hinge loss over the `hardest` negatives of each `pool`, picked without gradient or dropout.

    They are picked inside the step, so the loop never waits for the device. The picked pairs are gathered into padded
    rows, since a fixed shape must hold the longest choice anyway.
    """

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        frozen = bound(model, jax.lax.stop_gradient(params), None)
        _, hardest_GK = jax.lax.top_k(frozen.rank_scores(pack["joint"]).reshape(-1, pool)[:, 1:], hardest)
        positive_G1 = jnp.arange(0, len(pack["real"]), pool)[:, None]
        chosen_B = jnp.concatenate([positive_G1, positive_G1 + 1 + hardest_GK], 1).ravel()
        scores_B = bound(model, params, training).rank_scores(paired_rows(pack, chosen_B, chosen_B))
        return _rank_outcome(scores_B.reshape(-1, 1 + hardest), pack["real"][::pool], margin)

    return Objective(loss)


def _rank_outcome(scores_GS: jax.Array, real_G: jax.Array, margin: float) -> Outcome:
    beaten = masked_average((scores_GS[:, :1] > scores_GS[:, 1:]).mean(1), real_G)
    terms = {"rank": masked_average(hinge_terms(scores_GS, margin).mean(1), real_G)}
    return Outcome(terms, {"acc": beaten}, {"real": real_G, "scores": scores_GS})


def hinge_terms(scores_GS: jax.Array, margin: float) -> jax.Array:
    """Return by how much each negative's sigmoid comes within `margin` of the true pair's."""
    sigmoid_GS = jax.nn.sigmoid(scores_GS)
    return jax.nn.relu(margin + sigmoid_GS[:, 1:] - sigmoid_GS[:, :1])


def with_chance(name: str, objective: Objective) -> Objective:
    """Add to an evaluation what its chance level is worked out from.

    For itm that is `matches`, the share of true pairs. For the others it is `chance_loss`, the loss of a model that
    finds all answers equally likely, or that predicts zeros for features.
    """

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        outcome = objective.loss(params, pack, training)
        if training is None and (outputs := outcome.outputs):
            if name == "itm":
                outcome.metrics["matches"] = masked_average(outputs["labels"], outputs["real"])
            else:
                outcome.metrics["chance_loss"] = masked_average(_chance_loss(name, outputs, pack), outputs["real"])
        return outcome

    return dataclasses.replace(objective, loss=loss)


def _chance_loss(name: str, outputs: Mapping[str, jax.Array], pack: Pack) -> jax.Array:
    if name.startswith("mrfr"):
        return jnp.mean(outputs["labels"] ** 2, -1)
    if name.startswith("mrckl"):
        return kl_terms(jnp.zeros_like(outputs["logits"]), outputs["labels"]).sum(-1)
    answers = _real_nce_keys(pack).sum() if name == "mrm_nce" else outputs["logits"].shape[1]
    return jnp.full(len(outputs["real"]), jnp.log(answers))
