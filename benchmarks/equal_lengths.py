"""Makes our side write sequences of the full length, as the baseline does, and checks that it did."""

import numpy as np

from benchmarks.ours import BaseModel
from vlp_jax.backbones.bart.weights import WORDS
from vlp_jax.data.tokenizers.byte_pairs import END


def never_end(base: BaseModel) -> None:
    """Random weights would sample a [SEP] in one SCST step of twenty. The other specials would vanish from a text."""
    specials = np.array(sorted(base.recipe.tokenizer.special_ids))
    base.params["mlm_head/bias"] = base.params["mlm_head/bias"].at[specials].set(-1e4)


def never_close(base: BaseModel) -> None:
    """The pointer head has no bias. Its states are made to sum to their width, and the end's logit to be minus that."""
    bias = f"trunk/decoder/layer_{base.recipe.model.config.trunk.decoder.layers - 1}/ffn_norm/bias"
    base.params[bias], base.params[WORDS] = base.params[bias] + 1, base.params[WORDS].at[END].set(-1)


def require_decoded(expected: int, found: float) -> None:
    if not np.isclose(found, expected):
        raise RuntimeError(f"We must decode {expected} tokens, not {found:g}.")
