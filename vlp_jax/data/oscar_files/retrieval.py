"""The retrieval layouts: `{split}_captions.pt`, with features and labels in TSV files (2021) or `.pt` files (2020)."""

import abc
from collections.abc import Mapping, Sequence
from pathlib import Path

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.annotations.entries import id_key
from vlp_jax.data.oscar_files.feature_tensors import FeatureTensors
from vlp_jax.data.oscar_files.feature_tsv import FeatureTsv
from vlp_jax.data.oscar_files.keys import as_list, read_by_image
from vlp_jax.data.oscar_files.labels import check_label_end, read_label_rows, read_saved_labels
from vlp_jax.data.oscar_files.pairs import Contents, SplitFiles
from vlp_jax.errors import UserError, some

_CAPTIONS = "_captions.pt"


def retrieval_splits(folder: Path) -> list[str]:
    return sorted(path.name.removesuffix(_CAPTIONS) for path in folder.glob(f"[!.]*{_CAPTIONS}"))


def retrieval_split(folder: Path, split: str, features: Path | None) -> SplitFiles:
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
    def __init__(self, captions: Path, labels: Path | None) -> None:
        self._captions, self._labels = captions, labels
        self.text_files = [path for path in (captions, labels) if path]

    @abc.abstractmethod
    def _feature_rows(self, captioned: Sequence[str]) -> dict[str, int]:
        """The split's images in order, each with its number in the feature file."""

    @abc.abstractmethod
    def _read_tags(self, labels: Path, images: Mapping[str, int]) -> dict[str, str]: ...

    def read(self) -> Contents:
        captions = {}
        for key, value in read_by_image(self._captions, "captions").items():
            if (texts := as_list(value)) is None or not all(isinstance(text, str) for text in texts):
                raise UserError(f"{self._captions}: the captions of image {key} are not a list of strings. Fix them.")
            captions[key] = texts
        rows = self._feature_rows(list(captions))
        self._require(list(captions), rows, self.features.path)
        tags = dict.fromkeys(rows, "")
        if self._labels:
            tags = self._read_tags(self._labels, rows)
            self._require(list(rows), tags, self._labels)
        counts = [len(captions.get(key, ())) for key in rows]
        return Contents(
            names=list(rows),
            tags=[tags[key] for key in rows],
            feature_rows=list(rows.values()),
            caption_ids=[f"{key}#{n}" for key, count in zip(rows, counts, strict=True) for n in range(count)],
            captions=[text for key in rows for text in captions.get(key, ())],
            caption_images=[image for image, count in enumerate(counts) for _ in range(count)],
        )

    def _require(self, keys: Sequence[str], present: Mapping[str, object], path: Path) -> None:
        if absent := [key for key in keys if key not in present]:
            raise UserError(
                f"{path} lacks {len(absent):,} of the {len(keys):,} images that go with {self._captions}: "
                f"{some(absent)}. Give the file that has them. If it was cut off, copy or download it again."
            )


class _Split2021(_RetrievalSplit):
    def __init__(self, captions: Path, features: Path) -> None:
        self.features = FeatureTsv(features)
        labels, self._row_numbers = features.with_name("predictions.tsv"), features.with_name("imageid2idx.json")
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
                    rows[key] = self._checked(key, stated[key], keys)
        return {key: rows[key] for key in captioned if key in rows}

    def _checked(self, key: str, row: object, keys: Sequence[str]) -> int:
        if isinstance(row, int) and 0 <= row < len(keys) and keys[row] == key:
            return row
        raise UserError(
            f"{self.features.path}, row {keys.index(key) + 1}: the image {key} is here, but {self._row_numbers} has "
            f"{row!r} for it, counting from 0. Use the file that came with these features, or delete it."
        )

    def _read_tags(self, labels: Path, images: Mapping[str, int]) -> dict[str, str]:
        return {id_key(key): tags for key, tags in read_label_rows(labels, lambda key: id_key(key) in images)}


class _Split2020(_RetrievalSplit):
    def __init__(self, captions: Path, features: Path, labels: Path | None) -> None:
        self.features = FeatureTensors(features)
        if not labels:
            log.warning("There is no file of labels such as SPLIT_vg_labels.pt beside %s, so it has no tags.", features)
        super().__init__(captions, labels)

    def check_ends(self) -> None:
        """Only reading a whole `torch.save` file tells."""

    def _feature_rows(self, captioned: Sequence[str]) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.features.image_keys())}

    def _read_tags(self, labels: Path, images: Mapping[str, int]) -> dict[str, str]:
        return read_saved_labels(labels)


def _of_one_type(folder: Path, prefix: str, usual: str, suffix: str) -> Path | None:
    """The file of the type that is Oscar's default, or else of the only type there."""
    if (path := folder / f"{prefix}{usual}{suffix}").is_file():
        return path
    names = sorted(
        path.name for path in folder.iterdir() if path.name.startswith(prefix) and path.name.endswith(suffix)
    )
    if len(names) > 1:
        raise UserError(f"{folder} has {some(names)}. Link the one to use as {path.name}.")
    return folder / names[0] if names else None
