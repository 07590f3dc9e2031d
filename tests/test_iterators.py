"""Items are loaded ahead in threads, and keep their order."""

import itertools
import threading

import numpy as np
import pytest

from vlp_jax.iterators import batched, load_ahead, map_arrays


def test_the_last_batch_holds_the_rest():
    assert list(batched(range(5), 2)) == [[0, 1], [2, 3], [4]]


def test_items_load_side_by_side_and_come_in_order():
    meeting = threading.Barrier(3, timeout=60)  # It breaks unless three loads are under way together.

    def load(number):
        meeting.wait()
        return -number

    assert list(load_ahead(load, range(6))) == [0, -1, -2, -3, -4, -5]


def test_only_so_many_items_are_taken_ahead():
    numbers = itertools.count()
    assert next(load_ahead(str, numbers, ahead=5)) == "0"
    assert next(numbers) == 6


def test_an_error_comes_in_the_place_of_its_result():
    results = load_ahead(lambda number: 6 // number, [3, 2, 0, 1])
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_reason_takes_no_room_in_a_batch_and_overtakes_it():
    def totals(arrays):
        return (sum(batch) for batch in batched(arrays, 2) for _ in batch)

    inputs = {"a": np.array(1), "b": "damaged", "c": np.array(2), "d": np.array(4), "e": "empty"}
    assert list(map_arrays(totals, inputs.items())) == [("b", "damaged"), ("a", 3), ("c", 3), ("e", "empty"), ("d", 4)]
