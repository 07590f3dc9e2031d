"""Opens the captions and regions that `data.path` names: a prepared data set, or the originals' files."""

import abc
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.captions.pairs import Pairs, PairsPart, PreparedPairs
from vlp_jax.data.held_out import HeldOut
from vlp_jax.data.kinds import locate, require_regions, stored_kind
from vlp_jax.data.oscar_files.columns import stored_texts
from vlp_jax.data.oscar_files.layouts import OscarFiles, find_oscar_files
from vlp_jax.data.oscar_files.pairs import SplitFiles
from vlp_jax.data.oscar_files.questions import QuestionSplit, logit_answers
from vlp_jax.data.posts.post import WITHOUT_REGIONS
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.splits import content_key, needs_validation
from vlp_jax.data.store import MANIFEST, Dataset, require_known_split
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.uniter_db.finding import UniterStores, find_uniter_stores
from vlp_jax.data.uniter_db.pairs import StorePairs
from vlp_jax.data.uniter_db.text_store import require_one_tokenizer
from vlp_jax.errors import UserError, some
from vlp_jax.nn.answering import numbered_answers

_COMPARED_REGIONS = 10  # of an image, to tell copies. It is fixed, so that every recipe draws the same split.


class Corpus(abc.ABC):
    """A data set of captioned images, however it is stored."""

    root: Path
    features: FeatureInfo
    splits: list[str]
    pictures: Path | None = None  # the folder of the picture files, if it is known
    tokenizer_name: str | None = None  # None if the captions are kept as text, which suits any tokeniser
    draws_validation = False  # whether `val` is drawn from train, so that only a run knows it
    has_labels = False  # whether its texts have answers or class labels, which `Pairs.labels` gives
    answer_list: Sequence[str] = ()  # The answers in the order of a model's logits, if the files number them.

    def require_width(self, width: int, reader: str) -> None:
        """Refuse features of another width than the one that the model `reader` takes."""
        if self.features.width != width:
            raise UserError(
                f"{self.root} has {self.features.width}-wide features, but {reader} reads {width}. "
                "Use data that was prepared as the model's training data was."
            )

    def require_unseen_by(self, other: "Corpus", tokenizer: TextTokenizer) -> None:  # noqa: B027
        """Refuse another data set that trains on images which are drawn for this one's `val`. Most draw none."""

    @abc.abstractmethod
    def texts(self, split: str) -> Iterator[str]:
        """Yield the stored captions, for learning or judging a vocabulary.

        A drawn `train` and `val` both give those of the whole stored `train`. To train or score, use `pairs`.
        """

    @abc.abstractmethod
    def pairs(self, split: str, tokenizer: TextTokenizer, max_regions: int) -> Pairs:
        """Return a split, with at most `max_regions` regions for an image."""


def names_original_data(path: str) -> bool:
    """Return whether `path` is in one of the originals' layouts."""
    return bool(find_oscar_files(path) or find_uniter_stores(path))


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
    root = locate(path)
    if not (root / MANIFEST).is_file():
        if layout := find_oscar_files(path):
            return OscarCorpus(layout)
        if stores := find_uniter_stores(path):
            return LmdbCorpus(stores)
    return PreparedCorpus(Dataset(root))


def check_same_tokenizer(corpora: Sequence[Corpus]) -> None:
    """Refuse corpora whose captions were stored as the word pieces of different tokenisers."""
    require_one_tokenizer({corpus.root: corpus.tokenizer_name for corpus in corpora})


class PreparedCorpus(Corpus):
    """A data set that `vlp-jax prepare` wrote. One of posts will do if each has an image."""

    def __init__(self, dataset: Dataset) -> None:
        require_regions(dataset)
        bare = sum(split.counts.get(WITHOUT_REGIONS, 0) for split in dataset.splits.values())
        if bare:
            raise UserError(
                f"{dataset.root} holds posts, {bare} of them without an image, and this needs an image for every text. "
                "Use it with a mabsa recipe, or prepare it again with --kind captions, which leaves those out. "
                "To classify the others, prepare it with --label-column NAME."
            )
        self._dataset = dataset
        self.root = dataset.root
        self.features = dataset.features
        self.pictures = dataset.pictures
        self.splits = list(dataset.splits)
        self._kind = stored_kind(dataset)
        self.has_labels = self._kind.has_labels(dataset)

    def texts(self, split: str) -> Iterator[str]:
        return (text for _, text in self._dataset.split(split).captions())

    def pairs(self, split: str, tokenizer: TextTokenizer, max_regions: int) -> Pairs:
        return PreparedPairs(self._kind, self._dataset.split(split), tokenizer, max_regions)


