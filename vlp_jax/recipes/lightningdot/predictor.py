"""LightningDOT in use: a dual encoder on regions, which also indexes photos and data sets."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tokenizers

from vlp_jax.data.captions.pairs import Pairs, PairsPart
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts, train_from
from vlp_jax.data.formats.paths import list_files
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError
from vlp_jax.export.portable import SentenceModule, Towers
from vlp_jax.inference.batching import InMemoryPairs
from vlp_jax.inference.indexing import DualEncoder
from vlp_jax.inference.regions import Picture, RetrievalPredictor, is_feature_file, open_data_set
from vlp_jax.inference.sources import (
    CaptionRecord,
    Encoded,
    Encoding,
    FolderSource,
    IndexRequest,
    Part,
    Source,
    location_of,
)
from vlp_jax.inference.storage import ALL_REGIONS, IndexedSplit, SourceInfo
from vlp_jax.iterators import batched, load_ahead
from vlp_jax.nn.replicas import for_all_devices
from vlp_jax.precision import activation_dtype
from vlp_jax.prepare.extractor import extractor_for
from vlp_jax.prepare.grid import GridDetector
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.portable import sentence_modules_of, towers_of
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.regiontext.vectors import VIEWS, tower_encoder
from vlp_jax.train.pack_runner import PackRunner, by_pack
from vlp_jax.weights.folder import Model

# While indexing.
_EXAMPLES_PER_PACK = 64
_FILES_AT_ONCE = 16  # A kill loses their detection.
_TEXTS_AT_ONCE = 1024
_SAMPLES = 15  # So many npz files tell which detector has made a folder's.


class Retriever(RetrievalPredictor, DualEncoder):
    """A LightningDOT model. The inner product of a text's vector and an image's is their score."""

    families = (LIGHTNINGDOT,)

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._module = TwoTowers(self.config, dtype=activation_dtype("auto"))
        self.width = self.config.project_dim or self.config.text.width
        self.scale = 1 / self.config.temperature
        self._tower_runner = functools.cache(self._runner_with)

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        return self._embed("text", InMemoryPairs(pieces=self._word_pieces(texts)))

    def embed_images(self, images: Iterable[Picture]) -> np.ndarray:
        """Return a float32 vector for each image."""
        return self._embed("regions", InMemoryPairs(regions=self._fitted_regions(images)))

    embed_media = embed_images

    def score_all(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        return self.embed_images(images) @ self.embed_texts(texts).T

    def stream_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        return self._stream_pieces(self._word_pieces(texts))

    def towers(self) -> Towers:
        detector = self._extractor if self._features.grid is not None else None
        assert isinstance(detector, GridDetector | None)
        return towers_of(self.config, self.model.weights, detector)

    def sentence_modules(self) -> list[SentenceModule]:
        return sentence_modules_of(self.config, self.model.weights)

    def standalone_tokenizer(self) -> tokenizers.Tokenizer:
        return self.tokenizer.standalone(self.config.text.positions)

    def open_source(self, request: IndexRequest) -> Source:
        if corpus := open_data_set(request.source):
            return _CorpusSource(self, corpus, request)
        folder = Path(request.source).expanduser()
        if not self._features.from_photos and any(map(is_feature_file, list_files(folder).names)):
            return FolderSource(lambda: self, request, ["npz files"], self._features)
        self._require_detector()
        return FolderSource(lambda: self, request, ["pictures"], self._features)

    def encode_files(self, folder: FolderSource, parts: Sequence[Part]) -> Iterator[Encoded]:
        extractor = self._extractor if self._features.from_photos else extractor_for(self._features)
        reasons: dict[Part, str] = {}

        def read(part: Part) -> object:
            return extractor.read(folder.file(part.number))

        def readable() -> Iterator[tuple[int, object]]:
            for position, image in enumerate(load_ahead(read, parts)):
                if isinstance(image, str):
                    reasons[parts[position]] = image
                else:
                    yield position, image

        if not self._features.from_photos:
            self._require_own_features(folder, (read(part) for part in parts))
        for batch in batched(extractor.stream(readable()), for_all_devices(_FILES_AT_ONCE)):
            records = [_for_re_ranking(regions).encode() for _, regions in batch]
            vectors_ND = self.embed_images(map(Regions.decode, records))  # They are rounded, as in a data set.
            for (position, _), vector_D, record in zip(batch, vectors_ND, records, strict=True):
                yield parts[position], Encoding(vector_D, record)
        yield from reasons.items()

    def _require_own_features(self, folder: FolderSource, images: Iterable[object]) -> None:
        """Refuse npz files from another detector than the model's, going by the first that can be read."""
        samples = itertools.islice((regions for regions in images if isinstance(regions, Regions)), _SAMPLES)
        if not self._features.could_have_made(list(samples)):
            raise UserError(
                f"{self.name} reads features from {self._features}, and the npz files in {folder.info.location} are "
                "from another detector. Give images as its training data had them, or fine-tune the model on these "
                "first (--config.init=MODEL)."
            )

    def _embed(self, stream: str, pairs: InMemoryPairs) -> np.ndarray:
        function = tower_encoder(self._module, stream)
        vectors = self._run(f"{stream}_vectors", function, pairs, VIEWS[stream], self.config.text.positions)
        return vectors.reshape(-1, self.width)  # An empty result has the width too.

    def _warm_up_texts(self) -> None:
        self._warm_up_tower("text")

    def _warm_up_images(self) -> None:
        super()._warm_up_images()
        self._warm_up_tower("regions")

    def _warm_up_tower(self, stream: str) -> None:
        function = tower_encoder(self._module, stream)
        self._run_every_shape(f"{stream}_vectors", function, VIEWS[stream], self.config.text.positions)

    def _runner_of(self, view: View) -> PackRunner:
        return self._tower_runner("text" if view.reads("text") else "image")

    def _runner_with(self, tower: str) -> PackRunner:
        """Return a runner with one tower, so that a search from a sentence never reads the other."""
        parts = (f"{tower}/", "shortcut/")
        weights = {path: weight for path, weight in self.model.weights.items() if path.startswith(parts)}
        return PackRunner.local(weights)

    def _stream_pieces(self, texts: Iterable[Sequence[int]]) -> Iterator[np.ndarray]:
        for batch in batched(texts, for_all_devices(_TEXTS_AT_ONCE)):
            yield from self._embed("text", InMemoryPairs(pieces=batch))


