"""The Grain pipeline: packs load in worker processes, and a thread stacks each step's and sends them to the devices."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from multiprocessing import resource_tracker
from typing import Any

import grain
import jax
from absl import flags
from jax.sharding import Mesh

from vlp_jax.console import log
from vlp_jax.data.layout import Pack
from vlp_jax.data.mixing import Contents, Mixture
from vlp_jax.train.allocator import keep_freed_memory
from vlp_jax.train.handover import Receiver
from vlp_jax.train.mesh import deal
from vlp_jax.train.stopping import SIGNALS

_STEPS_AHEAD = 2
_LARGE_STEP = 2e9  # bytes
_PACKS_AHEAD_PER_WORKER = 4


@contextlib.contextmanager
def feed(mixture: Mixture, workers: int, mesh: Mesh) -> Iterator[Iterator[tuple[Pack, Contents]]]:
    """Yields an iterator over steps. It gives the same steps whatever the number of workers."""
    receiver, warned = Receiver(), False
    sender = receiver.sender()

    def gather(loaded: Sequence[tuple[Any, Contents]]) -> tuple[Pack, Contents]:
        nonlocal warned
        arrived, contents = zip(*loaded, strict=True)
        with receiver.opened(arrived) if workers else contextlib.nullcontext(arrived) as packs:
            if not warned and (size := sum(array.nbytes for array in jax.tree.leaves(packs))) > _LARGE_STEP:
                warned = True
                log.warning(
                    f"A step's packs take {size / 1e9:.0f} GB, and the devices hold up to {_STEPS_AHEAD + 2} steps. "
                    "If memory runs out, lower config.packs_per_step."
                )
            return deal(packs, mesh), contents[0]  # Stacking copies them.

    flags.FLAGS.mark_as_parsed()  # Grain reads absl flags, and our command line is not absl's.
    packs = grain.MapDataset.source(mixture).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if workers:
        options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=_PACKS_AHEAD_PER_WORKER)
        parcels = packs.map(lambda loaded: (sender.send(loaded[0]), loaded[1]))
        packs = parcels.mp_prefetch(options, worker_init_fn=_start_worker)
    steps = packs.batch(len(mixture.own), batch_fn=gather)
    with _deaf_to_signals(workers):
        iterator = iter(grain.experimental.ThreadPrefetchIterDataset(steps, prefetch_buffer_size=_STEPS_AHEAD))
        iterator.start_prefetch()
    try:
        yield iterator
    finally:
        iterator.close()
        receiver.remove_blocks()


@contextlib.contextmanager
def _deaf_to_signals(workers: int) -> Iterator[None]:
    """Threads that start here, and the workers that they start, inherit the mask.

    Terminals and schedulers signal every process of a job, and the trainer needs its workers to finish a step.
    """
    if workers:
        resource_tracker.ensure_running()  # Starting it would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(worker: int, workers: int) -> None:
    """Also ends this worker if the trainer is killed."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    keep_freed_memory()

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
