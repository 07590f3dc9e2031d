"""LightningDOT in use: a dual encoder on regions, which also indexes photos and data sets."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.data import demo
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus, PreparedCorpus
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts, train_from
from vlp_jax.data.formats.paths import files_below
from vlp_jax.errors import UserError
from vlp_jax.inference.batching import InMemoryPairs
from vlp_jax.inference.indexing import DualEncoder, IndexContents, IndexRequest, TableContents
from vlp_jax.inference.regions import Picture, RetrievalPredictor, is_feature_file, open_data_set
from vlp_jax.inference.storage import ALL_REGIONS, IndexedSplit, VectorBatch
from vlp_jax.prepare.regions import prepare_feature_files, prepare_photos
from vlp_jax.recipes.lightningdot.evaluation import VIEWS, tower_encoder
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.train.pack_runner import by_pack
from vlp_jax.train.recipe import activation_dtype
from vlp_jax.weights.folder import Model

_EXAMPLES_PER_PACK = 64  # while indexing


class Retriever(RetrievalPredictor, DualEncoder):
    """A LightningDOT model. The inner product of a text's vector and an image's is their score."""

    families = (LIGHTNINGDOT,)

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._module = TwoTowers(self.config, dtype=activation_dtype("auto"))
        self.width = self.config.project_dim or self.config.text.width

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        return self._embed("text", InMemoryPairs(pieces=self._word_pieces(texts)))

    def embed_images(self, images: Iterable[Picture]) -> np.ndarray:
        """Return a float32 vector for each image."""
        return self._embed("regions", InMemoryPairs(regions=self._fitted_regions(images)))

    embed_media = embed_images

    def score_all(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        return self.embed_images(images) @ self.embed_texts(texts).T

    def index_contents(self, request: IndexRequest) -> IndexContents:
        sentences = InMemoryPairs(pieces=self._word_pieces(request.sentences))
        data_set = open_data_set(request.source)
        if data_set:
            self._check_corpus(data_set)
        corpus = data_set or self._prepare_folder(request)
        names = list(dict.fromkeys(request.splits or corpus.splits))
        splits = [corpus.pairs(name, self.tokenizer, self.config.max_regions) for name in names]
        for name in names:
            texts = sampled_texts(corpus, name)
            require_coverage(self.tokenizer, texts, f"{name} of {corpus.root}", _remedy, TextPurpose.SCORING)
        image_names = itertools.chain.from_iterable(pairs.image_names() for pairs in splits)
        captions = _caption_records(splits, request.sentences)
        return IndexContents(
            images=TableContents(self._stream_vectors("regions", splits, "images"), image_names),
            captions=TableContents(self._stream_vectors("text", [*splits, sentences], "captions"), captions),
            features=corpus.features,
            pictures=corpus.pictures,
            splits=[self._describe_split(corpus, name) for name in names],
            data=_absolute_name(request.source) if data_set else None,
            regions=None if data_set else corpus.root,
        )

    def _embed(self, stream: str, pairs: InMemoryPairs) -> np.ndarray:
        function = tower_encoder(self._module, stream)
        vectors = self._run(f"{stream}_vectors", function, pairs, VIEWS[stream], self.config.text.positions)
        return vectors.reshape(-1, self.width)  # An empty result has the width too.

    def _prepare_folder(self, request: IndexRequest) -> Corpus:
        """Make a data set of the regions of a folder's photos, or else of its npz files."""
        if request.splits:
            raise UserError(f"{request.source} is a folder of photos, which has no splits. Leave out --split.")
        folder = Path(request.source).expanduser()
        if not self._features.from_photos and any(map(is_feature_file, files_below(folder))):
            return PreparedCorpus(prepare_feature_files(folder, request.work_folder(), self._features))
        self._require_detector()
        return PreparedCorpus(prepare_photos(folder, request.work_folder(), self._features, ALL_REGIONS))

    def _describe_split(self, corpus: Corpus, name: str) -> IndexedSplit:
        pairs = corpus.pairs(name, self.tokenizer, ALL_REGIONS)
        return IndexedSplit(name, len(pairs.region_counts), pairs.fingerprint)

    def _stream_vectors(self, stream: str, splits: Sequence[Pairs], noun: str) -> Iterator[VectorBatch]:
        """Yield one tower's vectors pack by pack, numbered through all splits. The packs' shape fits this data."""
        longest = self.config.text.positions - 2
        selections = [Selection(pairs, self.tokenizer, longest, cut_captions=True) for pairs in splits]
        tasks = [PairTask(selection, VIEWS[stream]) for selection in selections]
        tasks = [task for task in tasks if len(task)]
        if not tasks:
            return
        counts = [len(task) for task in tasks]
        share_shape(tasks, counts, _EXAMPLES_PER_PACK)
        log.info(f"Encoding {sum(counts):,} {noun}.")
        function = tower_encoder(self._module, stream)
        done = 0
        with console.progress("Encoding", sum(counts)) as show:
            for task in tasks:
                first = done
                for example_N, vectors_ND in by_pack(self.runner, f"{stream}_vectors", function, task):
                    yield first + example_N, vectors_ND
                    done += len(example_N)
                    show(done, noun)


def _caption_records(splits: Sequence[Pairs], sentences: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each caption with the name of its image, and then the sentences, which have none."""
    for pairs in splits:
        names = pairs.image_names()
        for (_, text), image in zip(pairs.captions(), pairs.caption_images, strict=True):
            yield text, names[image]
    for text in sentences:
        yield text, None


def _absolute_name(name: str) -> str:
    """Return a `data.path` that holds from any working folder."""
    if name == demo.SHAPES:
        return name
    paths = [name] if Path(name).expanduser().exists() else name.rsplit(":", 1)
    return ":".join(str(Path(path).expanduser().resolve()) for path in paths)


def _remedy(backbone: str) -> str:
    return train_from(backbone, f"--config.model.text.init={backbone}")
