"""The loss of each objective, for one pack."""

import numpy as np
import tokenizers

from vlp_jax.data.layout import Pack
from vlp_jax.data.posts.post import SENTIMENTS
from vlp_jax.data.streams import PackPlan
from vlp_jax.nn.extremes import ranks_first
from vlp_jax.nn.losses import cross_entropy, kl_terms, over
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.mabsa.model import Mabsa
from vlp_jax.recipes.mabsa.tasks import TrainingTask
from vlp_jax.train.predictions import PackPredictions, Row
from vlp_jax.train.recipe import Objective, Outcome, Training, bound


def objective(model: Mabsa, name: str) -> Objective:
    def loss(params: Params, pack: Pack, training: Training | None) -> Outcome:
        logits_MC = bound(model, params, training).logits(name, pack)
        labels, real_M = pack["labels"], pack["scored"]["real"]
        loss_M = kl_terms(logits_MC, labels).sum(-1) if name == "mrm" else cross_entropy(logits_MC, labels)
        right_M = ranks_first(logits_MC, labels.argmax(-1) if name == "mrm" else labels)
        outputs = {"real": real_M, "logits": logits_MC, "labels": labels}
        return Outcome({name: over(loss_M, real_M)}, {"acc": over(right_M, real_M)}, outputs)

    return Objective(loss)


_BEFORE_POINTERS = ("<s>", "</s>", "<AOE>", "<SEP>", "<s>")  # The first pointer is to the text's own <s>.


def head_predictions(model: Mabsa, task: TrainingTask) -> PackPredictions:
    objective, inputs, decoder = task.objective, task.inputs, tokenizers.decoders.ByteLevel()

    def guess(params: Params, pack: Pack) -> Pack:
        label_M = pack["labels"].argmax(-1) if objective == "mrm" else pack["labels"]
        predicted_M = bound(model, params, None).logits(objective, pack).argmax(-1)
        return {"post": pack["scored"]["post"], "real": pack["scored"]["real"], "pairs": (label_M, predicted_M)}

    def piece(number: int) -> str:
        vocab = inputs.tokenizer.vocab
        return decoder.decode([vocab[number]]).strip() if number < len(vocab) else f"<added {number - len(vocab)}>"

    def row(plan: PackPlan, guessed: Pack, place: int) -> Row:
        post = inputs.posts.post(plan.drawn["post"][place])
        text = inputs.text(post)

        def named(number: int) -> str | int:
            if objective == "ae_oe" and number >= len(_BEFORE_POINTERS):
                word = np.searchsorted(text.firsts, 1 + number - len(_BEFORE_POINTERS), "right") - 1
                return f"{word}: {post.words[word]}"
            if names := {"ae_oe": _BEFORE_POINTERS, "sentiment": SENTIMENTS}.get(objective):
                return names[number]
            return number if objective == "mrm" else piece(number)

        own_M = guessed["real"] & (guessed["post"] == place)
        pairs = zip(*(values_M[own_M].tolist() for values_M in guessed["pairs"]), strict=True)
        targets = [{"label": named(label), "predicted": named(predicted)} for label, predicted in pairs]
        return {"id": post.name, "image": post.image, "words": post.words, "targets": targets}

    return PackPredictions(objective, guess, row)
