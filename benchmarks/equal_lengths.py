"""Makes both sides write captions of the full length, and checks that they did."""

import numpy as np

from benchmarks.ours import BaseModel


def never_end(base: BaseModel) -> None:
    """Random weights would sample a [SEP] in one SCST step of twenty. The other specials would vanish from a text."""
    specials = np.array(sorted(base.recipe.tokenizer.special_ids))
    base.params["mlm_head/bias"] = base.params["mlm_head/bias"].at[specials].set(-1e4)


def require_whole(base: BaseModel, ours: float, theirs: float) -> None:
    """Of the numbers of tokens after [CLS]."""
    steps = base.recipe.lengths.generated - 1
    if not np.allclose([ours, theirs], steps):
        raise RuntimeError(f"Captions must have {steps} tokens, but ours had {ours} and the baseline's {theirs}.")
