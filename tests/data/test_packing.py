import zlib

import numpy as np
import pytest

from vlp_jax.data.packing import PackShape, Rows, choose_rows, plan_packs


@pytest.mark.parametrize("seed", range(60))
def test_every_example_is_placed_once_and_whole(seed):
    rng = np.random.default_rng(seed)
    streams = {f"s{i}": Rows(int(rng.integers(1, 6)), int(rng.integers(1, 40))) for i in range(rng.integers(1, 4))}
    shape = PackShape(int(rng.integers(1, 20)), streams, {"scored": int(rng.integers(1, 30))} if seed % 2 else {})
    count = int(rng.integers(1, 200))
    needs = {name: rng.integers(seed % 3 > 0, rows.length + 1, count) for name, rows in streams.items()}
    needs |= {name: rng.integers(0, capacity + 1, count) for name, capacity in shape.lists.items()}

    packs = plan_packs(needs, shape)

    assert sorted(np.concatenate([pack.members for pack in packs])) == list(range(count))
    for pack in packs:
        assert 1 <= len(pack.members) <= shape.examples
        assert all(needs[name][pack.members].sum() <= capacity for name, capacity in shape.lists.items())
        for name, rows in streams.items():
            taken = np.zeros(rows.slots, int)
            for start, length in zip(pack.starts[name], needs[name][pack.members], strict=True):
                assert start % rows.length + length <= rows.length
                taken[start : start + length] += 1
            assert taken.max() <= 1
            assert taken.sum() == needs[name][pack.members].sum()


@pytest.mark.parametrize("regions", ["detected", "fixed"])
def test_flickr_lengths_fill_the_packs_at_the_size_asked_for(regions):
    rng, count = np.random.default_rng(0), 8000
    counts = np.clip(rng.lognormal(np.log(10), 1.33, count), 10, 100) if regions == "detected" else np.full(count, 36)
    needs = {"text": 2 + np.clip(rng.gamma(9, 13 / 9, count), 2, 60).astype(int), "regions": 1 + counts.astype(int)}
    shape = PackShape(104, {name: choose_rows(need, need.max(), 88) for name, need in needs.items()})

    packs = plan_packs(needs, shape)

    assert sum(need.sum() for need in needs.values()) / (len(packs) * shape.slots) > 0.96
    assert count / len(packs) == pytest.approx(88, rel=0.04)


def test_the_last_pack_is_not_nearly_empty():
    packs = plan_packs({"text": np.full(21, 4)}, PackShape(16, {"text": Rows(1, 40)}))
    assert [len(pack.members) for pack in packs] == [10, 6, 5]


def test_an_example_longer_than_a_row_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        plan_packs({"text": np.array([3, 9])}, PackShape(4, {"text": Rows(4, 8)}))


def test_plans_are_the_ones_that_stored_cursors_point_into():
    steps = np.arange(300)
    needs = {"text": 3 + steps * 7 % 13, "regions": 2 + steps**2 % 23, "scored": 1 + steps % 3}
    packs = plan_packs(needs, PackShape(16, {"text": Rows(4, 24), "regions": Rows(4, 32)}, {"scored": 24}))
    assert zlib.crc32(repr([pack.members.tolist() for pack in packs]).encode()) == 300829231


@pytest.mark.parametrize("seed", range(20))
def test_groups_stay_in_one_pack_and_their_sequences_never_overlap_or_span_rows(seed):
    rng = np.random.default_rng(seed)
    group, count, longest = int(rng.integers(2, 40)), int(rng.integers(1, 60)), int(rng.integers(3, 90))
    needs = {name: rng.integers(1, longest + 1, (count, group)) for name in ("text", "regions")}
    rows = {name: choose_rows(need, longest, int(rng.integers(1, 6))) for name, need in needs.items()}
    for need in needs.values():
        need[0] = longest  # The worst group must fit too.
    placements = plan_packs(needs, PackShape(6, rows))
    assert sorted(np.concatenate([placement.members for placement in placements])) == list(range(count))
    for placement in placements:
        assert len(placement.members) <= 6
        for name, starts in placement.starts.items():
            ends, order = (starts + needs[name][placement.members]).ravel(), starts.argsort(axis=None)
            assert (starts.ravel()[order][1:] >= ends[order][:-1]).all() and ends.max() <= rows[name].slots
            assert (starts.ravel() // rows[name].length == (ends - 1) // rows[name].length).all()


def test_examples_whose_totals_fit_one_pack_and_whose_rows_do_not_make_two_even_packs():
    packs = plan_packs({"text": np.full(9, 4)}, PackShape(16, {"text": Rows(4, 9)}))
    assert [len(pack.members) for pack in packs] == [5, 4]
