"""The data loader: Grain's workers load packs, and a thread stacks each step's and sends them to the devices.

Workers hand packs over in blocks of shared memory, each of which is used again and again. Grain's own way makes a new
block for every array, and faulting its pages in and freeing them costs more than loading the pack does.
"""

import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import secrets
import signal
import threading
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any, cast

import grain
import jax
import numpy as np
from absl import flags
from jax.sharding import Mesh

from vlp_jax.console import log
from vlp_jax.data.packing import Pack, round_up
from vlp_jax.data.streams import Cursor, MinedTask, Mixture, PackStream, Position, Source, StepInfo, source_at
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import Params
from vlp_jax.train.checkpoint.storage import MinedTable
from vlp_jax.train.distributed.hosts import STOP_SIGNALS
from vlp_jax.train.distributed.mesh import local_pack_range, shard_packs
from vlp_jax.train.memory import keep_freed_memory
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.settings import Settings

_STEPS_AHEAD = 2
_FORESEEN_STEPS = 1000
_LARGE_STEP = 2e9  # bytes
_PACKS_AHEAD_PER_WORKER = 4
_SHARED_FOLDER = Path("/dev/shm")  # where Linux keeps the blocks
_HEADER = 64  # bytes, the first of which is 1 from when a worker fills the block until the trainer has read it


class DataLoader(contextlib.ExitStack):
    """The source of each step's packs. Call `renew` before each `next`.

    A checkpoint holds the tables in `mined`, since the weights that made them are gone by then.
    """

    def __init__(
        self,
        recipe: Recipe,
        sources: Sequence[Source],
        settings: Settings,
        runner: PackRunner,
        position: Position,
        mined: Mapping[str, MinedTable],
    ) -> None:
        super().__init__()
        self.mined = dict(mined)
        self._recipe = recipe
        self._sources = sources
        self._settings = settings
        self._runner = runner
        self._position = position
        self._steps: Iterator[tuple[Pack, StepInfo]] | None = None

    def renew(self, params: Params) -> None:
        """Mine for each source that is about to begin an epoch, and start the pipeline again if one did."""
        for source in self._sources:
            epoch = self._position.cursors.get(source.name, Cursor()).epoch
            if source.mined and (source.name not in self.mined or self.mined[source.name].epoch != epoch):
                self.close()
                self._steps = None
                self.mined[source.name] = self._mine(source, epoch, params)
        if self._steps is None:
            settings, mesh = self._settings, self._runner.mesh
            sources = [self._for_this_epoch(source) for source in self._sources]
            local = local_pack_range(settings.packs_per_step, mesh)
            mixture = Mixture(sources, settings.seed, settings.packs_per_step, self._position, settings.steps, local)
            self._steps = self.enter_context(load_steps(mixture, settings.data.workers, mesh))

    def __next__(self) -> tuple[Pack, StepInfo]:
        assert self._steps is not None
        packs, info = next(self._steps)
        self._position = info.after
        return packs, info

    def samples(self) -> dict[str, Pack]:
        """Return an empty pack of each objective that the next steps will train, to compile their programs with."""
        settings, done = self._settings, self._position.step
        steps = range(done + 1, settings.steps + 1)[:_FORESEEN_STEPS]
        sources = {source.objective: source for source in (source_at(n, settings.seed, self._sources) for n in steps)}
        return {name: PackStream(source.task, source.name, settings.seed).empty for name, source in sources.items()}

    def _mine(self, source: Source, epoch: int, params: Params) -> MinedTable:
        began = time.perf_counter()
        rng = np.random.default_rng([self._settings.seed, zlib.crc32(source.name.encode()), epoch])
        table = self._recipe.mine(source, self._runner.using(params), rng)
        log.info(f"Mined {source.name} for epoch {epoch + 1} in {time.perf_counter() - began:.0f} s.")
        return MinedTable(epoch, table)

    def _for_this_epoch(self, source: Source) -> Source:
        if not source.mined:
            return source
        return dataclasses.replace(source, task=cast(MinedTask, source.task).with_mined(self.mined[source.name].table))


