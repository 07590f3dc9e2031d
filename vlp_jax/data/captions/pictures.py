"""Opens the pictures and captions that `data.path` names, for models that read pixels. It imports no JAX."""

import abc
import functools
import hashlib
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from vlp_jax.console import log
from vlp_jax.data import demo
from vlp_jax.data.cached import CachedArrays, byte_strings, digest, evenly_spaced, stamp
from vlp_jax.data.captions.kind import KIND
from vlp_jax.data.corpus import names_original_data
from vlp_jax.data.formats.embedded import EmbeddedFile, File
from vlp_jax.data.formats.paths import MediaFolder
from vlp_jax.data.formats.shard_set import embedded_picture
from vlp_jax.data.held_out import HeldOut
from vlp_jax.data.kinds import locate, require_pictures, stored_kind
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.regions import Regions
from vlp_jax.data.splits import items_at, needs_validation
from vlp_jax.data.store import MANIFEST, Dataset, Listing, Split, is_prepared, partial_folder
from vlp_jax.errors import UserError, some

_DEMO_SIDE = 64  # pixels
_PREPARE = "`vlp-jax prepare CAPTIONS --images PHOTOS --out DIR`"


class PictureSet(abc.ABC):
    """A data set of captioned pictures."""

    root: Path
    splits: list[str]
    folder: Path | None  # of the source files, if that still exists

    @abc.abstractmethod
    def split(self, name: str) -> "Pictures":
        """Return a split, after checking that its pictures are there."""


def open_pictures(path: str, held_out: float = 0.0) -> PictureSet:
    """Open pictures with captions. If there is no validation split, the share `held_out` of train serves as one."""
    data = _PreparedPictureSet(_open_dataset(path))
    return _HeldOutPictureSet(data, held_out) if needs_validation(data.splits, held_out) else data


class Pictures:
    """The pictures and captions of one split, each numbered from 0.

    A pickled copy carries neither the arrays nor an open file.
    """

    fingerprint: str  # changes when a picture or a caption does, and not when the data is moved
    pictures_fingerprint: str  # the same for the pictures alone, in their order

    def __init__(self, files: "_Files", examples: np.ndarray) -> None:
        """Take the pictures of the ascending `examples` of a stored split."""
        self._files = files
        inputs = files.index.name, digest([examples]).item()
        self._index = CachedArrays("pictures", inputs, lambda: _build_index(files, examples))
        self.fingerprint = self._index["fingerprint"].item()
        self.pictures_fingerprint = self._index["pictures_fingerprint"].item()

    def __len__(self) -> int:
        return len(self._index["examples"])

    @property
    def caption_images(self) -> np.ndarray:
        """The number of each caption's picture, in ascending order."""
        return self._index["caption_images"]

    @property
    def copies(self) -> np.ndarray:
        """The number of the first picture with each one's bytes. That is its own number unless it is a copy."""
        return self._index["copies"]

    def names(self) -> list[str]:
        """Return each picture's name."""
        return [listing.name for listing in self._listings()]

    def texts(self) -> list[str]:
        """Return all captions, in order."""
        return [text for listing in self._listings() for text in listing.captions.values()]

    def captions(self) -> Iterator[tuple[str, str]]:
        """Yield each caption's id and text, in order."""
        return (caption for listing in self._listings() for caption in listing.captions.items())

    def labels(self) -> Iterator[Label]:
        """Yield each caption's answers, in order. A `second_image` has its number in the stored split."""
        split = self._files.split
        labels = stored_kind(Dataset(split.root)).labels(split)
        examples = set(self._index["examples"].tolist())
        kept = (number in examples for number, listing in enumerate(split.listings()) for _ in listing.captions)
        return itertools.compress(labels, kept)

    def file(self, number: int) -> File:
        """Return a picture's file or the contents of that, as `prepare.images.read_image` takes them."""
        return self._files.file(int(self._index["examples"][number]))

    def part(self, numbers: np.ndarray) -> "Pictures":
        """Return the pictures with these ascending numbers and their captions, numbered afresh."""
        return Pictures(self._files, self._index["examples"][numbers])

    def _listings(self) -> Iterator[Listing]:
        return items_at(self._files.split.listings(), self._index["examples"])


class _Files(abc.ABC):
    """Where the pictures of a stored split are."""

    split: Split
    # Its `digests` tell each example's picture from others, and are empty for an example without one.
    # Its name changes with any picture or caption.
    index: CachedArrays

    @abc.abstractmethod
    def file(self, example: int) -> File:
        """Return the picture of an example that has one."""


class _StoredFiles(_Files):
    """The pictures that a data set keeps."""

    def __init__(self, split: Split) -> None:
        split.check_pictures()
        self.split = split
        inputs = split.fingerprint, split.pictures_fingerprint
        self.index = CachedArrays("stored-pictures", inputs, lambda: {"digests": byte_strings(split.picture_digests())})

    def file(self, example: int) -> bytes:
        return self.split.picture(example)


class _DrawnFiles(_Files):
    """The demo's drawings, which are drawn again from their regions."""

    def __init__(self, split: Split) -> None:
        self.split = split

        def build() -> dict[str, np.ndarray]:
            digests = (
                hashlib.sha256(split.payload(number)).hexdigest() if listing.payload_length else ""
                for number, listing in enumerate(split.listings())
            )
            return {"digests": byte_strings(digests)}

        self.index = CachedArrays("drawn-pictures", split.fingerprint, build)

    def file(self, example: int) -> bytes:
        file = io.BytesIO()
        demo.redraw(Regions.decode(self.split.payload(example)), _DEMO_SIDE).save(file, "PNG", compress_level=1)
        return file.getvalue()


