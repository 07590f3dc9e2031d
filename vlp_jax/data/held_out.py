"""Validation splits for data that has none. They are drawn from train, the same in every run, and only at opening."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.index import Index
from vlp_jax.data.splits import Contents, draw, validation_split
from vlp_jax.errors import UserError

PARTS = ("train", "val")
MOST = 1000  # images, clips or idioms. It is the size of the usual benchmarks, and bounds the time of an evaluation.


def needs_validation(splits: Collection[str], share: float) -> bool:
    """Return whether a data set with these splits gives up `share` of train for validation."""
    return share > 0 and "train" in splits and validation_split(splits) is None


def with_validation(splits: Sequence[str]) -> list[str]:
    return [*PARTS, *(split for split in splits if split != "train")]


def draw_validation(
    origin: object, noun: str, fingerprint: str, share: float, items: Callable[[], tuple[Sequence[str], Contents]]
) -> Index:
    """Return the ascending positions of "train" and "val" among the training items, with copies kept together.

    `items` gives their names and contents. It may be slow, so the result is cached under the split's `fingerprint`.
    """

    def build() -> dict[str, np.ndarray]:
        names, contents = items()
        drawn = draw(names, {"val": min(share, MOST / max(1, len(names)))}, seed=0, contents=contents)
        if "val" not in drawn:
            raise UserError(
                f"{origin} has no validation split, and too few different {noun} in train to draw one. "
                "Add more, or set config.data.held_out=0 and config.eval_split=train."
            )
        return {part: np.sort(np.array(drawn[part], np.int32)) for part in PARTS}

    drawn = Index("held-out", (fingerprint, share, MOST), build)
    log.info(f"{origin} has no validation split, so {len(drawn['val']):,} of its training {noun} are held out for one.")
    return drawn


def content_key(*arrays: np.ndarray) -> bytes:
    """Return a key that is equal for copies."""
    return hashlib.blake2b(b"".join(array.tobytes() for array in arrays), digest_size=16).digest()


def renumbered(caption_owners: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the captions of the `kept` images or clips, and for each its owner's position among those."""
    captions = np.flatnonzero(np.isin(caption_owners, kept))
    return captions, np.searchsorted(kept, caption_owners[captions]).astype(np.int32)


def picked(items: Iterator[Any], positions: np.ndarray) -> Iterator[Any]:
    """Yield the items at the ascending `positions`."""
    wanted = iter(positions.tolist())
    position = next(wanted, None)
    for number, item in enumerate(items):
        if number == position:
            yield item
            position = next(wanted, None)
