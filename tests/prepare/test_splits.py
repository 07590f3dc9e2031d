import pytest

from vlp_jax.data.formats.entries import ImageEntry
from vlp_jax.prepare.options import SplitSettings
from vlp_jax.prepare.plan import draw_splits, has_splits


def entries(count, split=None):
    return [ImageEntry(f"{number}.jpg", split, {}) for number in range(count)]


@pytest.mark.parametrize(
    ("count", "settings", "sizes"),
    [
        (1, SplitSettings(), {"train": 1}),
        (2, SplitSettings(), {"train": 1, "val": 1}),
        (3, SplitSettings(), {"train": 1, "val": 1, "test": 1}),
        (200, SplitSettings(), {"train": 160, "val": 20, "test": 20}),
        (200, SplitSettings(val_fraction=0.25, test_fraction=0), {"train": 150, "val": 50}),
    ],
)
def test_each_image_is_in_one_split(count, settings, sizes):
    splits = draw_splits(entries(count), settings)
    assert {name: len(members) for name, members in splits.items()} == sizes
    assert len({entry.name for members in splits.values() for entry in members}) == count


def test_the_draw_follows_the_seed_and_not_the_order():
    drawn = draw_splits(entries(50), SplitSettings(seed=1))
    assert drawn == draw_splits(entries(50)[::-1], SplitSettings(seed=1))
    assert drawn["val"] != draw_splits(entries(50), SplitSettings(seed=2))["val"]


def test_a_source_that_holds_nothing_out_has_no_splits():
    assert [has_splits(entries(2, split)) for split in (None, "train", "test")] == [False, False, True]
