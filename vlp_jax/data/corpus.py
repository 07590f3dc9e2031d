"""What `data.path` names, behind one interface: a prepared data set, or the originals' files."""

import abc
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlp_jax.data import demo
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.captions.pairs import Pairs, PairsPart, PreparedPairs
from vlp_jax.data.oscar_files.layouts import OscarLayout, find_layout
from vlp_jax.data.oscar_files.pairs import OscarPairs, SplitFiles, stored_texts
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.splits import PARTS, content_key, draw_validation, needs_validation, with_validation
from vlp_jax.data.store import MANIFEST, Dataset, require_known_split
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.data.uniter_db.finding import Catalogue, find_catalogue
from vlp_jax.data.uniter_db.pairs import StorePairs
from vlp_jax.data.uniter_db.text_store import require_one_tokenizer
from vlp_jax.errors import UserError, some

_COMPARED_REGIONS = 10  # of an image, to tell copies. It is fixed, so that every recipe draws the same split.


class Corpus(abc.ABC):
    root: Path
    features: FeatureInfo
    splits: list[str]
    pictures: Path | None = None  # the folder of the picture files, if it is known
    tokenizer_name: str | None = None  # None if the captions are kept as text, which suits any tokeniser

    def require_width(self, width: int, reader: str) -> None:
        if self.features.width != width:
            raise UserError(
                f"{self.root} has {self.features.width}-wide features, but {reader} reads {width}. "
                "Use data that was prepared as the model's training data was."
            )

    @abc.abstractmethod
    def texts(self, split: str) -> Iterator[str]:
        """The captions, for learning a vocabulary."""

    @abc.abstractmethod
    def pairs(self, split: str, tokenizer: WordPiece, max_regions: int) -> Pairs: ...


class PreparedCorpus(Corpus):
    def __init__(self, dataset: Dataset) -> None:
        dataset.require_images()
        if bare := sum(split.posts_without_regions for split in dataset.splits.values()):
            raise UserError(
                f"{dataset.root} holds posts, {bare} of them without an image, and this needs an image for every text. "
                "Use it with a mabsa recipe, or prepare it again with --kind captions, which leaves those out."
            )
        self._dataset = dataset
        self.root, self.features, self.pictures = dataset.root, dataset.features, dataset.pictures
        self.splits = list(dataset.splits)

    def texts(self, split: str) -> Iterator[str]:
        return (text for _, text in self._dataset.split(split).captions())

    def pairs(self, split: str, tokenizer: WordPiece, max_regions: int) -> Pairs:
        return PreparedPairs(self._dataset.split(split), tokenizer, max_regions)


class StoreCorpus(Corpus):
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self.root, self.splits = catalogue.root, list(catalogue.splits)
        self.tokenizer_name, self.features = catalogue.tokenizer_name(), catalogue.features()

    def texts(self, split: str) -> Iterator[str]:
        raise UserError(
            f"The captions of {self.root} are already word pieces, so no vocabulary can be learnt from them. "
            f"Set config.tokenizer to the stores' tokeniser ({self.tokenizer_name or 'which they do not name'})."
        )

    def pairs(self, split: str, tokenizer: WordPiece, max_regions: int) -> Pairs:
        require_known_split(self.root, split, self.splits)
        return StorePairs(self._catalogue.splits[split], self.features, tokenizer, max_regions)


class OscarCorpus(Corpus):
    def __init__(self, layout: OscarLayout) -> None:
        self.root, (self.features, self._files) = layout.root, layout.open()
        self.splits = [name for name, found in self._files.items() if not isinstance(found, UserError)]

    def texts(self, split: str) -> Iterator[str]:
        return stored_texts(self._split(split).index(), "captions")

    def pairs(self, split: str, tokenizer: WordPiece, max_regions: int) -> Pairs:
        return OscarPairs(self._split(split), tokenizer, max_regions)

    def _split(self, split: str) -> SplitFiles:
        require_known_split(self.root, split, self._files)
        if isinstance(found := self._files[split], UserError):
            raise found
        return found


class HeldOutCorpus(Corpus):
    """A corpus with a validation split that is drawn from train. Images with equal features stay together."""

    def __init__(self, whole: Corpus, share: float) -> None:
        self._whole, self._share = whole, share
        self.root, self.features, self.splits = whole.root, whole.features, with_validation(whole.splits)
        self.pictures, self.tokenizer_name = whole.pictures, whole.tokenizer_name
        self._drawn: CachedArrays | None = None

    def texts(self, split: str) -> Iterator[str]:
        return self._whole.texts("train" if split in PARTS else split)

    def pairs(self, split: str, tokenizer: WordPiece, max_regions: int) -> Pairs:
        if split not in PARTS:
            return self._whole.pairs(split, tokenizer, max_regions)
        if self._drawn is None:
            self._drawn = self._draw(self._whole.pairs("train", tokenizer, _COMPARED_REGIONS))
        return PairsPart(self._whole.pairs("train", tokenizer, max_regions), self._drawn[split])

    def require_unseen_by(self, other: Corpus, tokenizer: WordPiece) -> None:
        """Refuse another data set that trains on drawn validation images, as one of further captions would."""
        val, theirs = (
            self.pairs("val", tokenizer, _COMPARED_REGIONS),
            other.pairs("train", tokenizer, _COMPARED_REGIONS),
        )
        ours = {name: image for image, name in enumerate(val.image_names())}
        seen = [
            name
            for image, name in enumerate(theirs.image_names())
            if name in ours and _image_key(theirs, image) == _image_key(val, ours[name])
        ]
        if seen:
            raise UserError(
                f"{self.root} has no validation split, and {other.root} trains on images that are drawn for one: "
                f"{some(seen, 3)}. Prepare both with the same `val` split, or set config.data.held_out=0."
            )

    def _draw(self, training: Pairs) -> CachedArrays:
        def images() -> tuple[list[str], list[list[bytes]]]:
            names = training.image_names()
            return names, [[_image_key(training, image)] for image in range(len(names))]

        return draw_validation(self.root, "images", training.fingerprint, self._share, images)


def _image_key(pairs: Pairs, image: int) -> bytes:
    regions = pairs.regions(image, class_probs=False)
    return content_key(regions.features_RD, regions.boxes_R4)


def names_original_data(path: str) -> bool:
    """Whether `path` is in one of the originals' layouts."""
    return bool(find_layout(path) or find_catalogue(path))


def open_corpus(path: str, held_out: float = 0.0) -> Corpus:
    """Open captions and regions. If there is no validation split, the share `held_out` of train serves as one.

    docs/original-data.md lists the forms of `path` that name the originals' files.
    """
    corpus = _open(path)
    return HeldOutCorpus(corpus, held_out) if needs_validation(corpus.splits, held_out) else corpus


def _open(path: str) -> Corpus:
    if not path:
        raise UserError(
            "config.data.path is not set. Give --config.data.path=DIR: a folder made by `vlp-jax prepare`, "
            "or one with the originals' LMDB stores or Oscar's files."
        )
    root = demo.shapes_dataset() if path == demo.SHAPES else Path(path).expanduser()
    if not (root / MANIFEST).is_file():
        if layout := find_layout(path):
            return OscarCorpus(layout)
        if catalogue := find_catalogue(path):
            return StoreCorpus(catalogue)
    return PreparedCorpus(Dataset(root))


def check_same_tokenizer(corpora: Sequence[Corpus]) -> None:
    require_one_tokenizer({corpus.root: corpus.tokenizer_name for corpus in corpora})
