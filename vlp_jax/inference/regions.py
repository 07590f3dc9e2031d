"""What the predictors on regions share: how photos, npz files and data sets become the regions that a model reads.

Each class adds one thing to the one before: `RegionPredictor` reads images, `RegionTextPredictor` also reads word
pieces, `RetrievalPredictor` scores the two against each other, and `Reranker` does so pair by pair.
"""

import abc
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlp_jax.console import log
from vlp_jax.data.captions.pairs import Pairs, PairsPart
from vlp_jax.data.corpus import Corpus, names_original_data, open_corpus
from vlp_jax.data.coverage import TextPurpose, require_coverage, require_readable, sampled_texts
from vlp_jax.data.formats.embedded import File
from vlp_jax.data.formats.paths import IMAGE_FILE, SHARD_FILE, list_files
from vlp_jax.data.kinds import locate
from vlp_jax.data.oscar_files.layouts import find_oscar_files
from vlp_jax.data.packing import PackShape
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import MANIFEST, is_prepared
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.inference.batching import InMemoryPairs, TaggedRegions, bucketed_shape, bucketed_shapes
from vlp_jax.inference.photos import Photo, checked_photos, file_of, unreadable
from vlp_jax.inference.predictor import (
    SPLIT,
    TEXT_FLAGS,
    Inputs,
    Predictor,
    Request,
    ResultRow,
    WarmablePredictor,
    checked_texts,
    require_tokenizer,
)
from vlp_jax.inference.sources import MediaFiles, names_files, pick_media
from vlp_jax.iterators import load_ahead
from vlp_jax.nn.replicas import for_all_devices, warm_up_counts
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.extractor import FeatureExtractor, extractor_for
from vlp_jax.prepare.feature_files import read_features
from vlp_jax.prepare.input_files import FEATURE_FILE, file_stamp, pick_files
from vlp_jax.prepare.options import RegionSettings
from vlp_jax.regiontext.evaluation import PAIRS_PER_PACK, PairScorer
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.pack_runner import PackRunner, PerExample, collect
from vlp_jax.weights.folder import Model

Picture = Photo | Regions  # A path names a photo or an npz file of features.
NamedPicture = tuple[str, Picture]

_IMAGES_AT_ONCE = 64
_DATA_SET_FILES = (".json", ".yaml", ".yml")  # Such a file stands for a whole data set.
_DATA_SET_PARTS = (".tsv", ".lineidx", ".json", ".pt")


class RegionPredictor(Predictor):
    """A model that reads texts with a tokeniser, and images as regions."""

    def __init__(self, name: str, model: Model) -> None:
        require_tokenizer(name, model.card)
        super().__init__(name, model)
        self._features = model.card.features or FeatureInfo("unknown", self.config.feature_width, 0)

    def regions_of(self, images: Iterable[Picture]) -> list[Regions]:
        """Return each image's regions, made as those of the model's training data were."""
        numbered = dict(enumerate(checked_images(images)))
        npz_files = {number: image for number, image in numbered.items() if is_feature_file(image)}
        regions = dict(zip(npz_files, load_ahead(self._read_npz, npz_files.values()), strict=True))
        if not self._features.could_have_made(list(regions.values())):
            raise UserError(
                f"{self.name} reads features from {self._features}, and these npz files are from another detector. "
                "Give images as its training data had them, or fine-tune it on these first (--config.init=MODEL)."
            )
        regions |= {number: image for number, image in numbered.items() if isinstance(image, Regions)}
        if photos := [number for number in numbered if number not in regions]:
            extractor = self._extractor  # It is loaded here, before threads ask for it.
            decoded = load_ahead(self.read_photo, (numbered[number] for number in photos))
            regions |= extractor.stream(zip(photos, decoded, strict=True))
        return [regions[number] for number in numbered]

    def read_photos(self, files: Sequence[File]) -> Iterator[Image.Image | str]:
        """Yield each photo as `read_photo` decodes it, or the reason why it cannot be read.

        Threads decode a command's next batch of photos while the devices work on this one.
        """
        if files:
            yield from load_ahead(self._extractor.read, files, for_all_devices(_IMAGES_AT_ONCE))

    def read_photo(self, image: Any) -> Image.Image:
        """Decode a photo for the model's detector. A Pillow image is returned as it is."""
        if isinstance(image, Image.Image):
            return image
        photo = self._extractor.read(file_of(image))
        if isinstance(photo, str):
            raise unreadable(image, photo)
        return photo

    def check_features(self, features: FeatureInfo, data: object = "the data") -> None:
        """Refuse data whose features the model was not trained on."""
        if self.model.card.features:
            self.model.card.features.require_like(features, self.name, data)

    def _read_npz(self, image: Any) -> Regions:
        regions = self._read_features(Path(image).expanduser())
        self._require_width(regions, str(image))
        return regions

    def _read_features(self, path: Path) -> Regions:
        """Read an npz file. A system whose original has another layout overrides this."""
        return read_features(path, RegionSettings.of(self._features.settings))

    def _require_width(self, regions: Regions, image: str) -> None:
        width, expected = regions.features_RD.shape[1], self.config.feature_width
        if width == expected:
            return
        remedy = "Make them as the model's training data was made."
        if width == expected + 6:
            remedy += " If the last six values of a row are its box, as in Oscar's files, leave them out."
        raise UserError(f"{image} has {width}-wide features, but {self.name} reads {expected}. {remedy}")

    def _require_detector(self) -> None:
        if not self._features.from_photos:
            raise UserError(
                f"{self.name} was trained on features from {self._features}, which cannot be made from photos here. "
                "Give features of that kind: a data set, the originals' files, or npz files."
            )

    @functools.cached_property
    def _extractor(self) -> FeatureExtractor[Any]:
        self._require_detector()
        return extractor_for(self._features)


