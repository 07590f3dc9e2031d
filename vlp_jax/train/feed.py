"""The Grain pipeline: packs load in worker processes, and a thread stacks each step's and sends them to the devices."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence

import grain
import jax
from absl import flags
from jax.sharding import Mesh

from vlp_jax.console import log
from vlp_jax.data.layout import Pack
from vlp_jax.data.mixing import Contents, Mixture
from vlp_jax.train.mesh import deal

_STEPS_AHEAD = 2
_LARGE_STEP = 2e9  # bytes
_PACKS_AHEAD_PER_WORKER = 4


@contextlib.contextmanager
def feed(mixture: Mixture, workers: int, mesh: Mesh) -> Iterator[Iterator[tuple[Pack, Contents]]]:
    """Yields an iterator over steps. It gives the same steps whatever the number of workers."""

    warned = False

    def gather(loaded: Sequence[tuple[Pack, Contents]]) -> tuple[Pack, Contents]:
        nonlocal warned
        packs, parts = zip(*loaded, strict=True)
        if not warned and (size := sum(array.nbytes for array in jax.tree.leaves(packs))) > _LARGE_STEP:
            warned = True
            log.warning(
                f"A step's packs take {size / 1e9:.0f} GB, and the devices hold up to {_STEPS_AHEAD + 2} steps. "
                "If memory runs out, lower config.packs_per_step."
            )
        totals = {name: sum(getattr(part, name) for part in parts) for name in ("examples", "tokens", "slots")}
        return deal(packs, mesh), dataclasses.replace(parts[-1], **totals)

    flags.FLAGS.mark_as_parsed()  # Grain reads absl flags, and our command line is not absl's.
    packs = grain.MapDataset.source(mixture).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=_PACKS_AHEAD_PER_WORKER)
    steps = packs.mp_prefetch(options, worker_init_fn=_follow_parent).batch(mixture.packs_per_step, batch_fn=gather)
    iterator = iter(grain.experimental.ThreadPrefetchIterDataset(steps, prefetch_buffer_size=_STEPS_AHEAD))
    try:
        yield iterator
    finally:
        iterator.close()


def _follow_parent(worker: int, workers: int) -> None:
    """Leaves Ctrl-C to the trainer, and ends this worker if the trainer is killed."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return

    def watch() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
