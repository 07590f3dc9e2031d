"""Which checkpoint is the best, and whether a run has gone on for too long without a better one."""

import dataclasses
import math
from collections.abc import Mapping

from vlp_jax.errors import UserError, closest
from vlp_jax.train.settings import Settings


@dataclasses.dataclass(frozen=True)
class Best:
    step: int
    score: float
    criterion: str
    evaluated: int  # the step of the latest evaluation


class Selector:
    def __init__(self, settings: Settings, usual_metric: str, usually_lowest: bool | None = None) -> None:
        best, self.split, self.metric = settings.best, settings.eval_split, settings.best.metric or usual_metric
        lowest = usually_lowest if best.lowest is None and self.metric == usual_metric else best.lowest
        self._sign = -1 if (self.metric.endswith("loss") if lowest is None else lowest) else 1
        self._criterion = f"{'lowest' if self._sign < 0 else 'highest'} {self.metric} on {self.split}"
        self.patience = best.patience_fraction * settings.steps if best.patience_fraction else best.patience or math.inf

    def after(self, best: Best | None, step: int, scores: Mapping[str, float]) -> Best:
        """Of equal scores the first wins. Another criterion than that of `best` starts the search afresh."""
        if self.metric not in scores:
            raise UserError(
                f"config.best.metric={self.metric} is not a figure of {self.split}. {closest(self.metric, scores)} "
                "The run goes on from here once that is corrected."
            )
        score = scores[self.metric]
        if best is None or best.criterion != self._criterion or self._rank(score) > self._rank(best.score):
            return Best(step, score, self._criterion, step)
        return dataclasses.replace(best, evaluated=step)

    def exhausted(self, best: Best | None) -> bool:
        return best is not None and best.criterion == self._criterion and best.evaluated - best.step > self.patience

    def _rank(self, score: float) -> float:
        return -math.inf if math.isnan(score) else self._sign * score
