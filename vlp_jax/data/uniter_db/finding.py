"""From `data.path` to the stores of each split.

The path may be a folder to search, one text store, TEXT.db:IMAGES, or a *description*: a JSON file that lists the
stores. If a search leaves any doubt, the user gets our guess as a description to correct.

A description looks like {"splits": {"train": {"text": ["a.db", "b.db"], "images": "img_db/coco"}}}. An entry of
`images` is a store, or a folder with stores below it. Its optional keys select a variant:

- `conf_th`, `min_bb` and `max_bb`: the `feat_th` store with these numbers, or else `all`, trimmed by them.
- `num_bb`, with `conf_th` -1 or absent: the `feat_numbb` store with this number, or else the first boxes of `all`.
- `compressed_db`: only stores that end in `_compressed`, or only the others.

Its optional key `ans2label` is the file that names the answers of VQA's stores.
"""

import collections
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.formats.paths import typed_path
from vlp_jax.data.questions.answer_list import NLVR2_CLASSES, SNLI_VE_CLASSES, read_answer_list
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.data.uniter_db.database import DATA_FILE
from vlp_jax.data.uniter_db.image_store import (
    COMPRESSED,
    FIXED_COUNT,
    BoxOptions,
    BoxRule,
    ImageStore,
    choose_image_stores,
    open_image_stores,
)
from vlp_jax.data.uniter_db.targets import StoreTask
from vlp_jax.data.uniter_db.text_store import LISTS, TextStore, require_one_tokenizer
from vlp_jax.errors import UserError, closest, some

_DEPTH = 4  # The originals' download has its image stores three folders down.
_EXAMPLE = '{"splits": {"train": {"text": ["txt_db/train.db"], "images": ["img_db/coco"]}}}'
_PUBLISHED_SPLITS = {"vqa_trainval.db": "train", "vqa_vg.db": "train", "vqa_devval.db": "val"}  # No word tells these.
_ANSWER_FILES = ("ans2label.json", "ans2label.pkl")

_TextFolders = Mapping[str, Sequence[Path]]  # by split
_Candidates = Mapping[str, Sequence[ImageStore]]  # by split: the stores in which its images may be


@dataclasses.dataclass(frozen=True)
class SplitStores:
    """The stores of one split."""

    texts: list[TextStore]
    images: list[ImageStore]


@dataclasses.dataclass(frozen=True)
class UniterStores:
    """The stores of every split of one data set."""

    root: Path
    splits: dict[str, SplitStores]
    answer_file: Path | None = None  # the one that a description names

    @property
    def texts(self) -> list[TextStore]:
        return [text for split in self.splits.values() for text in split.texts]

    @property
    def task(self) -> StoreTask:
        """What the text stores are for. Those of different tasks have only their texts and images in common."""
        tasks = {text.task for text in self.texts}
        return tasks.pop() if len(tasks) == 1 else "captions"

    def answer_names(self) -> tuple[str, ...]:
        """Return the answers that the targets' numbers stand for, or none if no file names them.

        The stores do not hold VQA's list. It is looked for in the first text store, and in the two folders above that.
        """
        if self.answer_file:
            return read_answer_list(self.answer_file)
        if self.task != "VQA":
            return SNLI_VE_CLASSES if self.task == "SNLI-VE" else NLVR2_CLASSES
        store = self.texts[0].folder
        places = [folder / name for folder in (store, *store.parents[:2]) for name in _ANSWER_FILES]
        file = next(filter(_is_file, places), None)
        if file is None:
            return ()
        log.info("The answers are those of %s.", file)
        return read_answer_list(file)

    def tokenizer_name(self) -> str | None:
        """Return the tokeniser that the text stores name, if any does. Refuse stores that name different ones."""
        names = {text.folder: text.tokenizer_name for text in self.texts}
        require_one_tokenizer(names)
        return next((name for name in names.values() if name), None)

    def features(self) -> FeatureInfo:
        """Return the sizes of the image stores' regions. Refuse stores that differ in them."""
        folder_by_width, folder_by_classes = {}, {}
        for split in self.splits.values():
            for store in split.images:
                width, classes = store.region_sizes()
                folder_by_width[width] = folder_by_classes[classes] = store.folder
        _require_one_size(folder_by_width, "-wide features")
        _require_one_size({classes: folder for classes, folder in folder_by_classes.items() if classes}, " classes")
        if 0 in folder_by_classes and len(folder_by_classes) > 1:
            log.warning("%s has no soft_labels, so those of the other stores are not used.", folder_by_classes[0])
        return FeatureInfo(ORIGINAL_DETECTOR, min(folder_by_width), min(folder_by_classes))


