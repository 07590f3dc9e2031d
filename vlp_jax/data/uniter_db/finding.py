"""Finds stores in folders, and the image stores that hold a text store's images."""

import collections
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vlp_jax.data.uniter_db.database import DATA
from vlp_jax.data.uniter_db.image_store import ImageStore
from vlp_jax.data.uniter_db.text_store import LISTS
from vlp_jax.data.uniter_db.variants import COMPRESSED, Rule, Wanted

DEPTH = 4  # The originals' download has its image stores three folders down.


def is_text_store(folder: Path) -> bool:
    """True of an incomplete one too, so that what it lacks gets named."""
    return any(_is_file(folder / name) for name in LISTS) or (folder.suffix == ".db" and _is_file(folder / DATA))


def is_image_store(folder: Path) -> bool:
    untrimmed = folder.name.removesuffix(COMPRESSED) == "all" and _is_file(folder / DATA)
    return untrimmed or Rule.named_by(folder.name) is not None


def stores_below(root: Path, depth: int = DEPTH) -> Iterator[Path]:
    """Follows links, as data on several disks needs, and yields each store once."""
    queue, seen = collections.deque([(root, 0)]), set()
    while queue:
        folder, level = queue.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        if is_text_store(folder) or is_image_store(folder):
            yield folder
        elif level < depth:
            queue.extend((child, level + 1) for child in _subfolders(folder))


def image_folders(place: Path, depth: int = DEPTH) -> list[Path]:
    """The image stores below `place`, or else `place` itself, under whatever name."""
    if _is_file(place / DATA) and not is_text_store(place):
        return [place]
    return [folder for folder in stores_below(place, depth) if is_image_store(folder)]


def open_image_stores(folders: Sequence[Path], wanted: Wanted) -> list[ImageStore]:
    """An untrimmed store follows the rule of the trimmed stores and nbb files around it, if they have just one."""
    names = [path.name for folder in folders for path in (folder, *folder.parent.glob("nbb_*.json"))]
    around = {rule for name in names if (rule := Rule.named_by(name)) and not rule.is_fixed}
    usual = around.pop() if len(around) == 1 else Rule()
    allowed = [folder for folder in folders if wanted.allows(folder.name)]
    return [ImageStore(folder, Rule.named_by(folder.name) or wanted.rule(usual)) for folder in allowed]


def choose_image_stores(names: np.ndarray, candidates: Sequence[ImageStore]) -> tuple[list[ImageStore], list[str]]:
    """The preferred stores that hold images of these names, and a sentence for each doubt about that choice."""
    chosen: list[ImageStore] = []
    doubts = []
    owners = np.full(len(names), -1, np.int32)
    holdings = [(store, store.holds(names)) for store in candidates]
    for store, held in sorted(holdings, key=lambda holding: (holding[0].preference, -holding[1].sum())):
        if (shared := held & (owners >= 0)).any():
            name, rival = names[shared.argmax()], chosen[owners[shared.argmax()]]
            if difference := _difference(rival, store, name):
                doubts.append(f"{rival.folder} and {store.folder} both hold {name.decode()}, with {difference}.")
            if difference or rival.rule != store.rule:
                continue
        if (new := held & (owners < 0)).any():
            owners[new] = len(chosen)
            chosen.append(store)
    return chosen, doubts


def _difference(one: ImageStore, other: ImageStore, name: bytes) -> str | None:
    """Variants of one store begin with the same region."""
    ours, theirs = (store.regions(name, 1, class_probs=False).features_RD.astype(np.float16) for store in (one, other))
    if not np.array_equal(ours, theirs, equal_nan=True):
        return "different features"
    return "different boxes kept" if one.form == other.form and one.rule != other.rule else None


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(folder / entry.name for entry in entries if entry.name[0] != "." and entry.is_dir())
    except OSError:  # A folder that we may not list, such as lost+found, holds nothing for us.
        return []


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - unlike Path's, it is False inside a folder that we may not enter