class _CorpusSource(Source):
    """The images of a data set of regions, with their captions. The rows follow its splits, as re-ranking expects."""

    def __init__(self, model: Retriever, corpus: Corpus, request: IndexRequest) -> None:
        super().__init__(lambda: model)
        model._check_corpus(corpus)
        split_names = list(dict.fromkeys(request.splits or corpus.splits))
        self._model = model
        self._splits = [corpus.pairs(name, model.tokenizer, model.config.max_regions) for name in split_names]
        region_splits = []
        for name in split_names:
            texts = sampled_texts(corpus, name)
            require_coverage(model.tokenizer, texts, f"{name} of {corpus.root}", _remedy, TextPurpose.SCORING)
            whole = corpus.pairs(name, model.tokenizer, ALL_REGIONS)
            region_splits.append(IndexedSplit(name, len(whole.region_counts), whole.fingerprint))
        self._starts = np.cumsum([0, *(split.images for split in region_splits)])
        self.names = [name for pairs in self._splits for name in pairs.image_names()]
        self.info = SourceInfo(
            location_of(request.source),
            is_data_set=True,
            media=["pictures"],
            pictures=str(corpus.pictures) if corpus.pictures else None,
            features=corpus.features,
            chosen_splits=list(request.splits),
            region_splits=region_splits,
        )

    def stamp(self, number: int) -> str:
        pairs, image = self._place(number)
        return f"{pairs.fingerprint} {image}"

    def digest(self, number: int) -> str:
        pairs, image = self._place(number)
        regions = pairs.regions(image, class_probs=False)
        return hashlib.sha256(regions.features_RD.tobytes() + regions.geometry_R7.tobytes()).hexdigest()

    def encode(self, parts: Sequence[Part]) -> Iterator[Encoded]:
        """Yield the images' vectors pack by pack. The packs' shape fits this data."""
        model = self._model
        number_N = np.sort([part.number for part in parts])
        tasks, task_numbers = [], []
        for pairs, start, end in zip(self._splits, self._starts, self._starts[1:], strict=False):
            numbers = number_N[(start <= number_N) & (number_N < end)]
            if len(numbers):
                chosen = pairs if len(numbers) == end - start else PairsPart(pairs, numbers - start)
                selection = Selection(chosen, model.tokenizer, model.config.text.positions - 2, cut_captions=True)
                tasks.append(PairTask(selection, VIEWS["regions"]))
                task_numbers.append(numbers)
        share_shape(tasks, [len(task) for task in tasks], _EXAMPLES_PER_PACK)
        function = tower_encoder(model._module, "regions")
        for task, numbers in zip(tasks, task_numbers, strict=True):
            for example_N, vectors_ND in by_pack(model._tower_runner("image"), "regions_vectors", function, task):
                for number, vector_D in zip(numbers[example_N].tolist(), vectors_ND, strict=True):
                    yield Part(number, ""), Encoding(vector_D)

    def captions(self) -> Iterator[CaptionRecord]:
        for pairs in self._splits:
            names = pairs.image_names()
            for (_, text), image in zip(pairs.captions(), pairs.caption_images, strict=True):
                yield text, names[image]

    def encode_captions(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        """Encode the captions' stored word pieces, which the originals' stores have in the place of text."""
        places = {text: (pairs, number) for pairs in self._splits for number, (_, text) in enumerate(pairs.captions())}
        return self._model._stream_pieces(
            pairs.pieces(number).tolist() for pairs, number in map(places.__getitem__, texts)
        )

    def _place(self, number: int) -> tuple[Pairs, int]:
        split = int(self._starts.searchsorted(number, side="right")) - 1
        return self._splits[split], number - int(self._starts[split])


def _for_re_ranking(regions: Regions) -> Regions:
    """Return an image's regions without what no re-ranker reads."""
    return dataclasses.replace(regions.first(ALL_REGIONS), class_probs_RC=None)


def _remedy(backbone: str) -> str:
    return train_from(backbone, f"--config.model.text.init={backbone}")
