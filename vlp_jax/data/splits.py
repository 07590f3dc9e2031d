"""The rule by which splits are drawn: at random, by name, and with equal contents kept together."""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence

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
