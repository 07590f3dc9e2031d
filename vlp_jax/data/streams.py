"""From tasks to the packs of every training step.

A `Task` says how large its examples are, and loads them. A `PackStream` turns a task into an endless sequence of
packs: it shuffles each epoch, cuts it into windows, and plans one window at a time. A `Mixture` picks a stream for each
step. All of it is a function of the seed, so a `Cursor` into each stream is all that a resumed run needs.
"""

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from vlp_jax.data.packing import Pack, PackShape, empty_pack_like, plan_packs

_WINDOW_PACKS = 128  # Only a window's last packs are part empty, so this bounds their share.
_SHUFFLING, _DRAWING, _LOADING, _PROBING = 1, 2, 3, 4  # what a random generator is for, as a part of its seed


@dataclasses.dataclass(frozen=True)
class PackPlan:
    """What a task needs to know in order to load one pack."""

    drawn: dict[str, np.ndarray]  # the rows of `Task.draw` that are in this pack
    starts: dict[str, np.ndarray]  # per token stream, each sequence's first slot

    @property
    def examples(self) -> int:
        return len(next(iter(self.starts.values())))

    @property
    def tokens(self) -> int:
        return sum(int(self.drawn[stream].sum()) for stream in self.starts)


class Task(Protocol):
    """One objective's view of one split. It is pickled to worker processes, and uses no JAX."""

    @property
    def shape(self) -> PackShape: ...

    @property
    def fingerprint(self) -> str:
        """A text that changes when the data does, and not when it is moved."""

    def __len__(self) -> int: ...

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Make the random choices that affect size, without reading data.

        Return what each example needs of each stream and list of `shape`, under that name, and anything else that
        `load` should know. If an example is a group of sequences, its streams have a column for each. For
        `pack_runner.collect`, also return `examples` under the name "example".
        """

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        """Read the examples, make the remaining random choices, and lay out the pack. Several threads may call it."""


class MinedTask(Task, Protocol):
    """A task whose examples depend on a table that the model makes before each epoch, such as hard negatives."""

    def with_mined(self, table: np.ndarray) -> Task:
        """Return this task for one epoch. Its shape does not depend on the table."""


class Cursor(NamedTuple):
    """The place of one pack in a stream."""

    epoch: int = 0
    window: int = 0
    pack: int = 0

    @property
    def begins_epoch(self) -> bool:
        return self.window == 0 and self.pack == 0


class PackStream:
    """One task's packs, epoch after epoch. Each is a function of the seed, the stream's name and its cursor."""

    def __init__(self, task: Task, name: str, seed: int) -> None:
        self.task = task
        self._entropy = [seed, zlib.crc32(name.encode())]
        self._window_size = _WINDOW_PACKS * task.shape.examples
        self._order = functools.lru_cache(1)(self._shuffle)
        self._window = functools.lru_cache(1)(self._plan_window)

    def plan(self, cursor: Cursor) -> PackPlan:
        plans = self._window(cursor.epoch, cursor.window)
        # A saved cursor may lie past the end, if the release that saved it drew other negatives for this window.
        return plans[min(cursor.pack, len(plans) - 1)]

    def load(self, cursor: Cursor, plan: PackPlan | None = None) -> Pack:
        """Load the pack at a cursor. Passing its `plan` spares its window being planned again."""
        return self.task.load(plan or self.plan(cursor), self._rng(_LOADING, *cursor))

    @functools.cached_property
    def empty(self) -> Pack:
        """A pack without examples. It is made from a loaded one, since only that tells which arrays there are."""
        first = self.task.draw(np.zeros(1, np.int32), self._rng(_PROBING))
        (placement,) = plan_packs(first, self.task.shape)
        return empty_pack_like(self.task.load(PackPlan(first, placement.starts), self._rng(_PROBING)))

    def after(self, cursor: Cursor) -> Cursor:
        """Return the cursor of the next pack."""
        epoch, window, pack = cursor
        if pack + 1 < len(self._window(epoch, window)):
            return Cursor(epoch, window, pack + 1)
        if (window + 1) * self._window_size < len(self.task):
            return Cursor(epoch, window + 1, 0)
        return Cursor(epoch + 1, 0, 0)

    def first_epoch(self) -> Iterator[Cursor]:
        cursor = Cursor()
        while cursor.epoch == 0 and len(self.task):
            yield cursor
            cursor = self.after(cursor)

    def _rng(self, purpose: int, *place: int) -> np.random.Generator:
        return np.random.default_rng([*self._entropy, purpose, *place])

    def _shuffle(self, epoch: int) -> np.ndarray:
        return self._rng(_SHUFFLING, epoch).permutation(np.arange(len(self.task), dtype=np.int32))

    def _plan_window(self, epoch: int, window: int) -> list[PackPlan]:
        examples = self._order(epoch)[window * self._window_size :][: self._window_size]
        drawn = self.task.draw(examples, self._rng(_DRAWING, epoch, window))
        return [
            PackPlan({name: column[placement.members] for name, column in drawn.items()}, placement.starts)
            for placement in plan_packs(drawn, self.task.shape)
        ]


@dataclasses.dataclass(frozen=True)
class Source:
    """One objective on one data set. Sources of one objective have one pack shape, so that it compiles once."""

    objective: str
    dataset: str
    task: Task
    weight: float
    mined: bool = False  # Each epoch needs a table that the model makes just before it. Its task is a `MinedTask`.
    in_turn: bool = False  # If all sources are, they take a step each in their order, and are not drawn by weight.

    @property
    def name(self) -> str:
        return f"{self.objective}/{self.dataset}"


@dataclasses.dataclass(frozen=True)
class Position:
    """Where the data stands once `step` steps are done."""

    step: int = 0
    cursors: Mapping[str, Cursor] = dataclasses.field(default_factory=dict)

    @property
    def epoch(self) -> int:
        """The epoch, from 0, of the last pack that was read from the source that has come furthest."""
        epochs = [cursor.epoch - 1 if cursor.begins_epoch else cursor.epoch for cursor in self.cursors.values()]
        return max(epochs, default=0)


@dataclasses.dataclass(frozen=True)
class StepInfo:
    """What the host needs to know of a step."""

    objective: str
    source: str
    examples: int
    tokens: int
    slots: int
    after: Position


def source_at(step: int, seed: int, sources: Sequence[Source]) -> Source:
    """Return the source that a step trains on. Every process gets the same one, without communicating."""
    if all(source.in_turn for source in sources):
        return sources[(step - 1) % len(sources)]
    ordered = sorted(sources, key=lambda source: source.name)
    weights = np.array([source.weight for source in ordered])
    return ordered[np.random.default_rng([seed, step]).choice(len(ordered), p=weights / weights.sum())]


class _StepPlan(NamedTuple):
    packs: list[tuple[Cursor, PackPlan]]
    info: StepInfo


class Mixture:
    """One process's packs of steps `start.step + 1` to `steps`, by number and each with its `StepInfo`.

    It is a Grain source. `places` are that process's places in a step. Those beyond `packs_per_step` get empty packs.
    A pack's cursor depends on all earlier packs, so reading walks forward through every plan, which touches no data.
    That is cheap for the rising numbers that a worker asks for. It is not thread-safe.

    The step in which a mined source's epoch ends is topped up with empty packs. The steps after it are void: whoever
    reads them must mine again, and go on with a new mixture.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        seed: int,
        packs_per_step: int,
        start: Position,
        steps: int,
        places: range | None = None,
    ) -> None:
        self.places = places or range(packs_per_step)
        self._sources = sources
        self._seed = seed
        self._packs_per_step = packs_per_step
        self._start = start
        self._steps = steps
        self._streams: dict[str, PackStream] = {}
        self._latest: _StepPlan | None = None

    def __len__(self) -> int:
        return max(0, self._steps - self._start.step) * len(self.places)

    def __getitem__(self, number: int) -> tuple[Pack, StepInfo]:
        steps_before, nth = divmod(number, len(self.places))
        packs, info = self._walk_to(self._start.step + 1 + steps_before)
        place = self.places[nth]
        stream = self._streams[info.source]
        pack = stream.load(*packs[place]) if place < len(packs) else stream.empty
        return pack, info

    def _walk_to(self, step: int) -> _StepPlan:
        """Plan every step up to this one: from the latest that was planned, or from the start to go back."""
        if self._latest is None or step < self._latest.info.after.step:
            self._latest = self._plan_step(self._start)
        while self._latest.info.after.step < step:
            self._latest = self._plan_step(self._latest.info.after)
        return self._latest

    def _plan_step(self, before: Position) -> _StepPlan:
        source = source_at(before.step + 1, self._seed, self._sources)
        if source.name not in self._streams:
            self._streams[source.name] = PackStream(source.task, source.name, self._seed)
        stream = self._streams[source.name]
        cursor = before.cursors.get(source.name, Cursor())
        packs = []
        for _ in range(self._packs_per_step):
            packs.append((cursor, stream.plan(cursor)))
            cursor = stream.after(cursor)
            if source.mined and cursor.begins_epoch:
                break
        info = StepInfo(
            objective=source.objective,
            source=source.name,
            examples=sum(plan.examples for _, plan in packs),
            tokens=sum(plan.tokens for _, plan in packs),
            slots=len(packs) * source.task.shape.slots,
            after=Position(before.step + 1, {**before.cursors, source.name: cursor}),
        )
        return _StepPlan(packs, info)
