"""UNITER's losses of one pack."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from vlp_jax.backbones.uniter.model import UniterWithHeads
from vlp_jax.data.layout import Pack
from vlp_jax.nn.losses import cross_entropy, excluding, kl_terms, over, transport_distance
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.products import product
from vlp_jax.regiontext.cross import paired_rows, region_slots, token_slots
from vlp_jax.train.recipe import Objective, Outcome, Training, bound


def itm_objective(model: UniterWithHeads, ot_weight: float, ot_pos_only: bool) -> Objective:
    def outcome(model: UniterWithHeads, pack: Pack, training: bool) -> Outcome:
        first_N, real_N, match_N = pack["joint"]["first"], pack["real"], pack["image"] == pack["described"]
        states_TD = model.trunk.encode(pack["joint"], None if ot_weight else first_N)
        logits_N2 = model.match_logits(states_TD[first_N] if ot_weight else states_TD)
        terms = {"itm": over(cross_entropy(logits_N2, match_N.astype(jnp.int32)), real_N)}
        metrics = {"acc": over(logits_N2.argmax(-1) == match_N, real_N)}
        outputs = {"real": real_N, "logits": logits_N2, "labels": match_N.astype(jnp.int32)}
        if not ot_weight:
            return Outcome(terms, metrics, outputs)

        real_NTR = pack["has_tokens"][:, :, None] & pack["has_regions"][:, None]
        distance_N = transport_distance(states_TD[token_slots(pack)], states_TD[region_slots(pack)], real_NTR)
        signed_N = distance_N * jnp.where(match_N, 1, 0 if ot_pos_only else -1)
        if training:  # The original's validation loss leaves this term out.
            terms["ot"] = over(ot_weight * signed_N, real_N & (match_N | (not ot_pos_only)))
        parts = {"ot_loss": signed_N, "ot_pos": distance_N * match_N, "ot_neg": distance_N * ~match_N}
        return Outcome(terms, metrics | {name: over(part_N, real_N) for name, part_N in parts.items()}, outputs)

    return _objective(model, outcome)


def nce_logits(model: UniterWithHeads, pack: Pack) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The logits, which columns are real, the queries, and their own keys, which are the first columns."""
    nce, real_K = pack["nce"], _real_nce_keys(pack)
    key_KD = model.nce_keys(jnp.concatenate([nce["targets"], nce["negatives"], pack["joint"]["features"]]))
    query_MD = model.nce_queries(pack)
    logits_MK = product("md,kd->mk", query_MD, key_KD, model.dtype)
    return logits_MK, real_K, query_MD.astype(jnp.float32), key_KD[: len(query_MD)].astype(jnp.float32)


def nce_objective(model: UniterWithHeads, temperature: float) -> Objective:
    def outcome(model: UniterWithHeads, pack: Pack, training: bool) -> Outcome:
        logits_MK, real_K, query_MD, key_MD = nce_logits(model, pack)
        logits_MK = excluding(logits_MK / (temperature if training else 1), real_K)  # as the original validates
        own_M, real_M = jnp.arange(len(logits_MK)), pack["scored"]["real"]
        norms_M = jnp.sqrt(jnp.sum(query_MD**2, -1) * jnp.sum(key_MD**2, -1))
        metrics = {
            "acc": logits_MK.argmax(-1) == own_M,
            "cosine": jnp.sum(query_MD * key_MD, -1) / jnp.maximum(norms_M, 1e-8),
            "l2": jnp.mean((query_MD - key_MD) ** 2, -1),
        }
        terms = {"mrm_nce": over(cross_entropy(logits_MK, own_M), real_M)}
        outputs = {"real": real_M, "logits": logits_MK, "labels": own_M}
        return Outcome(terms, {name: over(value_M, real_M) for name, value_M in metrics.items()}, outputs)

    return _objective(model, outcome)


def rank_objective(model: UniterWithHeads, group: int, margin: float) -> Objective:
    """Each `group` of examples is a positive and its negatives."""

    def outcome(model: UniterWithHeads, pack: Pack, training: bool) -> Outcome:
        return _ranked(model.rank_scores(pack["joint"]).reshape(-1, group), pack["real"][::group], margin)

    return _objective(model, outcome)


def hard_rank_objective(model: UniterWithHeads, pool: int, kept: int, margin: float) -> Objective:
    """Each `pool` of examples is scored without gradient or dropout, and its `kept` best negatives are trained."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        scout = bound(model, jax.lax.stop_gradient(params), None)
        _, hardest_GK = jax.lax.top_k(scout.rank_scores(pack["joint"]).reshape(-1, pool)[:, 1:], kept)
        positive_G1 = jnp.arange(0, len(pack["real"]), pool)[:, None]
        chosen_B = jnp.concatenate([positive_G1, positive_G1 + 1 + hardest_GK], 1).ravel()
        scores_B = bound(model, params, training).rank_scores(paired_rows(pack, chosen_B, chosen_B))
        return _ranked(scores_B.reshape(-1, 1 + kept), pack["real"][::pool], margin)

    return Objective(loss)


def with_chance(name: str, objective: Objective) -> Objective:
    """Add to an evaluation what its chance level is worked out from.

    For itm that is `matches`, the share of true pairs. For the others it is `chance_loss`, the loss of a model that
    finds all answers equally likely, or that predicts zeros for features.
    """

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        outcome = objective.loss(params, pack, training)
        if training is None and (outputs := outcome.outputs):
            if name == "itm":
                outcome.metrics["matches"] = over(outputs["labels"], outputs["real"])
            else:
                outcome.metrics["chance_loss"] = over(_blank_loss(name, outputs, pack), outputs["real"])
        return outcome

    return dataclasses.replace(objective, loss=loss)


def _blank_loss(name: str, outputs: Mapping[str, jax.Array], pack: Pack) -> jax.Array:
    if name.startswith("mrfr"):
        return jnp.mean(outputs["labels"] ** 2, -1)
    if name.startswith("mrckl"):
        return kl_terms(jnp.zeros_like(outputs["logits"]), outputs["labels"]).sum(-1)
    answers = _real_nce_keys(pack).sum() if name == "mrm_nce" else outputs["logits"].shape[1]
    return jnp.full(len(outputs["real"]), jnp.log(answers))


def _real_nce_keys(pack: Pack) -> jax.Array:
    return jnp.concatenate([pack["scored"]["real"], pack["nce"]["real_negatives"], pack["nce"]["unscored"]])


def hinge_terms(scores_GS: jax.Array, margin: float) -> jax.Array:
    sigmoid_GS = jax.nn.sigmoid(scores_GS)
    return jax.nn.relu(margin + sigmoid_GS[:, 1:] - sigmoid_GS[:, :1])


def _ranked(scores_GS: jax.Array, real_G: jax.Array, margin: float) -> Outcome:
    beaten = over((scores_GS[:, :1] > scores_GS[:, 1:]).mean(1), real_G)
    terms = {"rank": over(hinge_terms(scores_GS, margin).mean(1), real_G)}
    return Outcome(terms, {"acc": beaten}, {"real": real_G, "scores": scores_GS})


def _objective(model: UniterWithHeads, outcome: Callable[[UniterWithHeads, Pack, bool], Outcome]) -> Objective:
    return Objective(lambda params, pack, training: outcome(bound(model, params, training), pack, training is not None))
