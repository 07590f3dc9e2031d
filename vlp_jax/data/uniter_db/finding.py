"""From `data.path` to the stores of each split."""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.data.uniter_db.database import DATA
from vlp_jax.data.uniter_db.description import StorePaths, description_text, read_description
from vlp_jax.data.uniter_db.image_store import COMPRESSED, ImageStore, Rule, Wanted
from vlp_jax.data.uniter_db.text_store import LISTS, TextStore, require_one_tokenizer
from vlp_jax.errors import UserError, some


@dataclasses.dataclass(frozen=True)
class SplitStores:
    texts: list[TextStore]
    images: list[ImageStore]


@dataclasses.dataclass(frozen=True)
class Catalogue:
    root: Path
    splits: dict[str, SplitStores]

    def tokenizer_name(self) -> str | None:
        names = {text.folder: text.tokenizer_name for split in self.splits.values() for text in split.texts}
        require_one_tokenizer(names)
        return next(filter(None, names.values()), None)

    def features(self) -> FeatureInfo:
        samples = {store.folder: store.sample() for split in self.splits.values() for store in split.images}
        widths = {sample.features_RD.shape[1]: folder for folder, sample in samples.items()}
        classes = {0 if s.class_probs_RC is None else s.class_probs_RC.shape[1]: f for f, s in samples.items()}
        for sizes, what in ((widths, "-wide features"), ({n: f for n, f in classes.items() if n}, " classes")):
            if len(sizes) > 1:
                (one, first), (other, second), *_ = sizes.items()
                raise UserError(f"{first} has {one}{what}, and {second} has {other}{what}. Use one detector's stores.")
        if 0 in classes and len(classes) > 1:
            log.warning("%s has no soft_labels, so those of the other stores are not used.", classes[0])
        return FeatureInfo(ORIGINAL_DETECTOR, min(widths), min(classes))


def find_catalogue(path: str) -> Catalogue | None:
    """None if `path` has nothing to do with such stores."""
    place = _absolute(path)
    if place.is_file():
        return _from_description(place)
    if not place.exists():
        text, colon, images = path.partition(".db:")
        return _from_text_store(_absolute(f"{text}.db"), _absolute(images)) if colon else None
    return _from_text_store(place, None) if is_text_store(place) else _from_folder(place)


def _from_description(file: Path) -> Catalogue:
    places, wanted = read_description(file)
    candidates = {name: _images_in(split.images, wanted) for name, split in places.items()}
    splits, doubts = _match({name: split.text for name, split in places.items()}, candidates)
    if doubts:
        raise UserError(f"{doubts[0]} In {file}, name only the store that you mean.")
    return _finish(file, splits, candidates)


def _from_text_store(folder: Path, images: Path | None) -> Catalogue:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give a text store before the colon, and its images after it.")
    candidates = _images_in([images], Wanted()) if images else _images_near(TextStore(folder))
    return _settle(folder, {_split_of(folder.name) or "train": [folder]}, candidates, [])


def _from_folder(root: Path) -> Catalogue | None:
    stores = list(stores_below(root))
    texts, images = ([store for store in stores if test(store)] for test in (is_text_store, is_image_store))
    if not stores:
        return None
    if not texts:
        raise UserError(f"{root} holds image stores, but no text store. Give a folder with both, or TEXT.db:IMAGES.")
    if not images:
        raise UserError(f"{root} holds text stores, but no image store. Give a folder with both, or TEXT.db:IMAGES.")
    splits, doubts = collections.defaultdict(list), []
    for folder in texts:
        split = _split_of(folder.name) or _split_of(str(folder.parent.relative_to(root)))
        if not split and len(texts) > 1:
            doubts.append(f"The name of {folder} does not tell its split.")
        splits[split or "train"].append(folder)
    # More training data does no harm, but a score over two merged test sets would match no published one.
    for split, folders in splits.items():
        if split != "train" and len(folders) > 1:
            doubts.append(f"There are several {split} stores: {some([folder.name for folder in folders])}.")
    ordered = {split: splits[split] for split in SPLITS if split in splits}
    return _settle(root, ordered, open_image_stores(images, Wanted()), doubts)


