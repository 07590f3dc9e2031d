import dataclasses
import math

import pytest

from vlp_jax.errors import UserError
from vlp_jax.train.checkpoint.best import BestSelector, is_test_split
from vlp_jax.train.settings import Settings


def selector(**best):
    return BestSelector(Settings(recipe="", steps=100, best=best), "acc")


def history(chooser, scores, best=None):
    """After each evaluation, ten steps apart: the best step, and whether the run would stop."""
    found = []
    for number, score in enumerate(scores, 1):
        best = chooser.after(best, 10 * number, {"acc": score, "loss": score})
        found.append((best.step, chooser.out_of_patience(best)))
    return found


def test_the_first_of_the_highest_scores_is_the_best_and_nan_is_the_worst():
    assert history(selector(), [math.nan, 0, 2, 2, math.nan, 1]) == [(s, False) for s in (10, 20, 30, 30, 30, 30)]


@pytest.mark.parametrize(
    ("best", "step"),
    [({"metric": "loss"}, 20), ({"lowest": True}, 20), ({}, 30), ({"metric": "loss", "lowest": False}, 30)],
)
def test_less_is_better_for_a_loss_or_when_told(best, step):
    assert history(selector(**best), [2, 1, 3])[-1][0] == step


@pytest.mark.parametrize("best", [{"patience": 20}, {"patience_fraction": 0.2}])
def test_a_run_stops_once_more_than_its_patience_has_passed(best):
    assert [stops for _, stops in history(selector(**best), [1, 0, 2, 2, 1, 1])] == [False] * 5 + [True]


def test_another_criterion_starts_afresh():
    stale = selector().after(selector().after(None, 1, {"acc": 9}), 50, {"acc": 0})
    other = selector(metric="loss", patience=5)
    assert selector(patience=5).out_of_patience(stale) and not other.out_of_patience(stale)
    assert other.after(stale, 60, {"loss": 99}).step == 60


def test_an_unknown_metric_is_named_with_the_closest():
    with pytest.raises(UserError, match=r"best.metric=acx is not a figure of val. Did you mean acc"):
        selector(metric="acx").after(None, 1, {"acc": 1})


def test_other_validation_data_starts_afresh_and_a_provisional_best_loses_a_tie():
    settings = Settings(recipe="", steps=100)
    old, new = (BestSelector(settings, "acc", conditions=conditions) for conditions in ("old", "new"))
    stale = old.after(None, 1, {"acc": 9})
    assert old.stands(stale) and not new.stands(stale) and new.after(stale, 2, {"acc": 0}).step == 2
    again = dataclasses.replace(new.after(None, 1, {"acc": 5}), provisional=True)
    assert [step for step, _ in history(new, [4, 5, 5], again)] == [1, 20, 20]


@pytest.mark.parametrize("split", ["test", "test2014", "coco_test", "TestB"])
def test_a_test_split_chooses_nothing(split):
    chooser = BestSelector(Settings(recipe="", eval_split=split, best={"patience": 1}), "acc")
    assert history(chooser, [3, 2, 1]) == [(10, False), (20, False), (30, False)]
    assert not is_test_split("latest")
