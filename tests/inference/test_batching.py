"""Sizes are rounded up to few buckets."""

from vlp_jax.inference.batching import Buckets


def test_a_size_gets_the_smallest_bucket_that_holds_it_or_else_the_largest():
    assert [Buckets.doubling(16).fit(size) for size in (0, 16, 17, 1000)] == [16, 16, 32, 1024]
    assert [Buckets.doubling(16, largest=77).fit(size) for size in (64, 65, 500)] == [64, 77, 77]
    assert [Buckets(1, 4, largest=3).fit(size) for size in (1, 2, 4)] == [1, 3, 3]


def test_examples_are_grouped_by_bucket():
    assert [group.tolist() for group in Buckets.doubling(4).group([9, 1, 4, 16, 5])] == [[1, 2], [4], [0, 3]]
    assert Buckets.doubling(4).group([]) == []