def _images_in(places: Sequence[Path], wanted: Wanted) -> list[ImageStore]:
    stores = []
    for place in places:
        if not (folders := image_folders(place) if place.is_dir() else []):
            raise UserError(f"{place} holds no image store. Give the folder that has feat_th..., feat_numbb... or all.")
        if not (allowed := open_image_stores(folders, wanted)):
            there = some([folder.name for folder in folders])
            raise UserError(f"{place} has no store for {wanted}, only {there}. Change those settings, or omit them.")
        stores += allowed
    return stores


def _images_near(text: TextStore) -> list[ImageStore]:
    """Below the folder that holds the text store, or else below the one that holds that."""
    for place in text.folder.parents[:2]:
        stores = open_image_stores(image_folders(place, depth=3), Wanted())
        if any(store.holds(text.index["image_names"]).any() for store in stores):
            return stores
    raise UserError(
        f"No image store near {text.folder} holds its images, such as {text.index['image_names'][0].decode()}. "
        f"Name their folder after a colon: {text.folder}:IMAGES."
    )


def _settle(root: Path, texts: Mapping[str, Sequence[Path]], images: list[ImageStore], doubts: list[str]) -> Catalogue:
    """For stores that were found rather than listed. Where there is doubt, the user gets our guess to correct."""
    candidates = dict.fromkeys(texts, images)
    splits, image_doubts = _match(texts, candidates)
    if doubts := doubts + image_doubts:
        guess = {
            name: StorePaths(list(texts[name]), [store.folder for store in split.images or images])
            for name, split in splits.items()
        }
        raise UserError(
            f"{' '.join(list(dict.fromkeys(doubts))[:3])} Save the following as a .json file, correct it, "
            f"and give that file as config.data.path:\n{description_text(guess)}"
        )
    return _finish(root, splits, candidates)


def _match(
    texts: Mapping[str, Sequence[Path]], candidates: Mapping[str, Sequence[ImageStore]]
) -> tuple[dict[str, SplitStores], list[str]]:
    splits, doubts = {}, []
    for name, folders in texts.items():
        for one, other in itertools.combinations(folders, 2):
            if one.samefile(other):
                raise UserError(f"The split {name} has the text store {other} twice. List it once.")
        stores = [TextStore(folder) for folder in folders]
        chosen: dict[Path, ImageStore] = {}
        for text in stores:
            images, found = choose_image_stores(text.index["image_names"], candidates[name])
            chosen |= {store.folder: store for store in images}
            doubts += found
        splits[name] = SplitStores(stores, list(chosen.values()))
    return splits, doubts


def _finish(root: Path, splits: dict[str, SplitStores], candidates: Mapping[str, Sequence[ImageStore]]) -> Catalogue:
    """A split without its images is refused only when it is used, unless there is no other."""
    if not any(split.images for split in splits.values()):
        name, split = next(iter(splits.items()))
        raise UserError(
            f"The images of {split.texts[0].folder}, such as {split.texts[0].index['image_names'][0].decode()}, "
            f"are not in {some([str(store.folder) for store in candidates[name]], 3)}. Give the store that has them."
        )
    for name, split in splits.items():
        images = ", ".join(f"{_short(store.folder, root)} ({store.rule})" for store in split.images) or "no images"
        log.info("%s: %s with %s", name, ", ".join(text.folder.name for text in split.texts), images)
    return Catalogue(root, splits)


def _split_of(name: str) -> str | None:
    named = {split_name(word) for word in re.findall(r"[a-z]+", name.lower())}.intersection(SPLITS)
    return named.pop() if len(named) == 1 else None


def _short(folder: Path, root: Path) -> Path:
    return folder.relative_to(root) if folder.is_relative_to(root) else folder


def _absolute(path: str) -> Path:
    """Links stay as they are, because their names tell splits and variants."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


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
