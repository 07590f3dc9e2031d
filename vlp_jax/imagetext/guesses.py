"""What the pre-training heads predict for each example of an evaluation."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import PackPlan
from vlp_jax.imagetext.masked import base_task, best_object
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.models.parameters import Params
from vlp_jax.train.predictions import Guesses, Row
from vlp_jax.train.recipe import Loss

_VERDICTS = ("no match", "match")


def guesses_of(objective: str, loss: Loss, task: PairTask) -> Guesses:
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

    return Guesses(task.data.prefix + objective, guess, row)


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
