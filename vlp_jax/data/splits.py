"""Dividing data into splits: at random by name, and with copies kept together.

`prepare` draws the splits that it stores with `random_splits`. A run whose data has no validation split holds one out
of train by the same rule, with `draw_validation`.

Each fraction above zero gets at least one example, `val` first, as long as one is left for training. Copies stay
together even if only a third links them. Names such as `val_seen` and `dev2` count as validation splits.
"""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.errors import UserError

DRAWN_SPLITS = ("train", "val")  # what `draw_validation` makes of train
MAX_HELD_OUT = 1000  # images, clips or idioms. The usual benchmarks have so many, and it bounds an evaluation's time.
_VALIDATION = re.compile(r"(mini)?(val|valid|validation|dev)([\d_-].*)?")

_Item = TypeVar("_Item")
# For each item, keys of what it holds, such as a picture's digest or a post's text. Items that share one are copies.
Contents = Sequence[Collection[Hashable]]


def random_splits(
    names: Sequence[str], fractions: Mapping[str, float], seed: int, contents: Contents | None = None
) -> dict[str, list[int]]:
    """Divide items into "train" and the splits of `fractions`, and return each split's positions in `names`.

    The result depends on the seed, the names and the contents, and not on the items' order. Copies stay in one split.
    Each fraction above zero gets something, as long as something else is left for training.
    """
    lots = [_lot(seed, name) for name in names]
    groups = copy_groups(contents) if contents is not None else [[position] for position in range(len(names))]
    # A group has the lot of its first name. The lowest of all its lots would favour large groups.
    groups.sort(key=lambda group: lots[min(group, key=names.__getitem__)])
    held_out = {}
    for split, fraction in fractions.items():
        if fraction > 0 and len(groups) > 1:
            held_out[split], groups = _take(groups, size=max(1, round(fraction * len(names))))
    splits = {"train": groups} | held_out
    return {
        split: sorted((position for group in members for position in group), key=lots.__getitem__)
        for split, members in splits.items()
    }


def copy_groups(contents: Contents) -> list[list[int]]:
    """Group the positions of items that share a key, directly or through other items."""
    parents = list(range(len(contents)))

    def root(position: int) -> int:
        while parents[position] != position:
            parents[position] = parents[parents[position]]
            position = parents[position]
        return position

    first_holders: dict[Hashable, int] = {}
    for position, keys in enumerate(contents):
        for key in keys:
            parents[root(position)] = root(first_holders.setdefault(key, position))
    groups: dict[int, list[int]] = {}
    for position in range(len(contents)):
        groups.setdefault(root(position), []).append(position)
    return list(groups.values())


def _lot(seed: int, name: str) -> bytes:
    """Return an item's random place in the drawing, which depends on nothing but the seed and its name."""
    return hashlib.sha256(unicodedata.normalize("NFC", f"{seed}/{name}").encode()).digest()


def _take(groups: Sequence[list[int]], size: int) -> tuple[list[list[int]], list[list[int]]]:
    """Return the first groups that together hold no more than `size` items, and the others. Neither is empty."""
    taken: list[list[int]] = []
    rest = []
    count = 0
    for group in groups:
        if count + len(group) <= size and len(taken) < len(groups) - 1:
            taken.append(group)
            count += len(group)
        else:
            rest.append(group)
    if not taken:
        taken.append(min(rest, key=len))
        rest.remove(taken[0])
    return taken, rest


def validation_split(names: Iterable[str]) -> str | None:
    """Return the split that is meant for validation: "val", or else the first one such as "val_seen" or "dev2"."""
    fitting = [name for name in names if _VALIDATION.fullmatch(name) and "test" not in name]
    return "val" if "val" in fitting else next(iter(fitting), None)


def needs_validation(splits: Collection[str], share: float) -> bool:
    """Return whether a data set with these splits gives up `share` of train for validation."""
    return share > 0 and "train" in splits and validation_split(splits) is None


def with_validation(splits: Sequence[str]) -> list[str]:
    """Return the names of a data set's splits once a validation split has been drawn."""
    return [*DRAWN_SPLITS, *(split for split in splits if split != "train")]


def draw_validation(
    origin: object, noun: str, fingerprint: str, share: float, items: Callable[[], tuple[Sequence[str], Contents]]
) -> CachedArrays:
    """Return the ascending positions of "train" and "val" among the training items, with copies kept together.

    `items` gives their names and contents. It may be slow, so the result is cached under the split's `fingerprint`.
    """

    def build() -> dict[str, np.ndarray]:
        names, contents = items()
        fraction = min(share, MAX_HELD_OUT / max(1, len(names)))
        drawn = random_splits(names, {"val": fraction}, seed=0, contents=contents)
        if "val" not in drawn:
            raise UserError(
                f"{origin} has no validation split, and too few different {noun} in train to draw one. "
                "Add more, or set config.data.held_out=0 and config.eval_split=train."
            )
        return {part: np.sort(np.array(drawn[part], np.int32)) for part in DRAWN_SPLITS}

    drawn = CachedArrays("held-out", (fingerprint, share, MAX_HELD_OUT), build)
    log.info(f"{origin} has no validation split, so {len(drawn['val']):,} of its training {noun} are held out for one.")
    return drawn


def content_key(*arrays: np.ndarray) -> bytes:
    """Return a key that is equal for copies."""
    return hashlib.blake2b(b"".join(array.tobytes() for array in arrays), digest_size=16).digest()


def renumber_captions(caption_owners: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the captions of some images or clips, the ascending `owners`, and each one's place in those."""
    captions = np.flatnonzero(np.isin(caption_owners, owners))
    return captions, np.searchsorted(owners, caption_owners[captions]).astype(np.int32)


def items_at(items: Iterable[_Item], positions: np.ndarray) -> Iterator[_Item]:
    """Yield the items at the ascending `positions`."""
    remaining = iter(positions.tolist())
    position = next(remaining, None)
    for number, item in enumerate(items):
        if number == position:
            yield item
            position = next(remaining, None)