def _require_one_size(folder_by_size: Mapping[int, Path], unit: str) -> None:
    if len(folder_by_size) > 1:
        (size, folder), (other_size, other), *_ = folder_by_size.items()
        raise UserError(f"{folder} has {size}{unit}, and {other} has {other_size}{unit}. Use one detector's stores.")


def find_uniter_stores(path: str) -> UniterStores | None:
    """Return the stores that `path` names, or None if it has nothing to do with such stores."""
    place = files.absolute_path(path)
    if place.is_file():
        return _from_description(place)
    if not place.exists():
        text, colon, images = path.partition(".db:")
        return _from_text_store(files.absolute_path(f"{text}.db"), files.absolute_path(images)) if colon else None
    return _from_text_store(place, images=None) if _is_text_store(place) else _from_folder(place)


def _from_text_store(folder: Path, images: Path | None) -> UniterStores:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give a text store before the colon, and its images after it.")
    candidates = _images_in([images], BoxOptions()) if images else _images_near(TextStore(folder))
    return _accept_guess(folder, {_split_of(folder.name) or "train": [folder]}, candidates, doubts=[])


def _from_folder(root: Path) -> UniterStores | None:
    stores = list(_stores_below(root, _DEPTH))
    if not stores:
        return None
    texts = [store for store in stores if _is_text_store(store)]
    images = [store for store in stores if _is_image_store(store)]
    if not texts:
        raise UserError(f"{root} holds image stores, but no text store. Give a folder with both, or TEXT.db:IMAGES.")
    if not images:
        raise UserError(f"{root} holds text stores, but no image store. Give a folder with both, or TEXT.db:IMAGES.")
    splits = collections.defaultdict(list)
    doubts = []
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
    return _accept_guess(root, ordered, open_image_stores(images, BoxOptions()), doubts)


def _split_of(name: str) -> str | None:
    """Return the split that the words of a name tell, if they tell exactly one."""
    if name in _PUBLISHED_SPLITS:
        return _PUBLISHED_SPLITS[name]
    named = {split_name(word) for word in re.findall(r"[a-z]+", name.lower())}.intersection(SPLITS)
    return named.pop() if len(named) == 1 else None


# Matching text stores with image stores


def _accept_guess(root: Path, texts: _TextFolders, images: list[ImageStore], doubts: list[str]) -> UniterStores:
    """Match stores that were found rather than listed. If there is doubt, refuse, with a description to correct."""
    candidates = dict.fromkeys(texts, images)
    splits, image_doubts = _match(texts, candidates)
    tasks = sorted({text.task for split in splits.values() for text in split.texts})
    task_doubts = [f"The text stores are for different tasks: {', '.join(tasks)}."] if len(tasks) > 1 else []
    doubts = list(dict.fromkeys(task_doubts + doubts + image_doubts))
    if not doubts:
        return _accept(root, splits, candidates)
    # The paths are absolute, so that it can be saved anywhere: the data's own folder may be read-only.
    guess = {
        name: {"text": list(texts[name]), "images": [store.folder for store in split.images or images]}
        for name, split in splits.items()
    }
    description = json.dumps({"splits": guess}, indent=2, ensure_ascii=False, default=str)
    raise UserError(
        f"{' '.join(doubts[:3])} Save the following as a .json file, correct it, "
        f"and give that file as config.data.path:\n{description}"
    )


