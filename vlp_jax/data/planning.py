"""Decides, from lengths alone, which examples share a pack and where each lies in it.

Checkpoints point into these plans. A change that gives other plans needs a new checkpoint format version.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

_UNSTEERED = 0.7  # of a pack is taken in queue order; the rest is picked so that all streams fill up together
_CHEAP_ROW = 128  # slots
_LOOKAHEAD = 3  # packs' worth of the queue to pick from


@dataclasses.dataclass(frozen=True)
class Rows:
    count: int
    length: int

    @property
    def slots(self) -> int:
        return self.count * self.length


@dataclasses.dataclass(frozen=True)
class PackShape:
    examples: int  # the most that a pack may hold
    streams: Mapping[str, Rows]  # token streams; a sequence never spans two rows
    lists: Mapping[str, int] = dataclasses.field(default_factory=dict)  # capacities, such as of scored positions
    longest: Mapping[str, int] = dataclasses.field(default_factory=dict)  # for a loss that also makes padded rows

    @property
    def slots(self) -> int:
        return sum(rows.slots for rows in self.streams.values())

    def __str__(self) -> str:
        streams = [f"{name} {rows.count} x {rows.length}" for name, rows in self.streams.items()]
        lists = [f"{capacity} {name}" for name, capacity in self.lists.items()]
        return ", ".join([*streams, *lists, f"at most {self.examples} examples"])


@dataclasses.dataclass(frozen=True)
class Placement:
    members: np.ndarray  # which of the planned examples are in this pack, ascending
    starts: dict[str, np.ndarray]  # per stream, the first slot of each member's sequences on the flat token axis


def round_up(value: float, multiple: int = 8) -> int:
    return math.ceil(value / multiple) * multiple


def even_sample(examples: int, size: int) -> np.ndarray:
    """The numbers of `size` examples whose lengths are to decide a shape. Of too few, each is repeated."""
    return np.linspace(0, examples, size, endpoint=False).astype(int)


def roomy(sample: np.ndarray, examples: int) -> float:
    """A total of needs like these that few packs reach, so that it seldom stops one from filling up."""
    return float(examples * sample.mean() + 2 * sample.std() * examples**0.5)


def choose_rows(sample: np.ndarray, longest: int, examples: int) -> Rows:
    """Rows that hold `examples` on average, and any one, for lengths like those of `sample`: a row for each example."""
    group, sample = sample[0].size, sample.ravel()
    examples *= group
    tokens = examples * float(sample.mean())
    # Rows of three examples are easy to fill. Of long examples two must do, since attention grows with the square.
    shortest = round_up(max(longest, min(np.clip(_CHEAP_ROW, 2 * sample.mean(), 3 * sample.mean()), tokens)))
    trial = np.random.default_rng(0).choice(sample, 512)

    def judge(length: int) -> tuple[float, Rows]:
        usable = trial[_fill_rows(trial, Rows(8, length)) >= 0].sum() / min(8 * length, trial.sum())
        rows = Rows(max(math.ceil(group / (length // longest)), round(tokens / usable / length)), length)
        attention_cost = length / 2500  # roughly its share of a base-size step
        return abs(rows.slots * usable / tokens - 1) + (1 - usable) + attention_cost, rows

    return min(map(judge, range(shortest, 2 * shortest + 1, 8)), key=lambda judged: judged[0])[1]


def plan_packs(needs: Mapping[str, np.ndarray], shape: PackShape) -> list[Placement]:
    """Places every example exactly once, in roughly the order given. `needs` has an array per stream and list.

    An example that is a group of sequences has a row of lengths in each stream. A group stays in one pack, and its
    sequences lie in any of that pack's rows.
    """
    streams, grouped = list(shape.streams.values()), any(needs[name].ndim > 1 for name in shape.streams)
    columns = [needs[name].sum(1) if needs[name].ndim > 1 else needs[name] for name in (*shape.streams, *shape.lists)]
    need_NK = np.stack([*columns, np.ones_like(columns[0])], axis=1).astype(np.int64)
    capacity_K = np.array([*(rows.slots for rows in streams), *shape.lists.values(), shape.examples])
    if (need_NK > capacity_K).any() or any((needs[name] > rows.length).any() for name, rows in shape.streams.items()):
        raise ValueError(f"An example does not fit an empty pack of {shape}.")

    def place(pool: np.ndarray, most: int) -> tuple[np.ndarray, list[np.ndarray]]:
        limit_K = np.append(capacity_K[:-1], most)
        chosen = _choose(need_NK[pool], limit_K, len(streams))
        if grouped:
            return _place_groups([needs[name][pool] for name in shape.streams], chosen, streams)
        row_NS = _place(need_NK[pool], chosen, streams, limit_K)
        return row_NS[:, 0] >= 0, list(row_NS[row_NS[:, 0] >= 0].T)

    placements = []
    queue = np.arange(len(need_NK))
    left_K = need_NK.sum(0)
    while len(queue):
        pool = queue[: _LOOKAHEAD * shape.examples]
        half = min(shape.examples, math.ceil(len(queue) / 2))
        # Two modest packs, rather than a full one and a nearly empty one.
        load = (left_K / capacity_K).max()
        placed, row_of = place(pool, half if 1 < load < 1.5 else shape.examples)
        if load <= 1 and not placed.all():  # The totals fit one pack, and the rows do not.
            placed, row_of = place(pool, half)
        members = pool[placed]
        starts = {
            name: _starts(row.ravel(), needs[name][members].ravel().astype(np.int64), rows.length).reshape(row.shape)
            for row, (name, rows) in zip(row_of, shape.streams.items(), strict=True)
        }
        placements.append(Placement(members, starts))
        left_K -= need_NK[members].sum(0)
        queue = np.concatenate([pool[~placed], queue[len(pool) :]])
    return placements


def _choose(need_NK: np.ndarray, capacity_K: np.ndarray, streams: int) -> np.ndarray:
    """Examples whose totals fit, and come close to filling each of the first `streams` capacities."""
    head = max(1, int((need_NK.cumsum(0) <= _UNSTEERED * capacity_K).all(1).sum()))
    chosen = list(range(head))
    free_K = capacity_K - need_NK[:head].sum(0)
    need_KN = np.ascontiguousarray(need_NK.T)
    open_N = np.arange(len(need_NK)) >= head
    while True:
        after_KN = free_K[:, None] - need_KN
        open_N &= after_KN.min(0) >= 0
        if not open_N.any():
            return np.array(chosen)
        share_SN = after_KN[:streams] / capacity_K[:streams, None]
        pick = int(np.where(open_N, share_SN.max(0) - share_SN.min(0), np.inf).argmin())
        chosen.append(pick)
        open_N[pick] = False
        free_K = after_KN[:, pick]


def _place(need_NK: np.ndarray, chosen: np.ndarray, streams: list[Rows], capacity_K: np.ndarray) -> np.ndarray:
    """Each example's row in each stream, or -1. Gaps that `chosen` leave are offered to the others."""
    row_NS = np.full((len(need_NK), len(streams)), -1)
    for s, rows in enumerate(streams):
        row_NS[chosen, s] = _fill_rows(need_NK[chosen, s], rows)
        chosen = chosen[row_NS[chosen, s] >= 0]
    open_N = np.ones(len(need_NK), bool)
    open_N[chosen] = False
    row_NS[open_N] = -1

    gaps = [r.length - np.bincount(row_NS[chosen, s], need_NK[chosen, s], r.count) for s, r in enumerate(streams)]
    free_K = capacity_K - need_NK[chosen].sum(0)
    while True:
        free_K[: len(streams)] = [gap.max() for gap in gaps]
        open_N &= (need_NK <= free_K).all(1)
        if not open_N.any():
            return row_NS
        pick = int(np.where(open_N, need_NK[:, : len(streams)].sum(1), -1).argmax())
        for s, gap in enumerate(gaps):
            row_NS[pick, s] = np.where(gap >= need_NK[pick, s], gap, np.inf).argmin()
            gap[row_NS[pick, s]] -= need_NK[pick, s]
        open_N[pick] = False
        free_K -= need_NK[pick]


