"""The stages that feed a network: loading items ahead of it, batching them, and passing on those that failed."""

import collections
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

# Decoding a JPEG holds the GIL for a tenth of its time, so more threads would only wait. A few also hide a slow disk.
THREADS = min(12, max(4, os.cpu_count() or 1))

_Item = TypeVar("_Item")
_Loaded = TypeVar("_Loaded")


def batched(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """Yield lists of `size` items, and then the rest, as `itertools.batched` does from Python 3.12."""
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def load_ahead(
    load: Callable[[_Item], _Loaded], items: Iterable[_Item], ahead: int = 32
) -> Generator[_Loaded, None, None]:
    """Yield `load` of each item in order, while threads load up to `ahead` further ones.

    An error in `load` is raised in the place of its result. Once the caller stops reading, no further load begins.
    """
    pool = ThreadPoolExecutor(THREADS, "load_ahead")
    queue: collections.deque[Future[_Loaded]] = collections.deque()
    try:
        for item in items:
            queue.append(pool.submit(load, item))
            if len(queue) > ahead:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()
    finally:
        # It does not wait, since the garbage collector may close a generator in one of the pool's own threads.
        pool.shutdown(wait=False, cancel_futures=True)


def map_arrays(
    function: Callable[[Iterator[np.ndarray]], Iterable[Any]], inputs: Iterable[tuple[_Item, Any]]
) -> Iterator[tuple[_Item, Any]]:
    """Yield each key with the result for its array, in order. `function` turns a stream of arrays into their results.

    Anything else in an array's place, such as the reason why a file cannot be read, is passed on as it is. It overtakes
    the results that are still being computed.
    """
    keys: collections.deque[_Item] = collections.deque()
    others: list[tuple[_Item, Any]] = []

    def arrays() -> Iterator[np.ndarray]:
        for key, value in inputs:
            if isinstance(value, np.ndarray):
                keys.append(key)
                yield value
            else:
                others.append((key, value))

    for result in function(arrays()):
        yield from others
        others.clear()
        yield keys.popleft(), result
    yield from others
