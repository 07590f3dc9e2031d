"""The rule by which splits are drawn: at random, by name, and with equal contents kept together."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.errors import UserError

# For each item, keys of what it holds, such as a picture's digest or a post's text. Items that share one are copies.
Contents = Sequence[Collection[Hashable]]

_VALIDATION = re.compile(r"(mini)?(val|valid|validation|dev)([\d_-].*)?")


def draw(
    names: Sequence[str], fractions: Mapping[str, float], seed: int, contents: Contents | None = None
) -> dict[str, list[int]]:
    """Divides items into "train" and the splits of `fractions`, and returns each split's positions in `names`.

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
            held_out[split], groups = _take(groups, wanted=max(1, round(fraction * len(names))))
    splits = {"train": groups} | held_out
    return {
        split: sorted((position for group in members for position in group), key=lots.__getitem__)
        for split, members in splits.items()
    }


def copy_groups(contents: Contents) -> list[list[int]]:
    """Groups the positions of items that share a key, directly or through other items."""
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


def validation_split(names: Iterable[str]) -> str | None:
    """Returns the split that is meant for validation: "val", or else the first one such as "val_seen" or "dev2"."""
    fitting = [name for name in names if _VALIDATION.fullmatch(name) and "test" not in name]
    return "val" if "val" in fitting else next(iter(fitting), None)


def _lot(seed: int, name: str) -> bytes:
    return hashlib.sha256(unicodedata.normalize("NFC", f"{seed}/{name}").encode()).digest()


def _take(groups: Sequence[list[int]], wanted: int) -> tuple[list[list[int]], list[list[int]]]:
    """Returns the first groups that together hold no more than `wanted` items, and the others. Neither is empty."""
    taken: list[list[int]] = []
    rest, count = [], 0
    for group in groups:
        if count + len(group) <= wanted and len(taken) < len(groups) - 1:
            taken.append(group)
            count += len(group)
        else:
            rest.append(group)
    if not taken:
        taken.append(min(rest, key=len))
        rest.remove(taken[0])
    return taken, rest


PARTS = ("train", "val")
MOST = 1000  # images, clips or idioms. It is the size of the usual benchmarks, and bounds the time of an evaluation.


def needs_validation(splits: Collection[str], share: float) -> bool:
    """Return whether a data set with these splits gives up `share` of train for validation."""
    return share > 0 and "train" in splits and validation_split(splits) is None


def with_validation(splits: Sequence[str]) -> list[str]:
    return [*PARTS, *(split for split in splits if split != "train")]


def draw_validation(
    origin: object, noun: str, fingerprint: str, share: float, items: Callable[[], tuple[Sequence[str], Contents]]
) -> CachedArrays:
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

    drawn = CachedArrays("held-out", (fingerprint, share, MOST), build)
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
