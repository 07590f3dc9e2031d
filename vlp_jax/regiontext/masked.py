"""The losses at masked words and regions, which UNITER and LightningDOT share."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import PackPlan
from vlp_jax.nn.extremes import ranks_first
from vlp_jax.nn.losses import cross_entropy, kl_terms, over
from vlp_jax.nn.parameters import Params
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.predictions import PackPredictions, Row
from vlp_jax.train.recipe import Loss, Objective, Outcome, Training, bound

HEADS = {"mlm": "mlm_head", "mrfr": "mrfr_head", "mrc": "mrc_head", "mrckl": "mrc_head"}


def masked_objective(
    model: nn.Module, name: str, distil: Callable[[str, jax.Array, Params, Pack], Average] | None = None
) -> Objective:
    """In training, `distil` adds a term for the task and the model's predictions."""
    task = base_task(name)

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        output_MK = predictions(bound(model, params, training), task, pack)
        outcome = _outcome(task, output_MK, pack)
        if distil and training:
            outcome.terms["distillation"] = distil(task, output_MK, params, pack)
        return outcome

    return Objective(loss)


def base_task(objective: str) -> str:
    """A variant such as mlm_blind has its base task's loss, on packs that lack the other kind of token."""
    return objective.partition("_")[0]


def predictions(model: Any, task: str, pack: Pack) -> jax.Array:
    """Of a bound model of either kind, at the scored positions."""
    if task == "mlm":
        return model.word_logits(pack)
    return model.region_features(pack) if task == "mrfr" else model.region_logits(pack)


def _outcome(task: str, output_MK: jax.Array, pack: Pack) -> Outcome:
    real_M = pack["scored"]["real"]
    if task == "mrfr":
        stream = pack["regions"] if "regions" in pack else pack["joint"]
        targets_MF = stream["features"][stream["scored"]].astype(jnp.float32)
        outputs = {"real": real_M, "features": output_MK, "labels": targets_MF}
        return Outcome({task: over(jnp.mean((output_MK - targets_MF) ** 2, -1), real_M)}, {}, outputs)
    if task == "mrckl":
        probs_MC = pack["class_probs"]
        kl = over(kl_terms(output_MK, probs_MC).sum(-1), real_M)
        # The originals train on the mean over regions and classes, and validate on the mean over regions.
        per_class = Average(kl.total / output_MK.shape[-1], kl.count)
        metrics = {"kl": kl, "acc": over(output_MK.argmax(-1) == probs_MC.argmax(-1), real_M)}
        return Outcome({task: per_class}, metrics, {"real": real_M, "logits": output_MK, "labels": probs_MC})
    labels_M = pack["labels"] if task == "mlm" else best_object(pack["class_probs"])
    right_M = ranks_first(output_MK, labels_M) if task == "mlm" else best_object(output_MK) == labels_M
    outputs = {"real": real_M, "logits": output_MK, "labels": labels_M}
    return Outcome({task: over(cross_entropy(output_MK, labels_M), real_M)}, {"acc": over(right_M, real_M)}, outputs)


def best_object(scores_MC: jax.Array) -> jax.Array:
    """Class 0 is the background."""
    return 1 + scores_MC[:, 1:].argmax(-1)


_VERDICTS = ("no match", "match")


def head_predictions(objective: str, loss: Loss, task: PairTask) -> PackPredictions:
    """Of a masked objective, or of an `itm` that classifies pairs. The compiler runs the model once for both."""
    names, vocab = functools.cache(task.pairs.image_names), task.data.tokenizer.vocab

    def guess(params: Params, pack: Pack) -> Pack:
        outputs = loss(params, pack, None).outputs or {}
        if objective == "itm":
            return {"probability": jax.nn.softmax(outputs["logits"].astype(jnp.float32))[:, 1]}
        return _of_masked(objective, outputs, pack, str(task.view.masked))

    def row(plan: PackPlan, guessed: Pack, place: int) -> Row:
        item, image = plan.drawn["item"][place], plan.drawn["image"][place]
        words = [vocab[piece] for piece in task.data.pieces(item)] if task.view.reads("text") else []
        if objective == "itm":
            chance, label = guessed["probability"][place], int(task.pairs.caption_images[item] == image)
            targets = [{"label": _VERDICTS[label], "predicted": _VERDICTS[int(chance > 0.5)], "probability": chance}]
        else:
            own_M = np.flatnonzero(guessed["real"] & (guessed["example"] == place))
            targets = [{key: values[m] for key, values in guessed["targets"].items()} for m in own_M]
            for target, slot in zip(targets, guessed["slot"][own_M], strict=True):
                if task.view.masked == "text":  # A trunk's table may have spare rows.
                    pieces = {key: vocab[n] if n < len(vocab) else "[UNK]" for key, n in target.items()}
                    target |= pieces | {"word": slot - 1}
                else:  # In its own tower, an image begins with the image token.
                    target["region"] = slot - (plan.drawn["tokens"][place] if task.view.joint else 1)
        return {"image": names()[image], "words": words, "targets": targets}

    return PackPredictions(task.data.prefix + objective, guess, row)


def _of_masked(objective: str, outputs: Mapping[str, jax.Array], pack: Pack, masked: str) -> Pack:
    stream, scored = pack["joint" if "joint" in pack else masked], pack["scored"]
    slot_M = stream["scored"] - stream["first"][scored["example"]]
    return {**scored, "slot": slot_M, "targets": _targets(base_task(objective), outputs)}


def _targets(task: str, outputs: Mapping[str, jax.Array]) -> Pack:
    labels = outputs["labels"]
    if task == "mrfr":
        return {"error": jnp.mean((outputs["features"] - labels) ** 2, -1)}
    predicted_M = best_object(outputs["logits"]) if task == "mrc" else outputs["logits"].argmax(-1)
    if task == "mrm":
        return {"right": predicted_M == labels}
    return {"label": labels.argmax(-1) if task == "mrckl" else labels, "predicted": predicted_M}
