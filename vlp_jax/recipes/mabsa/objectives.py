"""The loss of each objective, and the predictions of pre-training's heads that a report shows."""

import numpy as np
import tokenizers

from vlp_jax.data.packing import Pack
from vlp_jax.data.posts.post import SENTIMENTS, Post
from vlp_jax.data.streams import PackPlan
from vlp_jax.nn.losses import cross_entropy, kl_terms, masked_average, ranks_first
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.mabsa.model import Mabsa
from vlp_jax.recipes.mabsa.tasks import TrainingTask
from vlp_jax.train.recipe import Objective, Outcome, PackPredictions, Row, Training, bound

_BEFORE_POINTERS = ("<s>", "</s>", "<AOE>", "<SEP>", "<s>")  # The first pointer is to the text's own <s>.


def objective(model: Mabsa, name: str) -> Objective:
    """Return an objective's loss: the KL divergence for masked regions, and otherwise the cross-entropy."""

    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        logits_MC = bound(model, params, training).logits(name, pack)
        labels, real_M = pack["labels"], pack["scored"]["real"]
        loss_M = kl_terms(logits_MC, labels).sum(-1) if name == "mrm" else cross_entropy(logits_MC, labels)
        right_M = ranks_first(logits_MC, labels.argmax(-1) if name == "mrm" else labels)
        outputs = {"real": real_M, "logits": logits_MC, "labels": labels}
        return Outcome({name: masked_average(loss_M, real_M)}, {"acc": masked_average(right_M, real_M)}, outputs)

    return Objective(loss)


def head_predictions(model: Mabsa, task: TrainingTask) -> PackPredictions:
    """Return how to list each post's labels and predictions, by name, at the positions that a task scores."""
    name, inputs = task.objective, task.inputs
    byte_decoder = tokenizers.decoders.ByteLevel()

    def predict(params: Params, pack: Pack) -> Pack:
        label_M = pack["labels"].argmax(-1) if name == "mrm" else pack["labels"]
        predicted_M = bound(model, params, None).logits(name, pack).argmax(-1)
        return {"post": pack["scored"]["post"], "real": pack["scored"]["real"], "pairs": (label_M, predicted_M)}

    def class_name(number: int, post: Post) -> str | int:
        if name == "mrm":
            return number
        if name == "sentiment":
            return SENTIMENTS[number]
        if name == "ae_oe":
            if number < len(_BEFORE_POINTERS):
                return _BEFORE_POINTERS[number]
            word = np.searchsorted(inputs.text(post).firsts, 1 + number - len(_BEFORE_POINTERS), "right") - 1
            return f"{word}: {post.words[word]}"
        vocab = inputs.tokenizer.vocab
        return byte_decoder.decode([vocab[number]]).strip() if number < len(vocab) else f"<added {number - len(vocab)}>"

    def row(plan: PackPlan, outputs: Pack, place: int) -> Row:
        post = inputs.posts.post(plan.drawn["post"][place])
        in_post_M = outputs["real"] & (outputs["post"] == place)
        pairs = zip(*(values_M[in_post_M].tolist() for values_M in outputs["pairs"]), strict=True)
        targets = [{"label": class_name(label, post), "predicted": class_name(best, post)} for label, best in pairs]
        return {"id": post.name, "image": post.image, "words": post.words, "targets": targets}

    return PackPredictions(name, predict, row)
