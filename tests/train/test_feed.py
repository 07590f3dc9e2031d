import shutil

import jax
import numpy as np
import pytest

from vlp_jax.data.mixing import Mixture, Position
from vlp_jax.errors import UserError
from vlp_jax.train.feed import feed
from vlp_jax.train.mesh import make_mesh


def steps_of(sources, workers, start=None):
    with feed(Mixture(sources, 0, 2, start or Position(), 25), workers, make_mesh(3)) as steps:
        return [(jax.device_get(packs), contents) for packs, contents in steps]


def test_any_number_of_workers_gives_the_same_steps(tiny_recipe):
    sources = tiny_recipe()[0].sources()
    alone = steps_of(sources, 0)
    assert len(alone) == 25
    assert max(cursor.epoch for cursor in alone[-1][1].after.cursors.values()) > 0
    for packs, contents in alone:
        assert packs["real"].sum(1).astype(bool).tolist() == [True, True, False]
        assert contents.examples == packs["real"].sum()
        assert contents.tokens == sum((packs[stream]["segments"] > 0).sum() for stream in ("text", "regions"))

    for expected, found in ((alone, steps_of(sources, 1)), (alone[7:], steps_of(sources, 3, alone[6][1].after))):
        assert [contents for _, contents in found] == [contents for _, contents in expected]
        jax.tree.map(np.testing.assert_array_equal, [packs for packs, _ in found], [packs for packs, _ in expected])


def test_a_workers_error_reaches_the_user_as_it_is(tiny_recipe, make_dataset):
    path = make_dataset(seed=9)
    sources = tiny_recipe({"data.path": path})[0].sources()
    shutil.copy(f"{path}/dataset.json", f"{path}/train/00000/images.array_record")
    with pytest.raises(UserError, match=r"images\.array_record is damaged"):
        steps_of(sources, 1)