def _place_groups(
    lengths: list[np.ndarray], chosen: np.ndarray, streams: list[Rows]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Which groups are placed, and per stream the rows of their sequences. The last chosen give way until all fit."""
    for count in range(len(chosen), 0, -1):
        placed = np.isin(np.arange(len(lengths[0])), chosen[:count])
        row_of = [
            _fill_rows(length[placed].ravel(), rows).reshape(length[placed].shape)
            for length, rows in zip(lengths, streams, strict=True)
        ]
        if all((row >= 0).all() for row in row_of):
            return placed, row_of
    raise ValueError(f"A group does not fit the empty rows {streams}.")


def _fill_rows(lengths: np.ndarray, rows: Rows) -> np.ndarray:
    """A row for each length, or -1. Each row takes the longest one left, and the subset that best fills the rest."""
    row_of, order = [-1] * len(lengths), np.argsort(-lengths, kind="stable")
    waiting: dict[int, list[int]] = {}  # by length, the longest first
    for item, size in zip(order.tolist(), lengths[order].tolist(), strict=True):
        waiting.setdefault(size, []).append(item)

    def take(size: int, place: int, row: int) -> None:
        row_of[waiting[size].pop(place)] = row
        if not waiting[size]:
            del waiting[size]

    for row in range(rows.count):
        if not waiting:
            break
        longest = next(iter(waiting))
        take(longest, 0, row)
        for size, place in _best_subset(waiting, rows.length - longest):
            take(size, place, row)
    return np.array(row_of, int)


def _best_subset(waiting: Mapping[int, list[int]], room: int) -> list[tuple[int, int]]:
    """The length, and the place among those of that length, of each item that is taken. The last comes first."""
    sums, within, tried = 1, (2 << room) - 1, []  # Bit n of sums is set if some of the tried lengths add up to n.
    for size, items in waiting.items():
        for place in range(len(items)):
            if sums >> room or (more := (sums | sums << size) & within) == sums:
                break
            tried.append((sums, size, place))
            sums = more
        if sums >> room:
            break
    total, subset = sums.bit_length() - 1, []
    for before, size, place in reversed(tried):
        if not before >> total & 1:
            total -= size
            subset.append((size, place))
    return subset


def _starts(row_N: np.ndarray, length_N: np.ndarray, row_length: int) -> np.ndarray:
    order = np.argsort(row_N, kind="stable")
    before = np.cumsum(length_N[order]) - length_N[order]
    before_row = before[np.searchsorted(row_N[order], row_N[order])]
    starts = np.empty_like(length_N)
    starts[order] = row_N[order] * row_length + before - before_row
    return starts
