"""Divides images into splits."""

import hashlib
import unicodedata
from collections.abc import Sequence

from vlp_jax.data.annotations.entries import SPLITS, Entry
from vlp_jax.prepare.settings import SplitSettings


def has_splits(entries: Sequence[Entry]) -> bool:
    """A source that calls everything "train" holds nothing out, so it counts as having none."""
    return any(entry.split not in (None, "train") for entry in entries)


def keep_splits(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    splits: dict[str, list[Entry]] = {name: [] for name in SPLITS}
    for entry in entries:
        splits.setdefault(entry.split or "train", []).append(entry)
    return {name: members for name, members in splits.items() if members}


def draw_splits(entries: Sequence[Entry], settings: SplitSettings) -> dict[str, list[Entry]]:
    """The draw depends on the seed and the images' names, and not on their order."""

    def lot(entry: Entry) -> bytes:
        return hashlib.sha256(unicodedata.normalize("NFC", f"{settings.seed}/{entry.name}").encode()).digest()

    rest = sorted(entries, key=lot)
    held_out = {}
    for name, fraction in (("val", settings.val_fraction), ("test", settings.test_fraction)):
        wanted = max(1, round(fraction * len(entries))) if fraction else 0
        count = min(wanted, len(rest) - 1)
        if count > 0:
            held_out[name], rest = rest[:count], rest[count:]
    return {"train": rest} | held_out
