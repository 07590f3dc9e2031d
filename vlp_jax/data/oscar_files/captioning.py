"""The captioning layout: a YAML file for each split names its features, labels and captions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.data.annotations.entries import id_key
from vlp_jax.data.annotations.fields import plain
from vlp_jax.data.named_paths import NamedPaths
from vlp_jax.data.oscar_files.feature_tsv import FeatureTsv
from vlp_jax.data.oscar_files.labels import check_label_end, read_label_rows
from vlp_jax.data.oscar_files.pairs import Contents, SplitFiles
from vlp_jax.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")


def split_descriptions(folder: Path) -> dict[str, Path]:
    """Each split's YAML file. Those of other programs are left out."""
    paths = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in YAML_SUFFIXES)
    return {path.stem: path for path in paths if not path.name.startswith(".") and _describes_split(path)}


class CaptionSplit(SplitFiles):
    def __init__(self, description: Path) -> None:
        named = NamedPaths(description, _read_yaml(description), ("feature", "label", "caption"))
        self.features = FeatureTsv(_named_file(named, "feature"))
        self._labels = _named_file(named, "label")
        self._captions = _named_file(named, "caption") if named.given("caption") else None
        self.text_files = [path for path in (self._labels, self._captions) if path]

    def check_ends(self) -> None:
        check_label_end(self._labels)

    def read(self) -> Contents:
        labelled = list(read_label_rows(self._labels))
        names, tags = [key for key, _ in labelled], [text for _, text in labelled]
        self._compare_keys(names)
        images: dict[str, int] = {}
        for image, name in enumerate(names):
            if (earlier := images.setdefault(name, image)) != image:
                raise UserError(
                    f"{self._labels}, row {image + 1}: the image {name} is in row {earlier + 1} too. "
                    f"Remove one of the rows, here and in {self.features.path.name}."
                )
        captions = _read_captions(self._captions, images, self._labels) if self._captions else ([], [], [])
        return Contents(names, tags, range(len(names)), *captions)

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
    try:
        fields = _read_yaml(path)
    except UserError:
        return path.is_file() and b".tsv" in path.read_bytes()  # A damaged one is kept, so that its fault is told.
    named = (str(value) for key, value in fields.items() if plain(str(key)).rstrip("s") in ("feature", "label"))
    return any(name.strip().lower().endswith(".tsv") for name in named)


def _read_yaml(path: Path) -> dict[str, Any]:
    if not isinstance(fields := files.read_yaml(path), dict):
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
    """Each caption's id, text and image."""
    entries = files.read_json(path, None)
    entries = entries.get("annotations") if isinstance(entries, dict) else entries
    if not isinstance(entries, list):
        raise UserError(f'{path} is not a list of {{"image_id": ..., "caption": ...}}. Give the file of captions.')
    by_key = {id_key(name): image for name, image in images.items()}
    ids, texts, shown = [], [], []
    for number, entry in enumerate(entries):
        if not isinstance(entry, dict) or "image_id" not in entry or not isinstance(entry.get("caption"), str):
            raise UserError(f'{path}, entry {number + 1}: it needs an "image_id" and a "caption" string. Correct it.')
        key = entry["image_id"]
        if (image := images.get(str(key), by_key.get(id_key(key)))) is None:
            raise UserError(
                f"{path}, entry {number + 1}: the image {key} is not in {labels}. "
                "Remove the caption, or give the labels and features that have its image."
            )
        ids.append(str(entry.get("id", number)))
        texts.append(entry["caption"])
        shown.append(image)
    return ids, texts, shown
