"""The arrays of a two-tower pack, from examples whose random choices are already made."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.data import layout
from vlp_jax.data.layout import Pack
from vlp_jax.data.planning import PackShape, Rows
from vlp_jax.data.regions import Regions


@dataclasses.dataclass(frozen=True)
class Example:
    image: int
    ids: np.ndarray | None = None  # with [CLS] and [SEP], as the model sees them
    regions: Regions | None = None  # as stored: hiding happens on the device, where the features are the targets too
    scored: np.ndarray | None = None  # positions in `ids` if there are labels, and otherwise in `regions`
    labels: np.ndarray | None = None  # the true ids at `scored`


def lay_out(
    examples: Sequence[Example], starts: Mapping[str, np.ndarray], shape: PackShape, class_probs: bool = False
) -> Pack:
    def column(name: str) -> list[Any]:
        return [getattr(example, name) for example in examples]

    pack: Pack = {
        "real": np.arange(shape.examples) < len(examples),
        "image": layout.pad(column("image"), shape.examples, np.int32),
    }
    for name, rows in shape.streams.items():
        stream = (
            _text(column("ids"), starts[name], rows)
            if name == "text"
            else _regions(column("regions"), starts[name], rows)
        )
        pack[name] = stream | {"first": layout.pad(starts[name], shape.examples, np.int32)}
    if "scored" not in shape.lists:
        return pack

    capacity = shape.lists["scored"]
    if examples[0].labels is not None:
        pack["scored"] = layout.scored_list(column("scored"), starts["text"], capacity)
        pack["labels"] = layout.pad(np.concatenate(column("labels")), capacity, np.int32)
        return pack
    scored = pack["scored"] = layout.scored_list(column("scored"), starts["regions"] + 1, capacity)
    pack["regions"]["hidden"] = np.zeros(shape.streams["regions"].slots, bool)
    pack["regions"]["hidden"][scored["slot"][scored["real"]]] = True
    if class_probs:
        probs = np.concatenate(
            [r.class_probs_RC[at] for r, at in zip(column("regions"), column("scored"), strict=True)]
        )
        pack["class_probs"] = layout.pad(probs, capacity, probs.dtype)
    return pack


def _text(ids: Sequence[np.ndarray], starts: np.ndarray, rows: Rows) -> Pack:
    return {
        "ids": layout.lay(ids, starts, rows, np.int32),
        "positions": layout.lay([np.arange(len(one)) for one in ids], starts, rows, np.int32),
        "segments": layout.segments([len(one) for one in ids], starts, rows),
    }


def _regions(regions: Sequence[Regions], starts: np.ndarray, rows: Rows) -> Pack:
    """Each image's first slot is left for the image token."""
    return {
        "features": layout.lay([one.features_RD for one in regions], starts + 1, rows),
        "geometry": layout.lay([one.geometry_R7 for one in regions], starts + 1, rows),
        "is_region": layout.lay([np.ones(len(one), bool) for one in regions], starts + 1, rows),
        "segments": layout.segments([1 + len(one) for one in regions], starts, rows),
    }
