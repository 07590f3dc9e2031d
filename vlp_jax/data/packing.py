"""Packs: micro-batches of whole examples, laid end to end in arrays of fixed shapes.

A pack has one or more token *streams*, such as text and regions. A stream is a few rows of equal length, and several
examples share a row. A pack may also have *lists* of fixed capacity, such as the positions that a loss scores.

    row 0   a a a a a b b b c c c .      a to e are examples, and . is padding
    row 1   d d d d d d d e e e e e

Packing takes three steps, in the order of this file. `choose_rows` picks a shape once, from a sample of lengths.
`plan_packs` decides from lengths alone which examples share a pack, and where each lies. Only then are the examples
read, and written into arrays by `place_tokens` and its neighbours. Zero is padding, so a pack of zeros is empty.

Checkpoints point into the plans. A change that gives other plans needs a new checkpoint format version.

Shapes: N examples, S streams, K capacities (the streams, then the lists, then the number of examples).
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

_UNSTEERED = 0.7  # of a pack is taken in queue order; the rest is picked so that all streams fill up together
_CHEAP_ROW = 128  # slots
_LOOKAHEAD = 3  # packs' worth of the queue to pick from

Pack = dict[str, Any]  # nested dicts of arrays
Lengths = Sequence[int] | np.ndarray


@dataclasses.dataclass(frozen=True)
class Rows:
    """The shape of one stream. Its slots are numbered row after row, which makes the flat token axis."""

    count: int
    length: int

    @property
    def slots(self) -> int:
        return self.count * self.length


@dataclasses.dataclass(frozen=True)
class PackShape:
    """The sizes that all packs of an objective share, so that its program is compiled once."""

    examples: int  # The most that a pack may hold. Leave room above the mean, for packs of short examples.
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
    """The examples of one pack, and where they lie in it."""

    members: np.ndarray  # which of the planned examples are in this pack, ascending
    starts: dict[str, np.ndarray]  # per stream, the first slot of each member's sequences on the flat token axis


# Choosing a shape


def choose_rows(sample: np.ndarray, longest: int, examples: int) -> Rows:
    """Return rows that hold `examples` on average, and any single one, if lengths are like those in `sample`.

    Each row length in a range is tried on the sample. The best one wastes few slots, comes close to the number of
    examples, and is cheap for attention. If an example is a group of sequences, `sample` has a row for each example.

    The shape follows the data, because two streams only fill up together if their sizes do.
    """
    group = sample[0].size
    sample = sample.ravel()
    tokens = examples * group * float(sample.mean())
    # Rows of three examples are easy to fill. Of long examples two must do, since attention grows with the square.
    comfortable = np.clip(_CHEAP_ROW, 2 * sample.mean(), 3 * sample.mean())
    shortest = round_up(max(longest, min(comfortable, tokens)))
    trial = np.random.default_rng(0).choice(sample, 512)

    def cost_and_rows(length: int) -> tuple[float, Rows]:
        usable = trial[_fill_rows(trial, Rows(8, length)) >= 0].sum() / min(8 * length, trial.sum())
        for_longest_group = math.ceil(group / (length // longest))
        rows = Rows(max(for_longest_group, round(tokens / usable / length)), length)
        attention_cost = length / 2500  # roughly its share of a base-size step
        return abs(rows.slots * usable / tokens - 1) + (1 - usable) + attention_cost, rows

    _, rows = min(map(cost_and_rows, range(shortest, 2 * shortest + 1, 8)), key=lambda choice: choice[0])
    return rows


def ample_capacity(sample: np.ndarray, examples: int) -> float:
    """Return a total that the needs of so many examples seldom reach, so that it seldom stops a pack from filling."""
    return float(examples * sample.mean() + 2 * sample.std() * examples**0.5)


def even_sample(examples: int, size: int) -> np.ndarray:
    """Return the numbers of `size` examples whose lengths are to decide a shape. If there are fewer, they repeat."""
    return np.linspace(0, examples, size, endpoint=False).astype(int)


def round_up(value: float, multiple: int = 8) -> int:
    return math.ceil(value / multiple) * multiple


# Planning


def plan_packs(needs: Mapping[str, np.ndarray], shape: PackShape) -> list[Placement]:
    """Place every example in exactly one pack, in roughly the order given.

    `needs` says what each example takes of each stream and list. Packs are filled one at a time from the front of the
    queue, and what does not fit waits for the next.

    An example that is a group of sequences has a row of lengths in each stream. A group stays in one pack, and its
    sequences lie in any of that pack's rows.
    """
    streams = list(shape.streams.values())
    is_grouped = any(needs[name].ndim > 1 for name in shape.streams)
    columns = [needs[name].sum(1) if needs[name].ndim > 1 else needs[name] for name in (*shape.streams, *shape.lists)]
    need_NK = np.stack([*columns, np.ones_like(columns[0])], axis=1).astype(np.int64)
    capacity_K = np.array([*(rows.slots for rows in streams), *shape.lists.values(), shape.examples])
    if (need_NK > capacity_K).any() or any((needs[name] > rows.length).any() for name, rows in shape.streams.items()):
        raise ValueError(f"An example does not fit an empty pack of {shape}.")

    def fill_pack(pool: np.ndarray, most_examples: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return which of the pool are placed, and for each stream their rows."""
        limit_K = np.append(capacity_K[:-1], most_examples)
        chosen = _choose_by_totals(need_NK[pool], limit_K, len(streams))
        if is_grouped:
            return _assign_groups([needs[name][pool] for name in shape.streams], chosen, streams)
        row_NS = _assign_rows(need_NK[pool], chosen, streams, limit_K)
        is_placed = row_NS[:, 0] >= 0
        return is_placed, list(row_NS[is_placed].T)

    placements = []
    queue = np.arange(len(need_NK))
    left_K = need_NK.sum(0)
    while len(queue):
        pool = queue[: _LOOKAHEAD * shape.examples]
        # At the end we want two modest packs, rather than a full one and a nearly empty one.
        half = min(shape.examples, math.ceil(len(queue) / 2))
        packs_left = (left_K / capacity_K).max()
        is_placed, row_of = fill_pack(pool, half if 1 < packs_left < 1.5 else shape.examples)
        if packs_left <= 1 and not is_placed.all():  # The totals fit one pack, and the rows do not.
            is_placed, row_of = fill_pack(pool, half)
        members = pool[is_placed]
        starts = {
            name: _first_slots(row, needs[name][members], rows.length)
            for row, (name, rows) in zip(row_of, shape.streams.items(), strict=True)
        }
        placements.append(Placement(members, starts))
        left_K -= need_NK[members].sum(0)
        queue = np.concatenate([pool[~is_placed], queue[len(pool) :]])
    return placements