def _match(texts: _TextFolders, candidates: _Candidates) -> tuple[dict[str, SplitStores], list[str]]:
    """Open the text stores, and choose their image stores. Also return a sentence for each doubt about that."""
    splits = {}
    doubts = []
    for name, folders in texts.items():
        for folder, other in itertools.combinations(folders, 2):
            if folder.samefile(other):
                raise UserError(f"The split {name} has the text store {other} twice. List it once.")
        stores = [TextStore(folder) for folder in folders]
        chosen: dict[Path, ImageStore] = {}
        for text in stores:
            images, new_doubts = choose_image_stores(text.index["image_names"], candidates[name])
            chosen |= {store.folder: store for store in images}
            doubts += new_doubts
        splits[name] = SplitStores(stores, list(chosen.values()))
    return splits, doubts


def _accept(root: Path, splits: dict[str, SplitStores], candidates: _Candidates) -> UniterStores:
    """Log what each split reads. One without its images is refused only when it is used, unless there is no other."""
    if not any(split.images for split in splits.values()):
        name, split = next(iter(splits.items()))
        text = split.texts[0]
        raise UserError(
            f"The images of {text.folder}, such as {text.index['image_names'][0].decode()}, "
            f"are not in {some([str(store.folder) for store in candidates[name]], 3)}. Give the store that has them."
        )
    for name, split in splits.items():
        images = ", ".join(f"{_shortened(store.folder, root)} ({store.rule})" for store in split.images) or "no images"
        log.info("%s: %s with %s", name, ", ".join(text.folder.name for text in split.texts), images)
    return UniterStores(root, splits)


def _shortened(folder: Path, root: Path) -> Path:
    return folder.relative_to(root) if folder.is_relative_to(root) else folder


# Searching folders


def image_folders(place: Path, depth: int = _DEPTH) -> list[Path]:
    """Return the image stores below `place`, or `place` itself if it is one, under whatever name."""
    if _is_file(place / DATA_FILE) and not _is_text_store(place):
        return [place]
    return [folder for folder in _stores_below(place, depth) if _is_image_store(folder)]


def _images_in(places: Sequence[Path], options: BoxOptions) -> list[ImageStore]:
    """Open the image stores in folders that the user named. Refuse a folder that has none for these options."""
    stores = []
    for place in places:
        folders = image_folders(place) if place.is_dir() else []
        if not folders:
            raise UserError(f"{place} holds no image store. Give the folder that has feat_th..., feat_numbb... or all.")
        allowed = open_image_stores(folders, options)
        if not allowed:
            there = some([folder.name for folder in folders])
            raise UserError(f"{place} has no store for {options}, only {there}. Change those settings, or omit them.")
        stores += allowed
    return stores


def _images_near(text: TextStore) -> list[ImageStore]:
    """Open the image stores below the folder that holds a text store, or else below the one that holds that."""
    for place in text.folder.parents[:2]:
        stores = open_image_stores(image_folders(place, depth=3), BoxOptions())
        if any(store.holds(text.index["image_names"]).any() for store in stores):
            return stores
    raise UserError(
        f"No image store near {text.folder} holds its images, such as {text.index['image_names'][0].decode()}. "
        f"Name their folder after a colon: {text.folder}:IMAGES."
    )


def _stores_below(root: Path, depth: int) -> Iterator[Path]:
    """Yield each store below a folder once. Links are followed, as data on several disks needs."""
    queue = collections.deque([(root, 0)])
    seen = set()
    while queue:
        folder, level = queue.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        if _is_text_store(folder) or _is_image_store(folder):
            yield folder
        elif level < depth:
            queue.extend((child, level + 1) for child in _subfolders(folder))


def _is_text_store(folder: Path) -> bool:
    """Return whether a folder is a text store. An incomplete one counts, so that what it lacks gets named."""
    has_a_list = any(_is_file(folder / name) for name in LISTS)
    return has_a_list or (folder.suffix == ".db" and _is_file(folder / DATA_FILE))


def _is_image_store(folder: Path) -> bool:
    is_untrimmed = folder.name.removesuffix(COMPRESSED) == "all" and _is_file(folder / DATA_FILE)
    return is_untrimmed or BoxRule.named_by(folder.name) is not None


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(folder / entry.name for entry in entries if entry.name[0] != "." and entry.is_dir())
    except OSError:  # A folder that we may not list, such as lost+found, holds nothing for us.
        return []


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - unlike Path's, it is False inside a folder that we may not enter