class LmdbCorpus(Corpus):
    """The LMDB stores of UNITER and LightningDOT."""

    def __init__(self, stores: UniterStores) -> None:
        self._stores = stores
        self.root = stores.root
        self.splits = list(stores.splits)
        self.tokenizer_name = stores.tokenizer_name()
        self.features = stores.features()
        self.has_labels = stores.task != "captions"
        self._answer_names = stores.answer_names() if self.has_labels else None

    @functools.cached_property
    def answer_list(self) -> Sequence[str]:  # type: ignore[override]
        """The answers' names, or else as many numbers as the stores use."""
        if self._answer_names is None or self._answer_names:
            return self._answer_names or ()
        highest = max(int(text.targets["numbers"].max(initial=-1)) for text in self._stores.texts)
        return list(numbered_answers(highest + 1))

    def texts(self, split: str) -> Iterator[str]:
        raise UserError(
            f"The captions of {self.root} are already word pieces, so no vocabulary can be learnt from them. "
            f"Set config.tokenizer to the stores' tokeniser ({self.tokenizer_name or 'which they do not name'})."
        )

    def pairs(self, split: str, tokenizer: TextTokenizer, max_regions: int) -> Pairs:
        require_known_split(self.root, split, self.splits)
        return StorePairs(self._stores.splits[split], self.features, tokenizer, max_regions, self._answer_names)


class OscarCorpus(Corpus):
    """Oscar's files. A split that cannot be read is refused only when it is asked for."""

    def __init__(self, layout: OscarFiles) -> None:
        self.root = layout.root
        self.features, self._files = layout.open()
        self.splits = [name for name, files in self._files.items() if not isinstance(files, UserError)]
        if question_splits := [files for files in self._files.values() if isinstance(files, QuestionSplit)]:
            self.has_labels = True
            self.answer_list = logit_answers(question_splits)

    def texts(self, split: str) -> Iterator[str]:
        return stored_texts(self._split(split).index(), "captions")

    def pairs(self, split: str, tokenizer: TextTokenizer, max_regions: int) -> Pairs:
        return self._split(split).pairs(tokenizer, max_regions)

    def _split(self, split: str) -> SplitFiles:
        require_known_split(self.root, split, self._files)
        files = self._files[split]
        if isinstance(files, UserError):
            raise files
        return files


class HeldOutCorpus(HeldOut, Corpus):
    """A corpus with a validation split that is drawn from train.

    Images with equal features stay together, and so do two that one text is about.
    """

    draws_validation = True
    noun = "images"

    def __init__(self, whole: Corpus, share: float) -> None:
        super().__init__(whole.root, whole.splits, share)
        self._whole = whole
        self.features = whole.features
        self.pictures = whole.pictures
        self.tokenizer_name = whole.tokenizer_name
        self.has_labels = whole.has_labels
        self.answer_list = whole.answer_list
        self._positions: CachedArrays | None = None

    def texts(self, split: str) -> Iterator[str]:
        return self._whole.texts(self._stored_split(split))

    def pairs(self, split: str, tokenizer: TextTokenizer, max_regions: int) -> Pairs:
        if not self._is_drawn(split):
            return self._whole.pairs(split, tokenizer, max_regions)
        if self._positions is None:
            training = self._whole.pairs("train", tokenizer, _COMPARED_REGIONS)
            self._positions = self._draw(training.fingerprint, lambda: _names_and_keys(training, self.has_labels))
        return PairsPart(self._whole.pairs("train", tokenizer, max_regions), self._positions[split])

    def require_unseen_by(self, other: Corpus, tokenizer: TextTokenizer) -> None:
        """Refuse another data set that trains on drawn validation images, as one of further captions would."""
        val = self.pairs("val", tokenizer, _COMPARED_REGIONS)
        training = other.pairs("train", tokenizer, _COMPARED_REGIONS)
        val_numbers = {name: image for image, name in enumerate(val.image_names())}
        seen = [
            name
            for image, name in enumerate(training.image_names())
            if name in val_numbers and _image_key(training, image) == _image_key(val, val_numbers[name])
        ]
        if seen:
            raise UserError(
                f"{self.root} has no validation split, and {other.root} trains on images that are drawn for one: "
                f"{some(seen, 3)}. Prepare both with the same `val` split, or set config.data.held_out=0."
            )


def _names_and_keys(pairs: Pairs, has_labels: bool) -> tuple[list[str], list[list[bytes]]]:
    """Return the images' names, and for each the keys that it shares with the images that it must stay with."""
    names = pairs.image_names()
    keys = [[_image_key(pairs, image)] for image in range(len(names))]
    if has_labels:
        for image, label in zip(pairs.caption_images, pairs.labels(), strict=True):
            if label.second_image is not None:
                keys[image].append(keys[label.second_image][0])
    return names, keys


def _image_key(pairs: Pairs, image: int) -> bytes:
    regions = pairs.regions(image, class_probs=False)
    return content_key(regions.features_RD, regions.boxes_R4)
