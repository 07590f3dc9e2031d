"""The losses that the systems share, and the predictions that are saved of them. M counts a pack's scored slots.

The masked tasks predict a word (mlm), or a region's features (mrfr), best class (mrc) or class distribution (mrckl).
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from clu.metrics import Average

from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import PackPlan
from vlp_jax.nn.losses import cross_entropy, kl_terms, masked_average, ranks_first
from vlp_jax.nn.parameters import Params
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.recipe import Loss, Objective, Outcome, PackPredictions, Row, Training, bound

MASKED_HEADS = {"mlm": "mlm_head", "mrfr": "mrfr_head", "mrc": "mrc_head", "mrckl": "mrc_head"}
_VERDICTS = ("no match", "match")


def masked_objective(
    model: nn.Module, name: str, distil: Callable[[str, jax.Array, Params, Pack], Average] | None = None
) -> Objective:
    """Return the objective of a masked task. In training, `distil` adds a term on the model's predictions."""
    task = base_task(name)

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        output_MK = masked_outputs(bound(model, params, training), task, pack)
        outcome = _masked_outcome(task, output_MK, pack)
        if distil and training:
            outcome.terms["distillation"] = distil(task, output_MK, params, pack)
        return outcome

    return Objective(loss)


def base_task(objective: str) -> str:
    """Return the task whose loss an objective has: mlm for mlm_blind, whose packs merely lack the regions."""
    return objective.partition("_")[0]


def masked_outputs(model: Any, task: str, pack: Pack) -> jax.Array:
    """Return the output of a task's head at the scored slots, from a bound UNITER or LightningDOT."""
    if task == "mlm":
        return model.word_logits(pack)
    return model.region_features(pack) if task == "mrfr" else model.region_logits(pack)


def _masked_outcome(task: str, output_MK: jax.Array, pack: Pack) -> Outcome:
    real_M = pack["scored"]["real"]
    if task == "mrfr":
        stream = pack["regions"] if "regions" in pack else pack["joint"]
        targets_MF = stream["features"][stream["scored"]].astype(jnp.float32)
        outputs = {"real": real_M, "features": output_MK, "labels": targets_MF}
        return Outcome({task: masked_average(jnp.mean((output_MK - targets_MF) ** 2, -1), real_M)}, {}, outputs)
    if task == "mrckl":
        probs_MC = pack["class_probs"]
        kl = masked_average(kl_terms(output_MK, probs_MC).sum(-1), real_M)
        # The originals train on the mean over regions and classes, and validate on the mean over regions.
        per_class = Average(kl.total / output_MK.shape[-1], kl.count)
        metrics = {"kl": kl, "acc": masked_average(output_MK.argmax(-1) == probs_MC.argmax(-1), real_M)}
        return Outcome({task: per_class}, metrics, {"real": real_M, "logits": output_MK, "labels": probs_MC})
    labels_M = pack["labels"] if task == "mlm" else _best_object(pack["class_probs"])
    right_M = ranks_first(output_MK, labels_M) if task == "mlm" else _best_object(output_MK) == labels_M
    return classification_outcome(task, cross_entropy(output_MK, labels_M), right_M, real_M, output_MK, labels_M)


def classification_outcome(
    name: str, loss_M: jax.Array, right_M: jax.Array, real_M: jax.Array, logits_MK: jax.Array, labels_M: jax.Array
) -> Outcome:
    """Return a classifier's mean loss as the term `name`, with its accuracy and its outputs."""
    outputs = {"real": real_M, "logits": logits_MK, "labels": labels_M}
    return Outcome({name: masked_average(loss_M, real_M)}, {"acc": masked_average(right_M, real_M)}, outputs)


def match_labels(pack: Pack) -> jax.Array:
    """Return 1 for each example whose caption is of its image, and 0 for the others."""
    return (pack["image"] == pack["described"]).astype(jnp.int32)


def _best_object(scores_MC: jax.Array) -> jax.Array:
    """Return the best class other than 0, which is the background."""
    return 1 + scores_MC[:, 1:].argmax(-1)


def head_predictions(objective: str, loss: Loss, task: PairTask) -> PackPredictions:
    """Return the predictions to save for a masked objective, or for an `itm` that classifies pairs."""
    image_names = functools.cache(task.pairs.image_names)
    vocab = task.data.tokenizer.vocab

    def predict(params: Params, pack: Pack) -> Pack:
        outputs = loss(params, pack, None).outputs or {}
        if objective == "itm":
            return {"probability": jax.nn.softmax(outputs["logits"].astype(jnp.float32))[:, 1]}
        stream = pack["joint" if "joint" in pack else str(task.view.masked)]
        slot_M = stream["scored"] - stream["first"][pack["scored"]["example"]]
        return {**pack["scored"], "slot": slot_M, "targets": _target_columns(base_task(objective), outputs)}

    def row(plan: PackPlan, predicted: Pack, place: int) -> Row:
        item, image = plan.drawn["item"][place], plan.drawn["image"][place]
        words = [vocab[piece] for piece in task.data.pieces(item)] if task.view.reads("text") else []
        if objective == "itm":
            probability = predicted["probability"][place]
            label = _VERDICTS[int(task.pairs.caption_images[item] == image)]
            targets = [{"label": label, "predicted": _VERDICTS[int(probability > 0.5)], "probability": probability}]
        else:
            targets = _target_rows(task, plan, predicted, place)
        return {"image": image_names()[image], "words": words, "targets": targets}

    return PackPredictions(task.data.prefix + objective, predict, row)


def _target_columns(task: str, outputs: Mapping[str, jax.Array]) -> Pack:
    """Reduce a head's outputs, on the device, to what is saved of each masked slot."""
    labels = outputs["labels"]
    if task == "mrfr":
        return {"error": jnp.mean((outputs["features"] - labels) ** 2, -1)}
    predicted_M = _best_object(outputs["logits"]) if task == "mrc" else outputs["logits"].argmax(-1)
    return {"label": labels.argmax(-1) if task == "mrckl" else labels, "predicted": predicted_M}


def _target_rows(task: PairTask, plan: PackPlan, predicted: Pack, place: int) -> list[dict[str, Any]]:
    """Return what is saved of each masked word or region of the example at `place`."""
    vocab = task.data.tokenizer.vocab
    rows = []
    for m in np.flatnonzero(predicted["real"] & (predicted["example"] == place)):
        target = {key: column_M[m] for key, column_M in predicted["targets"].items()}
        slot = predicted["slot"][m]
        if task.view.masked == "text":  # A trunk's table may have spare rows.
            pieces = {key: vocab[number] if number < len(vocab) else "[UNK]" for key, number in target.items()}
            rows.append(pieces | {"word": slot - 1})
        else:  # In its own tower, an image begins with the image token.
            rows.append(target | {"region": slot - (plan.drawn["tokens"][place] if task.view.joint else 1)})
    return rows
