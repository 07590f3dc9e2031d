"""From `data.path` to the files of each split."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.oscar_files.captioning import YAML_SUFFIXES, CaptionSplit, split_descriptions
from vlp_jax.data.oscar_files.features import GEOMETRY
from vlp_jax.data.oscar_files.pairs import SplitFiles
from vlp_jax.data.oscar_files.retrieval import retrieval_split, retrieval_splits
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Layout:
    root: Path
    splits: Mapping[str, Callable[[], SplitFiles]]  # Each finds its files, or raises a UserError.

    def open(self) -> tuple[FeatureInfo, dict[str, SplitFiles | UserError]]:
        """A split whose files are absent is refused only when it is used, as people often download just one."""
        splits: dict[str, SplitFiles | UserError] = {}
        widths: dict[int, Path] = {}
        for name, find in self.splits.items():
            try:
                split = splits[name] = find()
            except UserError as error:
                splits[name] = error
                continue
            widths[split.features.stored_width] = split.features.path
            split.check_ends()
        faults = {name: split for name, split in splits.items() if isinstance(split, UserError)}
        if not widths:
            raise next(iter(faults.values()))
        for name, fault in faults.items():
            log.warning("The split %s cannot be used. %s", name, fault)
        if len(widths) > 1:
            (one, first), (other, second), *_ = widths.items()
            raise UserError(f"{first} has {one} values for a box, and {second} has {other}. Use one detector's files.")
        return FeatureInfo(ORIGINAL_DETECTOR, min(widths) - GEOMETRY, classes=0), splits


def find_layout(path: str) -> Layout | None:
    """None if `path` has nothing to do with Oscar's files."""
    place = _absolute(path)
    if place.is_dir():
        return _captioning(place, split_descriptions(place)) or _retrieval(place, None)
    if place.suffix.lower() in YAML_SUFFIXES:
        return _captioning(place, {place.stem: place})
    if place.suffix.lower() != ".tsv" or place.exists() or ":" not in path:
        return None
    folder, features = map(_absolute, path.rsplit(":", 1))
    if not features.is_file():
        raise UserError(f"{features} is not a file. After the colon, give the TSV file of features.")
    if not (layout := _retrieval(folder, features)):
        raise UserError(f"{folder} has no file such as test_captions.pt. Before the colon, give the folder of those.")
    return layout


def _captioning(root: Path, descriptions: Mapping[str, Path]) -> Layout | None:
    splits = {name: functools.partial(CaptionSplit, path) for name, path in descriptions.items()}
    return Layout(root, splits) if splits else None


def _retrieval(folder: Path, features: Path | None) -> Layout | None:
    splits = {name: functools.partial(retrieval_split, folder, name, features) for name in retrieval_splits(folder)}
    return Layout(folder, splits) if splits else None


def _absolute(path: str) -> Path:
    """Links stay as they are, because their names tell splits, and their neighbours are looked for."""
    return Path(path).expanduser().absolute()
