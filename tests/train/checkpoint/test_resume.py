"""Stopped and resumed = unbroken, for every config."""

import signal

import numpy as np
import pytest

from tests.cases import in_turn
from tests.report.pages import assert_examples_are_drawn
from tests.train.predicted import assert_predictions_give_the_scores
from tests.train.runs import arguments, assert_identical, entries, sharing_steps, signalled, weights
from vlp_jax import catalogue
from vlp_jax.main import main
from vlp_jax.train.checkpoint.storage import read_mined, read_progress, saved_steps
from vlp_jax.train.distributed import mesh

pytestmark = pytest.mark.slow

STEPS, STOP = 7, 3
FEW_STEPS = {"steps": STEPS, "log_every": 1, "eval_every": 2, "checkpoint_every": 0, "final_splits": ""}
FEW_STEPS |= {"keep.predictions": "all"}
HALF = {"precision": "float16", "stability.growth_interval": 2, "stability.loss_scale": 2**12}
DROPOUT = {"model.dropout": 0.1}
SLOWEST = {"mabsa_pretrain", "uniter_pretrain", "oscar_retrieval"}
SPECIAL = {
    "retrieval": {"examples_per_pack": 24},  # Three steps an epoch, so it mines before and after the stop.
    "oscar_caption": HALF,
    "affection": {"optimizer.learning_rate": 1e-6, "best.patience": 3, "data.max_contexts": 1},
}


@pytest.mark.parametrize("recipe", in_turn(catalogue.recipes(), always=catalogue.recipes().keys() - SLOWEST))
def test_a_demo_that_is_stopped_and_resumed_equals_an_unbroken_one(recipe, tiny_config, tmp_path, monkeypatch):
    """The demo's own model and objectives, with dropout, and on so little data that epochs end."""
    monkeypatch.setattr(mesh, "make_mesh", lambda real=mesh.make_mesh: real(1))
    data = {"data.path": tiny_config((), recipe)["data.path"]}
    settings = FEW_STEPS | data | ({} if recipe in ("clip", "clip4mc") else DROPOUT) | SPECIAL.get(recipe, {})
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    with sharing_steps():  # The resumed run alone must build all that it needs again.
        assert main(arguments(recipe, unbroken, settings)) == 0
        with signalled(STOP):
            assert main(arguments(recipe, broken, settings)) == 128 + signal.SIGTERM
    assert saved_steps(broken)[-1] == entries(broken)[-1]["step"] == STOP
    halfway, mined = weights(broken), read_mined(broken, STOP)

    assert main(arguments(recipe, broken, settings)) == 0

    assert_identical(broken, unbroken)
    assert_predictions_give_the_scores(broken)
    assert_examples_are_drawn(broken)
    last = saved_steps(broken)[-1]
    assert read_progress(broken, last) == read_progress(unbroken, last)
    assert any(not np.array_equal(weight, halfway[path]) for path, weight in weights(broken).items())
    if recipe == "retrieval":
        assert mined["itm/main"].epoch < read_mined(broken, last)["itm/main"].epoch
    if recipe == "oscar_caption":
        assert len({entry["train/loss_scale"] for entry in entries(broken)}) > 2
    if recipe == "affection":
        assert read_progress(broken, last).best.step < STOP < last < STEPS
