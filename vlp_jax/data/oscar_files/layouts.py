"""From `data.path` to the files of each split, in any of Oscar's layouts.

For captioning, a YAML file names each split's features, labels and captions. For retrieval, a split has
SPLIT_captions.pt. Its features are in one features.tsv for all splits (2021), or in a file of tensors (2020).
The layouts of questions and of pre-training have modules of their own.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.formats.fields import name_key
from vlp_jax.data.formats.paths import NamedPaths
from vlp_jax.data.oscar_files import pretraining, questions
from vlp_jax.data.oscar_files.features import GEOMETRY, FeatureTensors, FeatureTsv, common_width
from vlp_jax.data.oscar_files.pairs import SplitContents, SplitFiles
from vlp_jax.data.oscar_files.tables import (
    check_label_end,
    json_list,
    read_by_image,
    read_label_rows,
    read_saved_labels,
)
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.errors import UserError, some

_YAML_SUFFIXES = (".yaml", ".yml")
_CAPTIONS = "_captions.pt"
_MOST_DESCRIPTION_BYTES = 1 << 20  # A larger JSON file is a part of some data set, and describes none.


@dataclasses.dataclass(frozen=True)
class OscarFiles:
    """The splits of one data set, before any of their files is read."""

    root: Path
    splits: Mapping[str, Callable[[], SplitFiles]]  # Each finds its files, or raises a UserError.

    def open(self) -> tuple[FeatureInfo, dict[str, SplitFiles | UserError]]:
        """Return the sizes of the features, and each split's files or the reason why it cannot be used.

        A split whose files are absent is refused only when it is used, as people often download just one.
        """
        splits: dict[str, SplitFiles | UserError] = {}
        feature_files = []
        for name, find in self.splits.items():
            try:
                split = splits[name] = find()
            except UserError as error:
                splits[name] = error
                continue
            feature_files.append(split.features)
            width = common_width(feature_files)
            split.check_ends()
        faults = {name: split for name, split in splits.items() if isinstance(split, UserError)}
        if not feature_files:
            raise next(iter(faults.values()))
        for name, fault in faults.items():
            log.warning("The split %s cannot be used. %s", name, fault)
        return FeatureInfo(ORIGINAL_DETECTOR, width - GEOMETRY, classes=0), splits


def find_oscar_files(path: str) -> OscarFiles | None:
    """Return the files that a folder, a YAML or JSON file or FOLDER:FEATURES.tsv names, or None if not Oscar's."""
    place = _absolute(path)
    if place.is_dir():
        layout = _captioning(place, _split_descriptions(place)) or _retrieval(place, features=None)
        return layout or _layout(place, questions.folder_splits(place) or pretraining.folder_splits(_yaml_files(place)))
    if place.suffix.lower() in _YAML_SUFFIXES:
        return _layout(place, pretraining.folder_splits([place])) or _captioning(place, {place.stem: place})
    if place.suffix.lower() == ".json":
        fields = _read_description(place)
        return _layout(place, questions.listed_splits(place, fields) or pretraining.listed_splits(place, fields))
    if place.suffix.lower() != ".tsv" or place.exists() or ":" not in path:
        return None
    folder, features = map(_absolute, path.rsplit(":", 1))
    if not features.is_file():
        raise UserError(f"{features} is not a file. After the colon, give the TSV file of features.")
    layout = _retrieval(folder, features)
    if layout is None:
        raise UserError(f"{folder} has no file such as test_captions.pt. Before the colon, give the folder of those.")
    return layout


def _layout(root: Path, splits: Mapping[str, Callable[[], SplitFiles]]) -> OscarFiles | None:
    return OscarFiles(root, splits) if splits else None


def _read_description(path: Path) -> dict[str, Any]:
    """Return the contents of a JSON file that may describe a data set. If it is damaged, a later reader says so."""
    if not path.is_file() or path.stat().st_size > _MOST_DESCRIPTION_BYTES:
        return {}
    try:
        return files.read_json_object(path)
    except UserError:
        return {}


