"""What a model that picks one of a list of answers records, whichever trunk it has."""

import dataclasses
from typing import Literal

AnswerLoss = Literal["bce", "softmax", "kl"]
Inputs = Literal["both", "text", "pictures"]


@dataclasses.dataclass(frozen=True)
class AnswerConfig:
    """The answers or classes that a model chooses from, and how it was trained to."""

    answers: tuple[str, ...]  # One for each logit. If nobody knows their names, they are "0", "1" and so on.
    task: Literal["vqa", "classify"]
    loss: AnswerLoss  # After "bce", each logit is a probability of its own. Otherwise they share a softmax.
    inputs: Inputs = "both"


def numbered_answers(count: int) -> tuple[str, ...]:
    """Return the stand-ins for answers whose names are not known."""
    return tuple(map(str, range(count)))
