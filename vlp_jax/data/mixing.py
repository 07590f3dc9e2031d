"""Which objective and data set each step trains on, and so which pack fills each place of each step."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.data.layout import Pack, emptied
from vlp_jax.data.streams import Cursor, PackStream, Task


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
    """What the host needs to know of one pack or one step."""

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
    """The packs of steps `start.step + 1` to `steps`, by number, as a Grain source.

    A pack's cursor depends on all earlier packs, so reading walks forward through the plans, which touches no data.
    That is cheap for the rising numbers that a worker asks for. It is not thread-safe.

    The step in which a mined source's epoch ends is topped up with empty packs. The steps after it are void: whoever
    reads them must mine again, and go on with a new mixture.
    """

    def __init__(self, sources: Sequence[Source], seed: int, packs_per_step: int, start: Position, steps: int) -> None:
        self._sources, self._seed, self.packs_per_step = sources, seed, packs_per_step
        self._start, self._steps = start, steps
        self._streams: dict[str, PackStream] = {}
        self._cursors = dict(start.cursors)
        self._walked = 0

    def __len__(self) -> int:
        return max(0, self._steps - self._start.step) * self.packs_per_step

    def __getitem__(self, number: int) -> tuple[Pack, Contents]:
        if number < self._walked:
            self._cursors, self._walked = dict(self._start.cursors), 0
        while True:
            step = self._start.step + 1 + self._walked // self.packs_per_step
            source = source_at(step, self._seed, self._sources)
            if source.name not in self._streams:
                self._streams[source.name] = PackStream(source.task, source.name, self._seed)
            stream, cursor = self._streams[source.name], self._cursors.get(source.name, Cursor())
            spare = source.mined and self._walked % self.packs_per_step > 0 and cursor == Cursor(cursor.epoch)
            self._cursors[source.name] = cursor if spare else stream.after(cursor)
            self._walked += 1
            if self._walked > number:
                break
        plan, after = stream.plan(cursor), Position(step, dict(self._cursors))
        if spare:
            return emptied(stream.load(cursor)), Contents(source.objective, source.name, 0, 0, 0, after)
        contents = Contents(source.objective, source.name, plan.examples, plan.tokens, source.task.shape.slots, after)
        return stream.load(cursor), contents
