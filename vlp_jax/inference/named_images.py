"""The images that a command line names, a few at a time: files, folders and data sets."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.formats.folder import IMAGE_FILE, files_below
from vlp_jax.data.oscar_files.layouts import find_layout
from vlp_jax.errors import UserError
from vlp_jax.inference.indexing import open_unless_photos
from vlp_jax.inference.regions import Picture, RegionTextPredictor, UnreadablePictureError
from vlp_jax.prepare.input_files import FEATURE_FILE, pick_files

_BATCH = 64
_OSCAR_PARTS = (".tsv", ".lineidx", ".json", ".pt")
_Named = tuple[str, Picture]


def named_batches(model: RegionTextPredictor, sources: Sequence[str], splits: Sequence[str]) -> Iterator[list[_Named]]:
    """Every source is opened before the first image is read."""
    opened = [_open(source) for source in sources]
    if splits and not any(isinstance(one, Corpus) for one in opened):
        raise UserError("Only a data set has splits, and none is given. Leave out --split.")
    images = itertools.chain.from_iterable([_images(model, one, splits) for one in opened])
    while batch := list(itertools.islice(images, _BATCH)):
        yield batch


def _open(source: str) -> Corpus | Path:
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() in _OSCAR_PARTS and find_layout(str(path.parent)):
        raise UserError(f"{source} is one part of a data set. Give its folder, or a split's YAML file.")
    if path.is_file() and path.suffix.lower() not in (".json", ".yaml", ".yml"):
        return path
    return open_unless_photos(source) or path


def _images(model: RegionTextPredictor, source: Corpus | Path, splits: Sequence[str]) -> Iterator[_Named]:
    if isinstance(source, Corpus):
        return model.stored_images(source, splits or source.splits)
    if source.is_file():
        return iter([(str(source), source)])
    names = sorted(files_below(source))
    reads_photos = model.reads_photos and any(map(IMAGE_FILE.search, names))
    if not reads_photos and (features := pick_files(source, names, FEATURE_FILE, "npz files")):
        return ((str(source / name), source / name) for name in features)
    photos = pick_files(source, names, IMAGE_FILE, "pictures")
    if not photos:
        raise UserError(f"{source} holds no pictures, npz files or data set. Give a folder that does.")
    model.require_detector()
    return _readable(model, [source / name for name in photos])


def _readable(model: RegionTextPredictor, paths: Sequence[Path]) -> Iterator[_Named]:
    """One bad file does not stop a folder."""
    read = 0
    for path in paths:
        try:
            yield str(path), model.picture(path)
            read += 1
        except UnreadablePictureError as error:
            log.warning(f"{path} is left out: {error.__cause__}.")
    if not read:
        raise UserError(f"None of the {len(paths)} pictures can be read. Give JPEG or PNG files.")