def _choose_by_totals(need_NK: np.ndarray, capacity_K: np.ndarray, streams: int) -> np.ndarray:
    """Choose examples whose totals fit, and come close to filling each of the first `streams` capacities.

    The front of the queue is taken as it comes. After it, each pick is the one that leaves the streams most evenly
    full, so that no stream runs out while another has room.
    """
    front = max(1, int((need_NK.cumsum(0) <= _UNSTEERED * capacity_K).all(1).sum()))
    chosen = list(range(front))
    free_K = capacity_K - need_NK[:front].sum(0)
    need_KN = np.ascontiguousarray(need_NK.T)
    eligible_N = np.arange(len(need_NK)) >= front
    while True:
        free_after_KN = free_K[:, None] - need_KN
        eligible_N &= free_after_KN.min(0) >= 0
        if not eligible_N.any():
            return np.array(chosen)
        share_SN = free_after_KN[:streams] / capacity_K[:streams, None]
        pick = int(np.where(eligible_N, share_SN.max(0) - share_SN.min(0), np.inf).argmin())
        chosen.append(pick)
        eligible_N[pick] = False
        free_K = free_after_KN[:, pick]


def _assign_rows(need_NK: np.ndarray, chosen: np.ndarray, streams: list[Rows], capacity_K: np.ndarray) -> np.ndarray:
    """Return each example's row in each stream, or -1. A chosen one that finds no row in some stream is left out."""
    row_NS = np.full((len(need_NK), len(streams)), -1)
    for stream, rows in enumerate(streams):
        row_NS[chosen, stream] = _fill_rows(need_NK[chosen, stream], rows)
        chosen = chosen[row_NS[chosen, stream] >= 0]
    eligible_N = np.ones(len(need_NK), bool)
    eligible_N[chosen] = False
    row_NS[eligible_N] = -1

    # The gaps at the rows' ends are offered to the others: the largest that fits goes into the tightest gap.
    gaps = [
        rows.length - np.bincount(row_NS[chosen, stream], need_NK[chosen, stream], rows.count)
        for stream, rows in enumerate(streams)
    ]
    free_K = capacity_K - need_NK[chosen].sum(0)
    while True:
        free_K[: len(streams)] = [gap.max() for gap in gaps]
        eligible_N &= (need_NK <= free_K).all(1)
        if not eligible_N.any():
            return row_NS
        pick = int(np.where(eligible_N, need_NK[:, : len(streams)].sum(1), -1).argmax())
        for stream, gap in enumerate(gaps):
            row = np.where(gap >= need_NK[pick, stream], gap, np.inf).argmin()
            row_NS[pick, stream] = row
            gap[row] -= need_NK[pick, stream]
        eligible_N[pick] = False
        free_K -= need_NK[pick]


