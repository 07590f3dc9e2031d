"""What the pre-training heads predict for each post of an evaluation, given the right tokens before each target."""

import numpy as np
import tokenizers

from vlp_jax.data.layout import Pack
from vlp_jax.data.posts.post import SENTIMENTS
from vlp_jax.data.streams import PackPlan
from vlp_jax.models.parameters import Params
from vlp_jax.recipes.mabsa.model import Mabsa
from vlp_jax.recipes.mabsa.tasks import TrainingTask
from vlp_jax.train.predictions import Guesses, Row
from vlp_jax.train.recipe import bound

_BEFORE_POINTERS = ("<s>", "</s>", "<AOE>", "<SEP>", "<s>")  # The first pointer is to the text's own <s>.


def guesses_of(model: Mabsa, task: TrainingTask) -> Guesses:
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

    return Guesses(objective, guess, row)
