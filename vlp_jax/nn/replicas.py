"""Inference on several devices: each holds a copy of the weights, and takes one batch of every group.

A group runs as one program, which is compiled once however many devices there are. Each device computes just what a
single one would, so a result does not depend on their number.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vlp_jax.iterators import batched
from vlp_jax.nn.parameters import Params, put_on_devices

Batch = Any  # an array, or nested tuples and dicts of arrays
_Key = TypeVar("_Key")


def local_mesh() -> Mesh:
    """Return a mesh of this process's devices."""
    return Mesh(np.array(jax.local_devices()), ("data",))


def for_all_devices(count: int) -> int:
    """Return how many inputs to take at a time, if one device should get `count`."""
    return count * local_mesh().size


def warm_up_counts(size: int) -> list[int]:
    """Return numbers of inputs that reach every form of a program whose batches hold `size`.

    The forms are for a single input, for one batch, and for a batch on each device.
    """
    return sorted({1, min(2, size), for_all_devices(size) if local_mesh().size > 1 else 1})


class Program:
    """A pure function of parameters and a batch, with its compiled forms. Logs and profiles show its `name`."""

    def __init__(self, name: str, function: Callable[[Params, Batch], Any]) -> None:
        def on_one(params: Params, batch: Batch) -> Any:
            return function(params, batch)

        def on_each(params: Params, shard: Batch) -> Any:
            batch = jax.tree.map(lambda rows: rows[0], shard)
            return jax.tree.map(lambda array: array[None], function(params, batch))

        def on_mesh(mesh: Mesh) -> Any:
            whole, by_device = PartitionSpec(), PartitionSpec(mesh.axis_names)
            sharded = jax.shard_map(on_each, mesh=mesh, in_specs=(whole, by_device), out_specs=by_device)
            return jax.jit(sharded, out_shardings=NamedSharding(mesh, whole) if mesh.is_multi_process else None)

        on_one.__name__ = on_each.__name__ = name
        self.on_one = jax.jit(on_one)
        self.on_mesh = functools.cache(on_mesh)


class Replicas:
    """A network's weights on the devices, and the means to run a `Program` over a stream of batches with them.

    Without a `mesh`, it uses this process's devices, and copies the weights when they are first needed. A lone batch,
    such as a query, then runs on the first device and waits for no other.

    With a run's `mesh`, the weights are copied at once and every batch runs on the mesh. All of the run's processes
    must make the same calls, and all get every result. Each reads only the values of its own devices' batches.
    """

    def __init__(self, weights: Mapping[str, Any], mesh: Mesh | None = None) -> None:
        self.mesh = mesh or local_mesh()
        self._weights = weights
        self._always_together = mesh is not None
        self._on_all = self._replicate(weights) if self._always_together else None

    @functools.cached_property
    def on_first(self) -> Params:
        """The weights on the first device."""
        return put_on_devices(self._weights, None)

    def map(self, program: Program, batches: Iterable[tuple[_Key, Batch]]) -> Iterator[tuple[_Key, Any]]:
        """Yield each key with its batch's result as NumPy arrays, in order.

        Consecutive batches of one shape form a group. While a group runs, the next is read from `batches`.
        """
        running: Iterable[tuple[_Key, Any]] = ()
        for _, alike in itertools.groupby(batches, lambda item: _shapes(item[1])):
            together = self._always_together
            for group in batched(alike, self.mesh.size):
                together = together or len(group) > 1  # A last batch that is left over needs no program of its own.
                keys, inputs = zip(*group, strict=True)
                if together:
                    results = _fetch_rows(self._start_group(program, inputs))
                else:
                    results = _fetch(self._start_one(program, inputs[0]))
                yield from running
                running = zip(keys, results, strict=False)
        yield from running

    def map_rows(
        self, program: Program, rows: Iterable[np.ndarray], size: int, *, pad_single: bool = False
    ) -> Iterator[np.ndarray]:
        """Yield the result for each row, from a program that maps a stack of `size` rows to a stack of results.

        If there is only one row in all, it is a stack of its own, unless `pad_single` is set.
        """

        def stacks() -> Iterator[tuple[int, np.ndarray]]:
            for number, batch in enumerate(batched(rows, size)):
                is_single = number == 0 and len(batch) == 1 and not pad_single
                spare = 0 if is_single else size - len(batch)
                yield len(batch), np.stack(batch + [np.zeros_like(batch[0])] * spare)

        for count, results in self.map(program, stacks()):
            yield from results[:count]

    def _start_one(self, program: Program, batch: Batch) -> Any:
        """Start a batch on the first device. The first program is compiled while the weights are copied there."""
        if "on_first" not in vars(self):
            with ThreadPoolExecutor(1) as pool:
                copying = pool.submit(lambda: self.on_first)
                program.on_one.lower(dict(self._weights), batch).compile()
                copying.result()
        return program.on_one(self.on_first, batch)

    def _start_group(self, program: Program, batches: Sequence[Batch]) -> Any:
        """Start a batch on each device, and return the results on a leading axis. A spare device gets zeros."""
        sharding = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))

        def shard(*arrays: np.ndarray) -> jax.Array:
            def of_device(index: Any) -> np.ndarray:
                device = index[0].start or 0
                return np.asarray(arrays[device] if device < len(arrays) else np.zeros_like(arrays[0]))[None]

            return jax.make_array_from_callback((self.mesh.size, *arrays[0].shape), sharding, of_device)

        if self._on_all is None:
            self._on_all = self._replicate(self.on_first)
        return program.on_mesh(self.mesh)(self._on_all, jax.tree.map(shard, *batches))

    def _replicate(self, weights: Mapping[str, Any]) -> Params:
        return put_on_devices(weights, NamedSharding(self.mesh, PartitionSpec()))


def _shapes(batch: Batch) -> list[tuple[tuple[int, ...], np.dtype]]:
    return [(array.shape, array.dtype) for array in jax.tree.leaves(batch)]


def _fetch(result: Any) -> Iterator[Any]:
    """Yield one device's result. As a generator, this waits for the device only when it is read."""
    yield jax.device_get(result)


def _fetch_rows(results: Any) -> Iterator[Any]:
    """Yield each device's result of a group."""
    leaves, structure = jax.tree.flatten(jax.device_get(results))
    for row in zip(*leaves, strict=True):
        yield jax.tree.unflatten(structure, row)