# Reading a description

_Paths = Annotated[
    list[Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]],
    pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]


class _DescribedSplit(pydantic.BaseModel, extra="forbid"):
    text: _Paths
    images: _Paths


class _Description(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    splits: dict[str, _DescribedSplit] = Field(min_length=1)
    conf_th: float | None = None
    min_bb: int | None = Field(None, ge=0)
    max_bb: int | None = Field(None, ge=1)
    num_bb: int | None = Field(None, ge=1)
    compressed_db: bool | None = None
    ans2label: str | None = None


def _from_description(file: Path) -> UniterStores:
    description = _read_description(file)
    options = BoxOptions(**description.model_dump(exclude={"splits", "ans2label"}))
    _check_options(options, file)
    texts: dict[str, list[Path]] = collections.defaultdict(list)
    images: dict[str, list[Path]] = collections.defaultdict(list)
    for name, split in description.splits.items():
        texts[split_name(name)] += [_named_folder(entry, file, f"splits.{name}.text") for entry in split.text]
        images[split_name(name)] += [_named_folder(entry, file, f"splits.{name}.images") for entry in split.images]
    candidates = {name: _images_in(places, options) for name, places in images.items()}
    splits, doubts = _match(texts, candidates)
    if doubts:
        raise UserError(f"{doubts[0]} In {file}, name only the store that you mean.")
    answer_file = typed_path(description.ans2label, file.parent) if description.ans2label else None
    return dataclasses.replace(_accept(file, splits, candidates), answer_file=answer_file)


def _read_description(file: Path) -> _Description:
    try:
        document = files.read_json_object(file)
    except UserError:
        if file.suffix.lower() == ".json":
            raise
        document = {}  # It may well be a table of captions, which needs no repair.
    if "splits" not in document or "format" in document:
        raise UserError(
            f"{file} is neither a data set's folder nor a list of stores, such as {_EXAMPLE}. "
            "To make a data set from captions, use `vlp-jax prepare`."
        )
    files.read_json(file, lambda pairs: _refuse_repeats(pairs, file))
    try:
        return _Description.model_validate(document)
    except pydantic.ValidationError as error:
        raise UserError(f"{file}: {' '.join(map(_explain, error.errors()))}") from error


def _check_options(options: BoxOptions, file: Path) -> None:
    if options.conf_th is not None and options.conf_th != FIXED_COUNT and not 0 <= options.conf_th <= 1:
        raise UserError(f"{file}: conf_th is {options.conf_th}. Give a probability, or -1 for a fixed num_bb.")
    if options.min_bb and options.max_bb and options.min_bb > options.max_bb and not options.rule(BoxRule()).is_fixed:
        raise UserError(f"{file}: min_bb is {options.min_bb} and max_bb is {options.max_bb}. Give min_bb <= max_bb.")


def _named_folder(entry: str, file: Path, key: str) -> Path:
    folder = typed_path(entry, file.parent)
    if not folder.is_dir():
        raise UserError(f"{file}: {key} names {folder}, which is not a folder. Give a path from the file's own folder.")
    return folder


def _refuse_repeats(pairs: list[tuple[str, Any]], file: Path) -> None:
    """Refuse a key that is given twice, even with one value: that line was copied, and meant to name other stores."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise UserError(f'{file}: "{key}" is given twice. Give it once; several stores go in one list.')


def _explain(fault: Mapping[str, Any]) -> str:
    """Turn one of pydantic's errors into a sentence."""
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        known = (_DescribedSplit if len(fault["loc"]) > 1 else _Description).model_fields
        return f"{key} is not a key of this file. {closest(fault['loc'][-1], known)}"
    if fault["type"] == "missing":
        return f"{key} is missing. Add it."
    if fault["type"] in ("model_type", "dict_type"):
        return f"{key} must be an object, as in {_EXAMPLE}."
    return f"{key} is {fault['input']!r:.60}. {fault['msg'].replace('Input', 'It', 1)}."
