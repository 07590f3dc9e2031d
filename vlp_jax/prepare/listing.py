"""Chooses the files of one sort from a folder, and says which others are passed over."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from vlp_jax.console import log
from vlp_jax.errors import some

FEATURE_FILE = re.compile(r"\.npz$", re.IGNORECASE)


def pick_files(folder: Path, names: Sequence[str], suffix: re.Pattern[str], noun: str) -> list[str]:
    """Returns those of a folder's `names` that have the `suffix`. If there are some, a warning counts the others."""
    picked = [name for name in names if suffix.search(name)]
    others = [name for name in names if not suffix.search(name)]
    if picked and others:
        counts = collections.Counter(PurePosixPath(name).suffix.lower() or "without a suffix" for name in others)
        sorts = some([f"{count:,} {sort}" for sort, count in counts.most_common()])
        log.warning(f"Files in {folder} that are not named as {noun} are passed over: {sorts}, such as {others[0]}.")
    return picked


def storable(names: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the names that a data set or an index can hold, and the reason for each of the others."""
    kept, skipped = [], {}
    for name in names:
        spelling = name.encode(errors="backslashreplace").decode()
        if spelling == name:
            kept.append(name)
        else:
            skipped[spelling] = "its name is not UTF-8"
    return kept, skipped
