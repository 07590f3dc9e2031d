"""What the pre-training heads predict for each example of an evaluation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import PackPlan
from vlp_jax.imagetext.masked import base_task, predictions
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.models.parameters import Params
from vlp_jax.models.uniter import UniterWithHeads
from vlp_jax.nn.losses import excluding
from vlp_jax.recipes.uniter.objectives import nce_logits
from vlp_jax.train.predictions import Guesses, Row
from vlp_jax.train.recipe import bound

_VERDICTS = ("no match", "match")


def guesses_of(model: UniterWithHeads, objective: str, task: PairTask) -> Guesses:
    names, vocab = functools.cache(task.pairs.image_names), task.data.tokenizer.vocab

    def guess(params: Params, pack: Pack) -> Pack:
        own = bound(model, params, None)
        return _of_pairs(own, pack, task.view.padded) if objective == "itm" else _of_masked(own, objective, pack)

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
                else:
                    target["region"] = slot - plan.drawn["tokens"][place]
        return {"image": names()[image], "words": words, "targets": targets}

    return Guesses(task.data.prefix + objective, guess, row)


def _of_pairs(model: UniterWithHeads, pack: Pack, every_state: bool) -> Pack:
    """It calls the trunk just as the loss does, so that the compiler keeps one of the two calls."""
    first_N = pack["joint"]["first"]
    states_TD = model.trunk.encode(pack["joint"], None if every_state else first_N)
    logits_N2 = model.match_logits(states_TD[first_N] if every_state else states_TD)
    return {"probability": jax.nn.softmax(logits_N2.astype(jnp.float32))[:, 1]}


def _of_masked(model: UniterWithHeads, objective: str, pack: Pack) -> Pack:
    stream, scored = pack["joint"], pack["scored"]
    slot_M = stream["scored"] - stream["first"][scored["example"]]
    return {**scored, "slot": slot_M, "targets": _targets(model, objective, pack)}


def _targets(model: UniterWithHeads, objective: str, pack: Pack) -> Pack:
    if objective == "mrm_nce":
        logits_MK, real_K, *_ = nce_logits(model, pack)
        return {"right": excluding(logits_MK, real_K).argmax(-1) == jnp.arange(len(logits_MK))}
    output_MK = predictions(model, task := base_task(objective), pack)
    if task == "mlm":
        return {"label": pack["labels"], "predicted": output_MK.argmax(-1)}
    if task == "mrfr":
        features_MF = pack["joint"]["features"][pack["joint"]["scored"]].astype(jnp.float32)
        return {"error": jnp.mean((output_MK - features_MF) ** 2, -1)}
    first = int(task == "mrc")  # That task leaves out class 0, the background.
    return {
        key: first + scores_MC[:, first:].argmax(-1)
        for key, scores_MC in (("label", pack["class_probs"]), ("predicted", output_MK))
    }