def _assign_groups(
    lengths: list[np.ndarray], chosen: np.ndarray, streams: list[Rows]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return which groups are placed, and per stream their sequences' rows. The last chosen give way until all fit."""
    for count in range(len(chosen), 0, -1):
        is_placed = np.isin(np.arange(len(lengths[0])), chosen[:count])
        row_of = [
            _fill_rows(length[is_placed].ravel(), rows).reshape(length[is_placed].shape)
            for length, rows in zip(lengths, streams, strict=True)
        ]
        if all((row >= 0).all() for row in row_of):
            return is_placed, row_of
    raise ValueError(f"A group does not fit the empty rows {streams}.")


def _fill_rows(lengths: np.ndarray, rows: Rows) -> np.ndarray:
    """Return a row for each length, or -1. Each row takes the longest left, and the subset that best fills the rest."""
    row_of = [-1] * len(lengths)
    order = np.argsort(-lengths, kind="stable")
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
    """Return the waiting items that fill the most of `room`, each as its length and its place among that length's.

    This solves subset sum exactly, with an integer as the set of sums: bit n is set if some of the items tried so far
    add up to n. Later places come first in the result, so that the caller can remove the items in that order.
    """
    sums = 1
    up_to_room = (2 << room) - 1
    tried = []
    for size, items in waiting.items():
        if size > room:
            continue
        for place in range(len(items)):
            more_sums = (sums | sums << size) & up_to_room
            if sums >> room or more_sums == sums:  # The room can be filled, or more of this length add nothing.
                break
            tried.append((sums, size, place))
            sums = more_sums
        if sums >> room:
            break

    total = sums.bit_length() - 1
    subset = []
    for sums_before, size, place in reversed(tried):
        if not sums_before >> total & 1:  # The total could not be reached without this item.
            total -= size
            subset.append((size, place))
    return subset


def _first_slots(row: np.ndarray, length: np.ndarray, row_length: int) -> np.ndarray:
    """Return where each sequence starts on the flat token axis, when those of a row lie end to end."""
    row_N, length_N = row.ravel(), length.ravel().astype(np.int64)
    order = np.argsort(row_N, kind="stable")
    tokens_before = np.cumsum(length_N[order]) - length_N[order]
    tokens_before_row = tokens_before[np.searchsorted(row_N[order], row_N[order])]
    starts = np.empty_like(length_N)
    starts[order] = row_N[order] * row_length + tokens_before - tokens_before_row
    return starts.reshape(row.shape)


# Writing examples into a pack's arrays


def token_stream(ids: Sequence[np.ndarray], positions: Sequence[np.ndarray], starts: np.ndarray, rows: Rows) -> Pack:
    """Return the arrays of a stream of text."""
    return {
        "ids": place_tokens(ids, starts, rows, np.int32),
        "positions": place_tokens(positions, starts, rows, np.int32),
        "segments": segments([len(sequence) for sequence in ids], starts, rows),
    }


def place_tokens(
    values: Sequence[np.ndarray], starts: np.ndarray, rows: Rows, dtype: DTypeLike | None = None
) -> np.ndarray:
    """Put each example's per-token values at its place on the flat token axis."""
    flat = np.zeros((rows.slots, *values[0].shape[1:]), dtype or values[0].dtype)
    for start, value in zip(starts.tolist(), values, strict=True):
        flat[start : start + len(value)] = value
    return flat


def scatter(values: np.ndarray, slot_T: np.ndarray, rows: Rows) -> np.ndarray:
    """Put values that are end to end already at their slots on the flat token axis."""
    flat = np.zeros((rows.slots, *values.shape[1:]), values.dtype)
    flat[slot_T] = values
    return flat


def segments(lengths: Lengths, starts: np.ndarray, rows: Rows) -> np.ndarray:
    """Return a [rows, length] array that has at each slot its example's number in the pack, counted from 1."""
    numbers = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
    return scatter(numbers, sequence_slots(starts, lengths), rows).reshape(rows.count, rows.length)


def sequence_slots(starts: np.ndarray, lengths: Lengths) -> np.ndarray:
    """Return the slots of every example's tokens, end to end."""
    return np.repeat(starts, lengths) + joined_ranges(lengths)


def slot_rows(starts: np.ndarray, lengths: np.ndarray, shape: PackShape, length: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each example's consecutive slots as a row of `shape.longest[length]`, and which of them are real."""
    offsets = np.arange(shape.longest[length], dtype=np.int32)
    real = offsets < pad(lengths, shape.examples, np.int32)[:, None]
    return (pad(starts, shape.examples, np.int32)[:, None] + offsets) * real, real


def pad(values: ArrayLike, capacity: int, dtype: DTypeLike) -> np.ndarray:
    """Fill a list up to its fixed capacity with zeros."""
    values = np.asarray(values)
    padded = np.zeros((capacity, *values.shape[1:]), dtype)
    padded[: len(values)] = values
    return padded


def joined_ranges(lengths: Lengths) -> np.ndarray:
    """Return 0, 1, 2, ... for each length, end to end."""
    ends = np.cumsum(lengths)
    return np.arange(ends[-1], dtype=np.int32) - np.repeat(ends - lengths, lengths).astype(np.int32)


def places_in_groups(group_N: np.ndarray) -> np.ndarray:
    """Return for each entry how many before it are of the same group."""
    order_N = np.argsort(group_N, kind="stable")
    sorted_N = group_N[order_N]
    place_N = np.empty_like(order_N)
    place_N[order_N] = np.arange(len(order_N)) - np.searchsorted(sorted_N, sorted_N)
    return place_N


def empty_pack_like(pack: Pack) -> Pack:
    return {
        name: empty_pack_like(part) if isinstance(part, dict) else np.zeros_like(part) for name, part in pack.items()
    }
