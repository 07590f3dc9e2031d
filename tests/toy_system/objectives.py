"""The toy's one loss."""

from tests.toy_system.model import FirstColour
from vlp_jax.data.packing import Pack
from vlp_jax.nn.losses import cross_entropy, masked_average
from vlp_jax.nn.parameters import Params
from vlp_jax.train.recipe import Outcome, Training, bound


def colour_loss(model: FirstColour, params: Params, pack: Pack, training: Training | None) -> Outcome:
    """Return the cross-entropy of a pack's first colours, and the share that is right."""
    labels_E, real_E = pack["labels"], pack["real"]
    logits_EC, _ = bound(model, params, training)(pack["text"], len(real_E))
    return Outcome(
        terms={"cross_entropy": masked_average(cross_entropy(logits_EC, labels_E), real_E)},
        metrics={"acc": masked_average(logits_EC.argmax(1) == labels_E, real_E)},
    )