class RegionTextPredictor(RegionPredictor):
    """A model of captions and regions, whose inputs on the command line are images."""

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        assert model.card.word_pieces
        self.tokenizer = model.card.word_pieces
        self._encode = self.tokenizer.encoder()

    def _check_corpus(self, corpus: Corpus) -> None:
        corpus.require_width(self.config.feature_width, self.name)
        self.check_features(corpus.features, corpus.root)

    def _check_split(self, pairs: Pairs, place: str) -> None:
        """Refuse a split whose images lack something that the model was trained with."""

    def _checked_pairs(self, corpus: Corpus, split: str) -> Pairs:
        """Return a split as the model reads it, and refuse one that does not suit the model."""
        self._check_corpus(corpus)
        pairs = corpus.pairs(split, self.tokenizer, self.config.max_regions)
        self._check_split(pairs, f"{split} of {corpus.root}")
        return pairs

    def _image_batches(self, request: Request) -> Iterator[list[NamedPicture]]:
        """Open every input of a command, and return the images that are not done yet, a few at a time."""
        if not request.inputs:
            raise UserError(f"No image is given. Name a picture, a folder or a data set after {self.name}.")
        sources = [open_input(name) for name in request.inputs]
        if request[SPLIT] and not any(isinstance(source, Corpus) for source in sources):
            raise UserError("Only a data set has splits, and none is given. Leave out --split.")
        inputs = [part for source in sources for part in self._images_in(source, request[SPLIT])]
        batches = request.batches(inputs, for_all_devices(_IMAGES_AT_ONCE))
        return filter(None, ([image for image in batch if image] for batch in batches))

    def _images_in(self, source: Corpus | Path, splits: Sequence[str]) -> list[Inputs[Any]]:
        """Return the named pictures of one input. One that cannot be read is None."""
        if isinstance(source, Corpus):
            return [self.stored_images(source, split) for split in splits or source.splits]
        if source.is_file() and not names_files(str(source)):
            return [_named_files([source])]
        listed = list_files(source)
        root, names = listed
        reads_photos = self._features.from_photos and any(map(IMAGE_FILE.search, names))
        if not reads_photos and (npz_files := pick_files(root, names, FEATURE_FILE, "npz files")):
            return [_named_files([root / name for name in npz_files])]
        if not any(IMAGE_FILE.search(name) or SHARD_FILE.search(name) for name in names):
            raise UserError(f"{source} holds no pictures, npz files or data set. Give a folder that does.")
        self._require_detector()
        photos = pick_media(str(source), listed, ["pictures"])
        return [Inputs(photos.keys(), functools.partial(self._readable_photos, photos))]

    def stored_images(self, corpus: Corpus, split: str) -> Inputs[NamedPicture]:
        """Check a data set's split at once, and return the names and regions of its images."""
        pairs = self._checked_pairs(corpus, split)
        names = pairs.image_names()
        read = functools.partial(stored_picture, pairs, names)
        return Inputs([pairs.fingerprint] * len(names), lambda first: load_ahead(read, range(first, len(names))))

    def _readable_photos(self, photos: MediaFiles, first: int) -> Iterator[NamedPicture | None]:
        """Yield a folder's photos. One bad file does not stop the others."""
        names = photos.names[first:]
        has_read = first > 0
        for name, photo in zip(names, self.read_photos(list(map(photos.file, names))), strict=True):
            if isinstance(photo, str):
                log.warning(f"{photos.root / name} is left out: {photo}.")
                yield None
            else:
                yield str(photos.root / name), photo
                has_read = True
        if not has_read:
            raise UserError(f"None of the {len(names)} pictures can be read. Give JPEG or PNG files.")

    def _word_pieces(self, texts: Iterable[str]) -> list[list[int]]:
        """Tokenise a caller's texts, and refuse those that the vocabulary cannot read."""
        texts = [text.encode(errors="replace").decode() for text in checked_texts(texts)]
        pieces = self._encode(texts)
        require_readable(self.tokenizer, texts, pieces, self.name)
        return pieces

    def _fitted_regions(self, images: Iterable[Picture]) -> list[Regions]:
        return [self._fit(regions, number) for number, regions in enumerate(self.regions_of(images), 1)]

    def _fit(self, regions: Regions, number: int) -> Regions:
        """Return as many of an image's regions as the model reads, in float32, because one pack has one type."""
        self._require_width(regions, f"Image {number}")
        regions = regions.first(self.config.max_regions)
        return dataclasses.replace(regions, features_RD=regions.features_RD.astype(np.float32))

    def _selection(self, pairs: InMemoryPairs, positions: int) -> Selection:
        """Return a caller's pairs as the model reads them, and warn if a text does not fit its `positions`."""
        longest = positions - 2  # [CLS] and [SEP] take two.
        if pairs.caption_lengths.max(initial=0) > longest:
            log.warning(f"{self.name} reads the first {longest} word pieces of a text, and longer ones are cut.")
        return Selection(pairs, self.tokenizer, longest, cut_captions=True)

    def _run(self, program: str, function: PerExample, pairs: InMemoryPairs, view: View, positions: int) -> np.ndarray:
        """Return the result of `function` for each pair. It is compiled under the name `program`."""
        task = PairTask(self._selection(pairs, positions), view)
        if not len(task):
            return np.zeros(0, np.float32)
        task.shape = bucketed_shape(task)
        return collect(self._runner_of(view), program, function, task)

    def _run_every_shape(self, program: str, function: PerExample, view: View, positions: int) -> None:
        """Compile `function` for each shape that `_run` may give it, with made-up pairs."""
        region = Regions(np.zeros((1, self.config.feature_width), np.float32), np.zeros((1, 4), np.float32))

        def run(shape: PackShape, count: int) -> None:
            pairs = InMemoryPairs([[self.tokenizer.unk_id]] * count, [region] * count)
            task = PairTask(self._selection(pairs, positions), view)
            task.shape = shape
            collect(self._runner_of(view), program, function, task)

        tokens = positions if view.reads("text") else 1  # In a tower of its own, an image has one token.
        longest = tokens + (self.config.max_regions if view.reads("regions") else 0)
        for shape in bucketed_shapes(view, longest, single=True):
            run(shape, 1)
        for shape in bucketed_shapes(view, longest, single=False):
            for count in warm_up_counts(shape.examples):
                run(shape, count)

    def _runner_of(self, view: View) -> PackRunner:
        """Return a runner with the weights that read a view's packs."""
        return self.runner


