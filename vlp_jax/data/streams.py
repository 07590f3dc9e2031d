"""A task's examples as an endless sequence of packs, in which a cursor is all it takes to find one's place."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from vlp_jax.data.layout import Pack, emptied
from vlp_jax.data.planning import PackShape, plan_packs

_WINDOW_PACKS = 128  # Only a window's last packs are part empty, so this bounds their share.


@dataclasses.dataclass(frozen=True)
class PackPlan:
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
        """Changes when the data does, and not when it is moved."""

    def __len__(self) -> int: ...

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Makes the random choices that affect size, without reading data.

        Returns what each example needs of each stream and list of `shape`, under that name, and anything else that
        `load` should know. If an example is a group of sequences, its streams have a column for each.
        """

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        """Reads the examples, makes the remaining random choices, and lays out the pack."""


class MinedTask(Task, Protocol):
    def with_mined(self, table: np.ndarray) -> Task:
        """This task for one epoch. Its shape does not depend on the table."""


class Cursor(NamedTuple):
    epoch: int = 0
    window: int = 0
    pack: int = 0


class PackStream:
    """Everything here is a function of the seed, the stream's name and the cursor."""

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
        """Whoever has kept the cursor's plan can spare its window being planned again."""
        return self.task.load(plan or self.plan(cursor), self._rng(3, *cursor))

    @functools.cached_property
    def empty(self) -> Pack:
        """Only a loaded pack tells which arrays there are."""
        first = self.task.draw(np.zeros(1, np.int32), self._rng(4))
        (placement,) = plan_packs(first, self.task.shape)
        return emptied(self.task.load(PackPlan(first, placement.starts), self._rng(4)))

    def after(self, cursor: Cursor) -> Cursor:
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
        return self._rng(1, epoch).permutation(np.arange(len(self.task), dtype=np.int32))

    def _plan_window(self, epoch: int, window: int) -> list[PackPlan]:
        examples = self._order(epoch)[window * self._window_size :][: self._window_size]
        drawn = self.task.draw(examples, self._rng(2, epoch, window))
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
        """From 0, of the last pack that was read of the source that has come furthest."""
        return max((cursor.epoch - (cursor == Cursor(cursor.epoch)) for cursor in self.cursors.values()), default=0)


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
    if all(source.in_turn for source in sources):
        return sources[(step - 1) % len(sources)]
    ordered = sorted(sources, key=lambda source: source.name)
    weights = np.array([source.weight for source in ordered])
    return ordered[np.random.default_rng([seed, step]).choice(len(ordered), p=weights / weights.sum())]


class Mixture:
    """One process's packs of steps `start.step + 1` to `steps`, by number and each with its step's contents.

    It is a Grain source. `own` has that process's places in a step, and those beyond `packs_per_step` get empty packs.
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
        own: range | None = None,
    ) -> None:
        self._sources, self._seed, self._packs_per_step = sources, seed, packs_per_step
        self._start, self._steps, self.own = start, steps, own or range(packs_per_step)
        self._streams: dict[str, PackStream] = {}
        self._planned: tuple[list[tuple[Cursor, PackPlan]], StepInfo] | None = None

    def __len__(self) -> int:
        return max(0, self._steps - self._start.step) * len(self.own)

    def __getitem__(self, number: int) -> tuple[Pack, StepInfo]:
        step, place = self._start.step + 1 + number // len(self.own), self.own[number % len(self.own)]
        if self._planned is None or step < self._planned[1].after.step:
            self._planned = self._plan(self._start)
        while self._planned[1].after.step < step:
            self._planned = self._plan(self._planned[1].after)
        packs, contents = self._planned
        stream = self._streams[contents.source]
        return stream.load(*packs[place]) if place < len(packs) else stream.empty, contents

    def _plan(self, before: Position) -> tuple[list[tuple[Cursor, PackPlan]], StepInfo]:
        source = source_at(before.step + 1, self._seed, self._sources)
        if source.name not in self._streams:
            self._streams[source.name] = PackStream(source.task, source.name, self._seed)
        stream, cursor, packs = self._streams[source.name], before.cursors.get(source.name, Cursor()), []
        for _ in range(self._packs_per_step):
            packs.append((cursor, stream.plan(cursor)))
            cursor = stream.after(cursor)
            if source.mined and cursor == Cursor(cursor.epoch):
                break
        examples, tokens = sum(plan.examples for _, plan in packs), sum(plan.tokens for _, plan in packs)
        after, slots = Position(before.step + 1, {**before.cursors, source.name: cursor}), source.task.shape.slots
        return packs, StepInfo(source.objective, source.name, examples, tokens, len(packs) * slots, after)
