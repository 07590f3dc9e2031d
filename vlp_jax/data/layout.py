"""Writes examples into a pack's arrays. Zero means padding everywhere, so a pack of zeros is an empty pack."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vlp_jax.data.planning import PackShape, Rows

Pack = dict[str, Any]  # nested dicts of arrays
Lengths = Sequence[int] | np.ndarray


def emptied(pack: Pack) -> Pack:
    return {name: emptied(part) if isinstance(part, dict) else np.zeros_like(part) for name, part in pack.items()}


def lay(values: Sequence[np.ndarray], starts: np.ndarray, rows: Rows, dtype: Any = None) -> np.ndarray:
    """Each example's per-token values at its place on the flat token axis."""
    flat = np.zeros((rows.slots, *values[0].shape[1:]), dtype or values[0].dtype)
    for start, value in zip(starts.tolist(), values, strict=True):
        flat[start : start + len(value)] = value
    return flat


def counting(lengths: Lengths) -> np.ndarray:
    """0, 1, 2, ... for each length, end to end."""
    ends = np.cumsum(lengths)
    return np.arange(ends[-1], dtype=np.int32) - np.repeat(ends - lengths, lengths).astype(np.int32)


def places_in_groups(group_N: np.ndarray) -> np.ndarray:
    """For each entry, how many before it are of the same group."""
    order_N = np.argsort(group_N, kind="stable")
    place_N, grouped_N = np.empty_like(order_N), group_N[order_N]
    place_N[order_N] = np.arange(len(order_N)) - np.searchsorted(grouped_N, grouped_N)
    return place_N


def slots(starts: np.ndarray, lengths: Lengths) -> np.ndarray:
    """Those of every example's tokens on the flat token axis, end to end."""
    return np.repeat(starts, lengths) + counting(lengths)


def spread(values: np.ndarray, slot_T: np.ndarray, rows: Rows) -> np.ndarray:
    """Like `lay`, for values that are end to end already."""
    flat = np.zeros((rows.slots, *values.shape[1:]), values.dtype)
    flat[slot_T] = values
    return flat


def segments(lengths: Lengths, starts: np.ndarray, rows: Rows) -> np.ndarray:
    """[rows, length]: at each slot, its example's number in the pack, counted from 1."""
    numbers = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
    return spread(numbers, slots(starts, lengths), rows).reshape(rows.count, rows.length)


def pad(values: Any, capacity: int, dtype: Any) -> np.ndarray:
    """A list at its fixed capacity."""
    values = np.asarray(values)
    padded = np.zeros((capacity, *values.shape[1:]), dtype)
    padded[: len(values)] = values
    return padded


def token_stream(ids: Sequence[np.ndarray], positions: Sequence[np.ndarray], starts: np.ndarray, rows: Rows) -> Pack:
    return {
        "ids": lay(ids, starts, rows, np.int32),
        "positions": lay(positions, starts, rows, np.int32),
        "segments": segments([len(one) for one in ids], starts, rows),
    }


def runs(starts: np.ndarray, lengths: np.ndarray, shape: PackShape, length: str) -> tuple[np.ndarray, np.ndarray]:
    """Each example's consecutive slots as a row of `shape.longest[length]`, and which of them are real."""
    offsets = np.arange(shape.longest[length], dtype=np.int32)
    real = offsets < pad(lengths, shape.examples, np.int32)[:, None]
    return (pad(starts, shape.examples, np.int32)[:, None] + offsets) * real, real
