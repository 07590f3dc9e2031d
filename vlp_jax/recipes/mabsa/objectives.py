"""The loss of each objective, for one pack."""

from vlp_jax.data.layout import Pack
from vlp_jax.models.parameters import Params
from vlp_jax.nn.extremes import ranks_first
from vlp_jax.nn.losses import cross_entropy, kl_terms, over
from vlp_jax.recipes.mabsa.model import Mabsa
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