class RetrievalPredictor(RegionTextPredictor, WarmablePredictor):
    """A model that scores sentences against images."""

    title = "a retrieval model"
    flags = (SPLIT, *TEXT_FLAGS)

    @abc.abstractmethod
    def score_all(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """Return a row of scores for each image, with a column for each text."""

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        """Yield each image's sentences, the best first."""
        texts = request.sentences()
        if request.inputs and not texts:
            raise UserError(f'{self.name} scores sentences, and cannot caption. Give --text "a dog".')
        for batch in self._image_batches(request):
            names, images = zip(*batch, strict=True)
            for name, scores in zip(names, self.score_all(texts, images), strict=True):
                for number in np.argsort(-scores, kind="stable"):
                    yield {"image_id": name, "text": texts[number], "score": float(scores[number])}

    def format_row(self, row: ResultRow) -> list[list[str]]:
        return [[row["image_id"], f"{row['score']:.4f}", row["text"]]]

    def _warm_up_images(self) -> None:
        if self._features.from_photos:
            assert isinstance(self._extractor, Detector)
            self._extractor.warm_up()


class Reranker(RetrievalPredictor):
    """A retrieval model that reads a text and an image together, and so has to run once for every pair.

    It can put the candidates of an index in order. A subclass sets the three attributes.
    """

    _pair_logits: PerExample
    _view: View
    _positions: int  # for a text with its marks

    def __init__(self, name: str, model: Model, tokenizer: TextTokenizer | None = None) -> None:
        """Set up the model. `tokenizer` is that of a first stage, and serves if the model comes without one."""
        if tokenizer and model.card.tokenizer is None:
            if len(tokenizer) > model.card.config["trunk"]["vocab_size"]:
                raise UserError(f"{name} has another vocabulary than this model. Start both from the same BERT.")
            model = Model(dataclasses.replace(model.card, tokenizer=tokenizer), model.weights)
        super().__init__(name, model)

    def logits(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """Return the raw score of each text with the image at its place. A list of one goes with all of the other."""
        pairs = InMemoryPairs.broadcast(self._word_pieces(texts), self._pair_regions(images))
        return self._run("pair_scores", self._pair_logits, pairs, self._view, self._positions)

    def score(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """Return the score of each text with the image at its place. A list of one goes with all of the other."""
        return self.logits(texts, images)

    def score_all(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        texts = checked_texts(texts)
        regions = self.regions_of(images)
        scores = self.score(texts * len(regions), [image for image in regions for _ in texts])
        return scores.reshape(len(regions), len(texts))

    def pair_scorer(self, corpus: Corpus, split: str, image_M: np.ndarray | None = None) -> PairScorer:
        """Check a split, and return what gives the `logits` of its pairs, or of those of some of its images."""
        self._check_corpus(corpus)
        place = f"{split} of {corpus.root}"
        require_coverage(self.tokenizer, sampled_texts(corpus, split), place, _reranker_remedy, TextPurpose.SCORING)
        pairs = corpus.pairs(split, self.tokenizer, self.config.max_regions)
        self._check_split(pairs, place)
        pairs = pairs if image_M is None else PairsPart(pairs, image_M)
        data = Selection(pairs, self.tokenizer, self._positions - 2, cut_captions=True, split=split)
        return PairScorer(self._pair_logits, self._view, data, PAIRS_PER_PACK)

    def _warm_up_texts(self) -> None:
        self._run_every_shape("pair_scores", self._pair_logits, self._view, self._positions)

    def _pair_regions(self, images: Iterable[Picture]) -> Sequence[Regions]:
        return self._fitted_regions(images)


def _reranker_remedy(encoder: str) -> str:
    return f"Re-rank with a model that was trained from {encoder or 'scratch on such text'}."


def checked_images(images: Iterable[Picture]) -> list[Picture]:
    return checked_photos(images, Picture)


def stored_picture(pairs: Pairs, names: Sequence[str], image: int) -> NamedPicture:
    """Return the name and the regions of one of a split's images. `names` are those of them all."""
    return names[image], TaggedRegions.of(pairs.regions(image, class_probs=False), pairs.tags(image))


def _named_files(paths: Sequence[Path]) -> Inputs[NamedPicture]:
    keys = [f"{path} {file_stamp(path)}" for path in paths]
    return Inputs(keys, lambda first: [(str(path), path) for path in paths[first:]])


def is_feature_file(image: Picture) -> bool:
    return isinstance(image, str | os.PathLike) and os.fspath(image).lower().endswith(".npz")


def open_data_set(name: str) -> Corpus | None:
    """Open the data set that `name` stands for, or return None if it is a plain folder, as of photos."""
    path = Path(name).expanduser()
    if names_files(name):
        return None
    if path.is_dir():
        is_data_set = is_prepared(path) or (not (path / MANIFEST).is_file() and names_original_data(name))
        return open_corpus(name) if is_data_set else None
    first_path = Path(name.rpartition(":")[0] or name).expanduser()  # The originals' stores are named TEXTS:IMAGES.
    if not first_path.exists() and not locate(name).exists():
        raise UserError(f"{name} does not exist. Give a folder of photos, or a data set.")
    if path.is_file() and path.suffix.lower() not in _DATA_SET_FILES:
        raise UserError(f"{name} is a file. Give a folder of photos, or a data set.")
    return open_corpus(name)


def open_input(name: str) -> Corpus | Path:
    """Return the data set, folder or image file that an input of the command names."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix.lower() in _DATA_SET_PARTS and find_oscar_files(str(path.parent)):
        raise UserError(f"{name} is one part of a data set. Give its folder, or a split's YAML file.")
    if path.is_file() and path.suffix.lower() not in _DATA_SET_FILES:
        return path
    return open_data_set(name) or path
