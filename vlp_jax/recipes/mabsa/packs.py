"""Lays examples out as a pack. "posts" has a row for each post, which tells attention and pointers where it lies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vlp_jax.data.layout import Pack, lay, pad, runs, slots, spread, token_stream
from vlp_jax.data.planning import PackShape, Rows
from vlp_jax.recipes.mabsa.examples import Reading, Target


def with_encoder(readings: Sequence[Reading], starts: np.ndarray, shape: PackShape, features: np.ndarray) -> Pack:
    """`features` is an empty array of the features' width and type."""
    rows, room = shape.streams["encoder"], shape.longest["regions"]
    lengths, text_slots = np.array([(len(one.ids), one.text_slot) for one in readings]).T
    stream = token_stream([one.ids for one in readings], [one.positions for one in readings], starts, rows)
    # At a region's slot, its row of the features, counted from 1.
    counts = [one.region_count for one in readings]
    numbers = 1 + slots(room * np.arange(len(readings)), counts).astype(np.int32)
    keys, seen = runs(starts, lengths, shape, "encoder")
    text, pointable = runs(starts + text_slots, lengths - text_slots - 1, shape, "text")  # </s> is not pointed at.
    pack = {
        "encoder": stream | {"region": spread(numbers, slots(starts + 1, counts), rows)},
        "posts": {"keys": keys, "seen": seen, "text": text, "pointable": pointable},
    }
    if room:
        each = [features if one.features_RF is None else one.features_RF for one in readings]
        return pack | {"features": lay(each, room * np.arange(len(each)), Rows(shape.examples, room), features.dtype)}
    return pack


def with_decoder(pack: Pack, targets: Sequence[Target], starts: np.ndarray, shape: PackShape) -> Pack:
    rows, capacity = shape.streams["decoder"], shape.lists["scored"]
    positions = [np.arange(len(one.ids)) for one in targets]
    places = [shape.longest["decoder"] * n + own for n, own in enumerate(positions)]
    queries, _ = runs(starts, np.array([len(own) for own in positions]), shape, "decoder")
    labels = np.concatenate([one.labels for one in targets])
    stored = np.float16 if labels.dtype == np.float16 else np.float32  # The device widens probabilities.
    scored = {
        "slot": np.concatenate([start + one.scored for start, one in zip(starts, targets, strict=True)]),
        "post": np.repeat(np.arange(len(targets)), [len(one.scored) for one in targets]),
    }
    return pack | {
        "decoder": token_stream([one.ids for one in targets], positions, starts, rows)
        | {"query": lay(places, starts, rows, np.int32)},
        "posts": pack["posts"] | {"queries": queries},
        "scored": {name: pad(values, capacity, np.int32) for name, values in scored.items()}
        | {"real": np.arange(capacity) < len(labels)},
        "labels": pad(labels, capacity, np.int32 if labels.ndim == 1 else stored),
    }


def by_post(values: Sequence[Any], shape: PackShape, length: str, dtype: Any) -> np.ndarray:
    return pad([pad(row, shape.longest[length], dtype) for row in values], shape.examples, dtype)
