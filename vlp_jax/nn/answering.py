"""What a model that picks one of a list of answers records, whichever trunk it has."""

import dataclasses
from typing import Literal

AnswerLoss = Literal["bce", "softmax", "kl"]
Inputs = Literal["both", "text", "pictures"]


@dataclasses.dataclass(frozen=True)
class ExemplarConfig:
    """The sizes of a model's exemplars: training examples that it stores, and that vote beside its network."""

    count: int
    share: float  # of each probability
    layers: int  # of their own text encoder
    pictures: int  # of an example
    pools_regions: bool  # A picture's summary is the mean of its regions, and not a grid's first one.
    pieces: tuple[int, ...] = ()  # The ids of the word pieces that it has learnt about. A classifier has none.


@dataclasses.dataclass(frozen=True)
class AnswerConfig:
    """The answers or classes that a model chooses from, and how it was trained to."""

    answers: tuple[str, ...]  # One for each logit. If nobody knows their names, they are "0", "1" and so on.
    task: Literal["vqa", "classify"]
    loss: AnswerLoss  # After "bce", each logit is a probability of its own. Otherwise they share a softmax.
    inputs: Inputs = "both"
    exemplars: ExemplarConfig | None = None


def numbered_answers(count: int) -> tuple[str, ...]:
    """Return the stand-ins for answers whose names are not known."""
    return tuple(map(str, range(count)))