def _yaml_files(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [path for path in paths if path.suffix.lower() in _YAML_SUFFIXES and not path.name.startswith(".")]


def _captioning(root: Path, descriptions: Mapping[str, Path]) -> OscarFiles | None:
    splits = {name: functools.partial(_CaptioningSplit, path) for name, path in descriptions.items()}
    return _layout(root, splits)


def _retrieval(folder: Path, features: Path | None) -> OscarFiles | None:
    names = sorted(path.name.removesuffix(_CAPTIONS) for path in folder.glob(f"[!.]*{_CAPTIONS}"))
    splits = {name: functools.partial(_retrieval_split, folder, name, features) for name in names}
    return _layout(folder, splits)


def _absolute(path: str) -> Path:
    """Make a path absolute. Links stay as they are: their names tell splits, and their neighbours are looked for."""
    return Path(path).expanduser().absolute()


# Captioning


def _split_descriptions(folder: Path) -> dict[str, Path]:
    """Return each split's YAML file. Those of other programs are left out."""
    return {path.stem: path for path in _yaml_files(folder) if _describes_split(path)}


class _CaptioningSplit(SplitFiles):
    """The files that a YAML file names. Labels and features have the same images in the same order."""

    def __init__(self, description: Path) -> None:
        named = NamedPaths(description, _read_yaml(description), ("feature", "label", "caption"))
        self.features = FeatureTsv(_named_file(named, "feature"))
        self._labels = _named_file(named, "label")
        self._captions = _named_file(named, "caption") if named.given("caption") else None
        self.text_files = [path for path in (self._labels, self._captions) if path]

    def check_ends(self) -> None:
        check_label_end(self._labels)

    def read(self) -> SplitContents:
        labelled = list(read_label_rows(self._labels))
        names = [key for key, _ in labelled]
        tags = [text for _, text in labelled]
        self._compare_keys(names)
        images: dict[str, int] = {}
        for image, name in enumerate(names):
            earlier = images.setdefault(name, image)
            if earlier != image:
                raise UserError(
                    f"{self._labels}, row {image + 1}: the image {name} is in row {earlier + 1} too. "
                    f"Remove one of the rows, here and in {self.features.path.name}."
                )
        captions = _read_captions(self._captions, images, self._labels) if self._captions else ([], [], [])
        return SplitContents(names, tags, range(len(names)), *captions)

    def _compare_keys(self, names: Sequence[str]) -> None:
        keys = self.features.image_keys()
        for row, (name, key) in enumerate(zip(names, keys, strict=False), start=1):
            if id_key(name) != id_key(key):
                raise UserError(
                    f"{self._labels}, row {row}: the image is {name}, but that row of {self.features.path} has {key}. "
                    "Give both files the same images in the same order."
                )
        if len(names) != len(keys):
            raise UserError(
                f"{self._labels} has {len(names):,} rows, and {self.features.path} has {len(keys):,}. "
                "Give both files the same images. If the shorter one was cut off, copy or download it again."
            )


def _describes_split(path: Path) -> bool:
    """Return whether a YAML file names a TSV file of features or labels."""
    try:
        fields = _read_yaml(path)
    except UserError:
        return path.is_file() and b".tsv" in path.read_bytes()  # A damaged one is kept, so that its fault is told.
    named = (str(value) for key, value in fields.items() if name_key(str(key)).rstrip("s") in ("feature", "label"))
    return any(name.strip().lower().endswith(".tsv") for name in named)


def _read_yaml(path: Path) -> dict[str, Any]:
    fields = files.read_yaml(path)
    if not isinstance(fields, dict):
        raise UserError(f"{path} does not describe a split. Give it lines such as `feature: train.feature.tsv`.")
    return fields


def _named_file(named: NamedPaths, key: str) -> Path:
    if not (path := named.find(key)):
        raise UserError(f"{named.path} names no {key} file. Add a line `{key}: FILE`.")
    if not path.is_file():
        raise UserError(
            f"{named.path} names the {key} file {named.given(key)}, which is neither in {named.path.parent} nor in "
            "the current folder. Put it there, or correct the name."
        )
    return path


def _read_captions(path: Path, images: Mapping[str, int], labels: Path) -> tuple[list[str], list[str], list[int]]:
    """Return each caption's id, text and image."""
    entries = files.read_json(path, None)
    entries = entries.get("annotations") if isinstance(entries, dict) else entries
    if not isinstance(entries, list):
        raise UserError(f'{path} is not a list of {{"image_id": ..., "caption": ...}}. Give the file of captions.')
    by_key = {id_key(name): image for name, image in images.items()}
    ids, texts, caption_images = [], [], []
    for number, entry in enumerate(entries):
        if not isinstance(entry, dict) or "image_id" not in entry or not isinstance(entry.get("caption"), str):
            raise UserError(f'{path}, entry {number + 1}: it needs an "image_id" and a "caption" string. Correct it.')
        key = entry["image_id"]
        image = images.get(str(key), by_key.get(id_key(key)))
        if image is None:
            raise UserError(
                f"{path}, entry {number + 1}: the image {key} is not in {labels}. "
                "Remove the caption, or give the labels and features that have its image."
            )
        ids.append(str(entry.get("id", number)))
        texts.append(entry["caption"])
        caption_images.append(image)
    return ids, texts, caption_images


# Retrieval


def _retrieval_split(folder: Path, split: str, features: Path | None) -> SplitFiles:
    captions = folder / f"{split}{_CAPTIONS}"
    if features or (folder / "features.tsv").is_file():
        return _Split2021(captions, features or folder / "features.tsv")
    if tensors := _of_one_type(folder, f"{split}_img_", "frcnn", "_feats.pt"):
        return _Split2020(captions, tensors, _of_one_type(folder, f"{split}_", "vg", "_labels.pt"))
    raise UserError(
        f"{folder} has {captions.name}, but neither features.tsv nor {split}_img_frcnn_feats.pt. "
        f"Name the features after a colon: {folder}:FEATURES.tsv."
    )


class _RetrievalSplit(SplitFiles):
    """A split whose captions are in a `torch.save` file, by image."""

    def __init__(self, captions: Path, labels: Path | None) -> None:
        self._captions, self._labels = captions, labels
        self.text_files = [path for path in (captions, labels) if path]

    @abc.abstractmethod
    def _feature_rows(self, captioned: Sequence[str]) -> dict[str, int]:
        """Return the split's images in order, each with its number in the feature file."""

    @abc.abstractmethod
    def _read_tags(self, labels: Path, images: Mapping[str, int]) -> dict[str, str]:
        """Return the tags of at least these images."""

    def read(self) -> SplitContents:
        captions = {}
        for key, value in read_by_image(self._captions, "captions").items():
            texts = json_list(value)
            if texts is None or not all(isinstance(text, str) for text in texts):
                raise UserError(f"{self._captions}: the captions of image {key} are not a list of strings. Fix them.")
            captions[key] = texts
        rows = self._feature_rows(list(captions))
        self._require_images(list(captions), rows, self.features.path)
        tags = dict.fromkeys(rows, "")
        if self._labels:
            tags = self._read_tags(self._labels, rows)
            self._require_images(list(rows), tags, self._labels)
        counts = [len(captions.get(key, ())) for key in rows]
        return SplitContents(
            names=list(rows),
            tags=[tags[key] for key in rows],
            feature_rows=list(rows.values()),
            caption_ids=[f"{key}#{n}" for key, count in zip(rows, counts, strict=True) for n in range(count)],
            captions=[text for key in rows for text in captions.get(key, ())],
            caption_images=[image for image, count in enumerate(counts) for _ in range(count)],
        )

    def _require_images(self, keys: Sequence[str], present: Mapping[str, object], path: Path) -> None:
        if absent := [key for key in keys if key not in present]:
            raise UserError(
                f"{path} lacks {len(absent):,} of the {len(keys):,} images that go with {self._captions}: "
                f"{some(absent)}. Give the file that has them. If it was cut off, copy or download it again."
            )


class _Split2021(_RetrievalSplit):
    """A split whose images are those with captions, in TSV files of features and labels that all splits share."""

    def __init__(self, captions: Path, features: Path) -> None:
        self.features = FeatureTsv(features)
        labels = features.with_name("predictions.tsv")
        self._row_numbers = features.with_name("imageid2idx.json")
        if not labels.is_file():
            log.warning("%s is missing, so the images of %s have no tags.", labels, captions.name)
        super().__init__(captions, labels if labels.is_file() else None)
        if self._row_numbers.is_file():
            self.text_files.append(self._row_numbers)

    def check_ends(self) -> None:
        if self._labels:
            check_label_end(self._labels)

    def _feature_rows(self, captioned: Sequence[str]) -> dict[str, int]:
        keys = [id_key(key) for key in self.features.image_keys()]
        rows = {key: row for row, key in enumerate(keys)}
        if self._row_numbers in self.text_files:
            stated = {id_key(key): row for key, row in files.read_json_object(self._row_numbers).items()}
            for key in captioned:
                if key in rows and key in stated:
                    rows[key] = self._checked_row(key, stated[key], keys)
        return {key: rows[key] for key in captioned if key in rows}

    def _checked_row(self, key: str, row: object, keys: Sequence[str]) -> int:
        """Return the row that imageid2idx.json gives an image. Refuse one that holds another image."""
        if isinstance(row, int) and 0 <= row < len(keys) and keys[row] == key:
            return row
        raise UserError(
            f"{self.features.path}, row {keys.index(key) + 1}: the image {key} is here, but {self._row_numbers} has "
            f"{row!r} for it, counting from 0. Use the file that came with these features, or delete it."
        )

    def _read_tags(self, labels: Path, images: Mapping[str, int]) -> dict[str, str]:
        return {id_key(key): tags for key, tags in read_label_rows(labels, lambda key: id_key(key) in images)}


class _Split2020(_RetrievalSplit):
    """A split whose images are those in its own file of tensors."""

    def __init__(self, captions: Path, features: Path, labels: Path | None) -> None:
        self.features = FeatureTensors(features)
        if not labels:
            log.warning("There is no file of labels such as SPLIT_vg_labels.pt beside %s, so it has no tags.", features)
        super().__init__(captions, labels)

    def check_ends(self) -> None:
        """Do nothing: only reading a whole `torch.save` file tells whether it was cut off."""

    def _feature_rows(self, captioned: Sequence[str]) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.features.image_keys())}

    def _read_tags(self, labels: Path, images: Mapping[str, int]) -> dict[str, str]:
        return read_saved_labels(labels)


def _of_one_type(folder: Path, prefix: str, usual: str, suffix: str) -> Path | None:
    """Return the file PREFIX + TYPE + SUFFIX of Oscar's `usual` type, or else of the only type there."""
    if (path := folder / f"{prefix}{usual}{suffix}").is_file():
        return path
    names = sorted(
        path.name for path in folder.iterdir() if path.name.startswith(prefix) and path.name.endswith(suffix)
    )
    if len(names) > 1:
        raise UserError(f"{folder} has {some(names)}. Link the one to use as {path.name}.")
    return folder / names[0] if names else None
