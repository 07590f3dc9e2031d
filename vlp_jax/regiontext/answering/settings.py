"""The settings of every recipe that picks an answer or a class."""

from typing import Literal, Self

import pydantic
from pydantic import Field

from vlp_jax.regiontext.settings import PairSettings
from vlp_jax.train.settings import Section

MAX_ANSWERS = 50_000


class AnswerListSettings(Section):
    """The `answers` section: what a new model chooses from."""

    path: str = Field("", description="A file that lists the answers. Else the data's list, or those of `train`.")
    min_count: int = Field(1, ge=1, description="An answer of `train` is listed if so many texts have it.")
    most: int = Field(3129, ge=2, le=MAX_ANSWERS, description="Only so many of the commonest are listed.")


class ExemplarSettings(Section):
    """The `exemplars` section: a regression on stored training examples, which votes beside the network."""

    share: float = Field(0.0, ge=0, le=1, description="The stored examples' share of each probability; 0 stores none.")
    most: int = Field(8000, ge=2, le=20_000, description="The most that are stored. Of more, the share shrinks too.")


class AnswerSettings(PairSettings):
    """The settings that question answering and classification share."""

    sole_objective = "answer"
    may_change = (*PairSettings.may_change, "answers.path")

    loss: Literal["bce", "softmax", "kl"] = Field(
        "softmax", description="With bce, each answer is a yes or no of its own. The others compare the answers."
    )
    head_lr_scale: float = Field(1.0, gt=0, description="Multiplies the learning rate of the head.")
    inputs: Literal["both", "text", "pictures"] = Field(
        "both", description="What a new model reads. One alone shows how much the other adds."
    )
    pooling_block: bool = Field(
        False, description="Whether a text encoder's last block starts afresh, as the mean of all words and regions."
    )
    answers: AnswerListSettings = AnswerListSettings()
    exemplars: ExemplarSettings = ExemplarSettings()

    @pydantic.model_validator(mode="after")
    def _has_a_list_or_limits(self) -> Self:
        if self.answers.path and self.answers.min_count > 1:
            raise ValueError("config.answers.path and config.answers.min_count both choose the answers. Unset one.")
        return self
