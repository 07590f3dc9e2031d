"""The form of a question's answer, as its words foretell it.

An answer is one of the few *common* ones, such as "yes", or it is *named* in the question, or it is any other.
A sentence vector hardly tells "is it left?" from "is it left or right?", but a linear map of the words does.

N counts questions, A answers, and W the word pieces that are looked at.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from vlp_jax.nn.layers import unit_length

FORMS = 3
_COMMON_SHARE = 0.1  # An answer is common if it is right for so many of the training questions.
_NAMED_BONUS = 0.3  # A named answer is a candidate even if no similar question has had it.
_LEAST_CHANCE = 0.02


class AnswerForms(nn.Module):
    """The correction of answers' scores by how likely their form is."""

    @nn.compact
    def __call__(self, scores_NA: jax.Array, has_piece_NW: jax.Array, prior_A: jax.Array) -> jax.Array:
        pieces, zeros = has_piece_NW.shape[1], nn.initializers.zeros
        answer_pieces_AW = self.param("answer_pieces", zeros, (len(prior_A), pieces))
        kernel_W3, bias_3 = self.param("kernel", zeros, (pieces, FORMS)), self.param("bias", zeros, (FORMS,))
        chance_N3 = (unit_length(has_piece_NW) @ kernel_W3 + bias_3).clip(_LEAST_CHANCE, 1)
        form_NA = forms_of(has_piece_NW, answer_pieces_AW, prior_A)
        weight_NA = jnp.take_along_axis(chance_N3 / chance_N3.max(1, keepdims=True), form_NA, axis=1)
        return weight_NA * (scores_NA.clip(0) + _NAMED_BONUS * (form_NA == 1))


def forms_of(has_piece_NW: jax.Array, answer_pieces_AW: jax.Array, prior_A: jax.Array) -> jax.Array:
    """Return each answer's form for each question: 0 if it is common, 1 if it is named, and otherwise 2.

    An answer without any piece in `answer_pieces_AW` is never named.
    """
    needed_A = answer_pieces_AW.sum(1)
    is_named_NA = (needed_A > 0) & (has_piece_NW @ answer_pieces_AW.T == needed_A)
    return jnp.where(prior_A > _COMMON_SHARE, 0, jnp.where(is_named_NA, 1, 2))
