"""Which objective and data set each step trains on, and so which pack fills each place of each step."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import Cursor, PackPlan, PackStream, Task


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
class Contents:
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
        self._planned: tuple[list[tuple[Cursor, PackPlan]], Contents] | None = None

    def __len__(self) -> int:
        return max(0, self._steps - self._start.step) * len(self.own)

    def __getitem__(self, number: int) -> tuple[Pack, Contents]:
        step, place = self._start.step + 1 + number // len(self.own), self.own[number % len(self.own)]
        if self._planned is None or step < self._planned[1].after.step:
            self._planned = self._plan(self._start)
        while self._planned[1].after.step < step:
            self._planned = self._plan(self._planned[1].after)
        packs, contents = self._planned
        stream = self._streams[contents.source]
        return stream.load(*packs[place]) if place < len(packs) else stream.empty, contents

    def _plan(self, before: Position) -> tuple[list[tuple[Cursor, PackPlan]], Contents]:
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
        return packs, Contents(source.objective, source.name, examples, tokens, len(packs) * slots, after)