@contextlib.contextmanager
def load_steps(mixture: Mixture, workers: int, mesh: Mesh) -> Iterator[Iterator[tuple[Pack, StepInfo]]]:
    """Yield an iterator over the steps' packs, on the devices. The steps are the same with any number of workers.

    Each worker repeats the planning, which is cheap, and loads only its own packs.
    """
    receiver = PackReceiver()
    sender = receiver.sender()
    warned = False

    def gather(loaded: Sequence[tuple[Any, StepInfo]]) -> tuple[Pack, StepInfo]:
        nonlocal warned
        arrived, infos = zip(*loaded, strict=True)
        with receiver.opened(arrived) if workers else contextlib.nullcontext(arrived) as packs:
            size = sum(array.nbytes for array in jax.tree.leaves(packs))
            if size > _LARGE_STEP and not warned:
                warned = True
                log.warning(
                    f"A step's packs take {size / 1e9:.0f} GB, and the devices hold up to {_STEPS_AHEAD + 2} steps. "
                    "If memory runs out, lower config.packs_per_step."
                )
            return shard_packs(packs, mesh), infos[0]  # Stacking copies them.

    flags.FLAGS.mark_as_parsed()  # Grain reads absl flags, and our command line is not absl's.
    packs = grain.MapDataset.source(mixture).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if workers:
        options = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=_PACKS_AHEAD_PER_WORKER)
        parcels = packs.map(lambda loaded: (sender.send(loaded[0]), loaded[1]))
        packs = parcels.mp_prefetch(options, worker_init_fn=_start_worker)
    steps = packs.batch(len(mixture.places), batch_fn=gather)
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
    """Block the stop signals in the threads that start here, and in the workers that those start.

    Terminals and schedulers signal every process of a job, and the trainer needs its workers to finish a step.
    """
    if workers:
        resource_tracker.ensure_running()  # Starting it would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(worker: int, workers: int) -> None:
    """Tune a worker's allocator, and make the worker end if the trainer is killed."""
    parent = multiprocessing.parent_process()
    if parent is None:
        return
    keep_freed_memory()

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@dataclasses.dataclass(frozen=True)
class Parcel:
    """The place in shared memory where a pack lies."""

    block: str
    structure: Any
    places: list[tuple[int, tuple[int, ...], np.dtype]]  # each array's offset, shape and type

    def arrays(self, block: SharedMemory) -> list[np.ndarray]:
        return [np.ndarray(shape, dtype, block.buf, offset) for offset, shape, dtype in self.places]


class PackSender:
    """A worker's end of the shared memory. It never waits: it makes a block whenever none of its own is free."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._blocks: list[SharedMemory] = []
        self._reserved: dict[str, int] = {}

    def send(self, pack: Pack) -> Parcel:
        """Copy a pack into a free block, and return where it lies."""
        arrays, structure = jax.tree.flatten(pack)
        *offsets, size = itertools.accumulate((round_up(array.nbytes, _HEADER) for array in arrays), initial=_HEADER)
        free = (block for block in self._blocks if block.size >= size and not _busy(block)[0])
        block = next(free, None) or self._new_block(size)
        self._reserve(block, size)
        _busy(block)[0] = 1
        places = [(offset, array.shape, array.dtype) for offset, array in zip(offsets, arrays, strict=True)]
        parcel = Parcel(block.name, structure, places)
        for shared, array in zip(parcel.arrays(block), arrays, strict=True):
            shared[...] = array
        return parcel

    def _new_block(self, size: int) -> SharedMemory:
        """Make a block. A power of two suits other objectives' packs too, and unwritten pages take no memory."""
        for number in itertools.count():
            with contextlib.suppress(FileExistsError):
                self._blocks.append(SharedMemory(f"{self._prefix}{number}", create=True, size=1 << size.bit_length()))
                break
        return self._blocks[-1]

    def _reserve(self, block: SharedMemory, size: int) -> None:
        """Claim a block's pages. Writing to one that the system has no room for would silently kill the worker."""
        path = _SHARED_FOLDER / block.name
        if size <= self._reserved.get(block.name, 0) or not path.exists():
            return
        try:
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise UserError(
                f"{_SHARED_FOLDER} has no room for another pack of {size / 1e6:.1f} MB ({error.strerror}). "
                "Enlarge it (in Docker, with --shm-size), or lower config.data.workers; with 0 it is not needed."
            ) from error
        self._reserved[block.name] = size


class PackReceiver:
    """The trainer's end of the shared memory."""

    def __init__(self) -> None:
        self._prefix = f"vlp_{secrets.token_hex(6)}_"
        self._blocks: dict[str, SharedMemory] = {}

    def sender(self) -> PackSender:
        return PackSender(self._prefix)

    @contextlib.contextmanager
    def opened(self, parcels: Sequence[Parcel]) -> Iterator[list[Pack]]:
        """Yield the packs in `parcels`. Copy what is to be kept: afterwards the workers write over them."""
        for parcel in parcels:
            if parcel.block not in self._blocks:
                self._blocks[parcel.block] = SharedMemory(parcel.block)
        blocks = [self._blocks[parcel.block] for parcel in parcels]
        yield [jax.tree.unflatten(parcel.structure, parcel.arrays(self._blocks[parcel.block])) for parcel in parcels]
        for block in blocks:
            _busy(block)[0] = 0

    def remove_blocks(self) -> None:
        """Remove all blocks, once the workers have ended. Numbers have no gaps, so unsent ones are found too."""
        with contextlib.suppress(FileNotFoundError):
            for number in itertools.count():
                SharedMemory(f"{self._prefix}{number}").unlink()


def _busy(block: SharedMemory) -> np.ndarray:
    """Return a writable view of the byte that says whether a block is in use."""
    return np.ndarray(1, np.uint8, block.buf)
