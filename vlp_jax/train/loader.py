"""The Grain pipeline: packs load in worker processes, and a thread stacks each step's and sends them to the devices."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import resource_tracker
from typing import Any, cast

import grain
import jax
import numpy as np
from absl import flags
from jax.sharding import Mesh

from vlp_jax.console import log
from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import Cursor, MinedTask, Mixture, Position, Source, StepInfo
from vlp_jax.nn.parameters import Params
from vlp_jax.train.allocator import keep_freed_memory
from vlp_jax.train.checkpoint.reading import Mined
from vlp_jax.train.distributed.mesh import deal, own_places
from vlp_jax.train.distributed.stopping import SIGNALS
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.runner import PackRunner
from vlp_jax.train.settings import Settings
from vlp_jax.train.shared_memory import Receiver

_STEPS_AHEAD = 2
_LARGE_STEP = 2e9  # bytes
_PACKS_AHEAD_PER_WORKER = 4


@contextlib.contextmanager
def feed(mixture: Mixture, workers: int, mesh: Mesh) -> Iterator[Iterator[tuple[Pack, StepInfo]]]:
    """Yields an iterator over steps. It gives the same steps whatever the number of workers."""
    receiver, warned = Receiver(), False
    sender = receiver.sender()

    def gather(loaded: Sequence[tuple[Any, StepInfo]]) -> tuple[Pack, StepInfo]:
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


class DataLoader(contextlib.ExitStack):
    """Call `renew` before each `next`. A checkpoint holds `mined`, since the weights that made it are gone by then."""

    def __init__(
        self,
        recipe: Recipe,
        sources: Sequence[Source],
        settings: Settings,
        runner: PackRunner,
        position: Position,
        mined: Mapping[str, Mined],
    ) -> None:
        super().__init__()
        self._recipe, self._sources, self._settings, self._mesh = recipe, sources, settings, runner.mesh
        self._position, self.mined, self._runner = position, dict(mined), runner
        self._steps: Iterator[tuple[Pack, StepInfo]] | None = None

    def renew(self, params: Params) -> None:
        """Mines for each source that is about to begin an epoch, and restarts the pipeline if there was one."""
        for source in self._sources:
            epoch = self._position.cursors.get(source.name, Cursor()).epoch
            if source.mined and (source.name not in self.mined or self.mined[source.name].epoch != epoch):
                self.close()
                self._steps, self.mined[source.name] = None, self._mine(source, epoch, params)
        if self._steps is None:
            settings, sources = self._settings, [self._for_this_epoch(source) for source in self._sources]
            own = own_places(settings.packs_per_step, self._mesh)
            mixture = Mixture(sources, settings.seed, settings.packs_per_step, self._position, settings.steps, own)
            self._steps = self.enter_context(feed(mixture, settings.data.workers, self._mesh))

    def __next__(self) -> tuple[Pack, StepInfo]:
        assert self._steps is not None
        packs, contents = next(self._steps)
        self._position = contents.after
        return packs, contents

    def _mine(self, source: Source, epoch: int, params: Params) -> Mined:
        began = time.perf_counter()
        rng = np.random.default_rng([self._settings.seed, zlib.crc32(source.name.encode()), epoch])
        table = self._recipe.mine(source, self._runner.using(params), rng)
        log.info(f"Mined {source.name} for epoch {epoch + 1} in {time.perf_counter() - began:.0f} s.")
        return Mined(epoch, table)

    def _for_this_epoch(self, source: Source) -> Source:
        if not source.mined:
            return source
        return dataclasses.replace(source, task=cast(MinedTask, source.task).with_mined(self.mined[source.name].table))