class _SourceFiles(_Files):
    """The files in `folder` that a data set was made from, for one that does not keep its pictures."""

    def __init__(self, split: Split, folder: Path) -> None:
        self.split = split
        self._folder = folder
        media = MediaFolder(folder)
        names = [listing.name if listing.payload_length else "" for listing in split.listings()]
        found = {
            name: media.file(name) if media.has(name) else embedded_picture(folder, name) for name in names if name
        }
        if missing := [name for name, file in found.items() if file is None]:
            raise UserError(
                f"{split.root} does not hold its pictures, and {len(missing):,} of those of {split.name} are missing "
                f"from {folder}: {some(missing, 3)}. Put them back, or prepare the data set again."
            )
        files = [found.get(name) for name in names]

        def build() -> dict[str, np.ndarray]:
            places = (file if isinstance(file, Path) else name for name, file in zip(names, files, strict=True))
            return {
                "digests": byte_strings(_file_digest(file) if file else "" for file in files),
                "paths": np.array(list(map(os.fsencode, places)), "S"),  # or the names of pictures in shards
            }

        stamps = [stamp(file) if isinstance(file, Path) else file.digest for file in files if file]
        self.index = CachedArrays("source-pictures", (split.fingerprint, str(folder), stamps), build)

    def file(self, example: int) -> File:
        place = os.fsdecode(self.index["paths"][example])
        return Path(place) if Path(place).is_absolute() else embedded_picture(self._folder, place) or b""


class _PreparedPictureSet(PictureSet):
    """A data set that `vlp-jax prepare` wrote. Examples without a picture, as posts may be, are left out."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._open_files = _file_opener(dataset)
        self._opened: dict[str, Pictures] = {}
        self.root = dataset.root
        self.splits = list(dataset.splits)
        self.folder = dataset.pictures

    def split(self, name: str) -> Pictures:
        if name not in self._opened:
            self._opened[name] = self._open(name)
        return self._opened[name]

    def _open(self, name: str) -> Pictures:
        files = self._open_files(self._dataset.split(name))
        examples = np.flatnonzero(files.index["digests"] != b"")
        if not len(examples):
            raise UserError(f"The split {name} of {self.root} has no pictures. Prepare it again with {_PREPARE}.")
        if bare := len(files.split) - len(examples):
            log.warning(f"{bare:,} of the {len(files.split):,} examples in {name} have no picture, and are left out.")
        pictures = Pictures(files, examples)
        for number in evenly_spaced(len(pictures)):  # Damaged data should fail now, and not in training.
            pictures.file(number)
        return pictures


class _HeldOutPictureSet(HeldOut, PictureSet):
    """Pictures with a validation split that is drawn from train. Copies of a picture stay together."""

    noun = "images"

    def __init__(self, whole: PictureSet, share: float) -> None:
        super().__init__(whole.root, whole.splits, share)
        self._whole = whole
        self.folder = whole.folder

    def split(self, name: str) -> Pictures:
        pictures = self._whole.split(self._stored_split(name))
        return pictures.part(self._positions[name]) if self._is_drawn(name) else pictures

    @functools.cached_property
    def _positions(self) -> CachedArrays:
        train = self._whole.split("train")
        return self._draw(train.fingerprint, lambda: (train.names(), train.copies[:, None].tolist()))


def _open_dataset(path: str) -> Dataset:
    """Return the prepared data set that `path` names, and refuse anything else with its remedy."""
    if not path:
        raise UserError(
            f"config.data.path is not set. Give --config.data.path=DIR: a folder made by {_PREPARE}, or {KIND.demo}."
        )
    root = locate(path)
    if is_prepared(root) or partial_folder(root).exists():
        return Dataset(root)
    if not (root / MANIFEST).is_file() and names_original_data(path):
        raise UserError(
            f"{path} has region features, and this model reads the pictures themselves. "
            f"Make a data set of those with {_PREPARE}."
        )
    if not root.exists():
        raise UserError(f"{root} does not exist. Give a folder made by {_PREPARE}, or {KIND.demo}.")
    raise UserError(
        f"{root} is not a prepared data set. Make one of pictures and their captions with {_PREPARE}, and give DIR."
    )


def _file_opener(dataset: Dataset) -> Callable[[Split], _Files]:
    """Return what finds the pictures of the data set's splits, or refuse a data set that has none."""
    require_pictures(dataset)
    if dataset.keeps_pictures:
        return _StoredFiles
    if dataset.features == demo.FEATURES:
        return _DrawnFiles
    if dataset.pictures:
        return functools.partial(_SourceFiles, folder=dataset.pictures)
    remedy = f"Prepare it again as captions, which keeps them: {_PREPARE}."
    if dataset.origin:
        raise UserError(
            f"{dataset.root} does not hold its pictures, and their folder {dataset.origin} has gone. {remedy}"
        )
    raise UserError(f"{dataset.root} was made without pictures, and this model reads them. {remedy}")


def _build_index(files: _Files, examples: np.ndarray) -> dict[str, np.ndarray]:
    digests = files.index["digests"][examples]
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    pictures_fingerprint = digest([digests])
    checksum = hashlib.sha256(pictures_fingerprint.item().encode())
    caption_counts = []
    for listing in items_at(files.split.listings(), examples):
        checksum.update(json.dumps([listing.name, *listing.captions.values()]).encode())
        caption_counts.append(len(listing.captions))
    return {
        "examples": examples,
        "caption_images": np.repeat(np.arange(len(examples), dtype=np.int32), caption_counts),
        "copies": firsts[groups].astype(np.int32),
        "fingerprint": np.array([checksum.hexdigest()]),
        "pictures_fingerprint": pictures_fingerprint,
    }


def _file_digest(path: Path | EmbeddedFile) -> str:
    if isinstance(path, EmbeddedFile):
        return path.digest
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Repair it, or prepare the data set again."
        ) from error
