"""Which checkpoint is the best, and whether a run has gone on for too long without a better one."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from vlp_jax.errors import UserError, closest
from vlp_jax.train.settings import Settings

_TEST_SPLIT = re.compile(r"(?<![a-z])test", re.IGNORECASE)


def is_test_split(split: str) -> bool:
    """Return whether the name is that of a test split, such as test, test2014 or coco_test."""
    return bool(_TEST_SPLIT.search(split))


@dataclasses.dataclass(frozen=True)
class Best:
    """The best checkpoint so far. Step 0 is the starting model."""

    step: int
    score: float
    criterion: str  # such as "highest acc on val"
    evaluated: int  # the step of the latest evaluation
    conditions: str = ""  # as in the evaluation's record
    provisional: bool = False  # It was first chosen under other conditions, and gives way to an equal score.
    former: Sequence[int] = ()  # The best steps under other conditions. They are kept, since those may return.
    from_start: bool = False  # whether the starting model has competed

    @property
    def saw_test(self) -> bool:
        """Whether a test split chose it, as earlier releases allowed."""
        return self.step != self.evaluated and is_test_split(self.criterion.rpartition(" on ")[2])


class BestSelector:
    """The rule that picks the best checkpoint by the scores of `eval_split`.

    A test split picks nothing: there the latest checkpoint counts as the best.
    """

    def __init__(
        self, settings: Settings, usual_metric: str, usually_lowest: bool | None = None, conditions: str = ""
    ) -> None:
        options = settings.best
        self.split = settings.eval_split
        self.metric = options.metric or usual_metric
        self.chooses = not is_test_split(self.split)
        self.from_start = options.from_start
        self._conditions = conditions

        lowest = options.lowest
        if lowest is None and self.metric == usual_metric:
            lowest = usually_lowest
        if lowest is None:
            lowest = self.metric.endswith("loss")
        self._sign = -1 if lowest else 1
        self._criterion = f"{'lowest' if lowest else 'highest'} {self.metric} on {self.split}"

        self.patience = options.patience or math.inf
        if options.patience_fraction:
            self.patience = options.patience_fraction * settings.steps

    def stands(self, best: Best) -> bool:
        """Return whether `best` was chosen by this metric, on this data, with these options, among these models."""
        same_scores = (best.criterion, best.conditions) == (self._criterion, self._conditions)
        return same_scores and best.from_start == self.from_start

    def after(self, best: Best | None, step: int, scores: Mapping[str, float]) -> Best:
        """Return the best checkpoint so far, counting this evaluation. A tie keeps the earlier one."""
        if self.metric not in scores:
            raise UserError(
                f"config.best.metric={self.metric} is not a figure of {self.split}. {closest(self.metric, scores)} "
                "The run goes on from here once that is corrected."
            )
        score = scores[self.metric]
        if best and self.chooses and self.stands(best):
            new, old = self._rank(score), self._rank(best.score)
            if new < old or (new == old and not best.provisional):
                return dataclasses.replace(best, evaluated=step)
        former = best.former if best else ()
        return Best(step, score, self._criterion, step, self._conditions, former=former, from_start=self.from_start)

    def is_worse(self, scores: Mapping[str, float], other: Mapping[str, float]) -> bool:
        """Return whether a model with these `scores` loses to one with the `other`. On a test split, none does."""
        return self.chooses and self._rank(scores[self.metric]) < self._rank(other[self.metric])

    def out_of_patience(self, best: Best | None) -> bool:
        """Return whether training should stop, because `best` has not been beaten for too long."""
        return best is not None and self.stands(best) and best.evaluated - best.step > self.patience

    def _rank(self, score: float) -> float:
        return -math.inf if math.isnan(score) else self._sign * score
