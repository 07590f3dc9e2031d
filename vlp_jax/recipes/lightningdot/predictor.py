"""A two-tower model that can also index a collection."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from vlp_jax import console, files
from vlp_jax.console import log
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.coverage import TextPurpose, require_coverage, sampled_texts, train_from
from vlp_jax.data.formats.folder import files_below
from vlp_jax.data.formats.reading import read_sentences
from vlp_jax.errors import UserError
from vlp_jax.inference import storage
from vlp_jax.inference.batching import GivenPairs
from vlp_jax.inference.index import Index
from vlp_jax.inference.indexing import absolute_name, link_regions, open_unless_photos, stored_regions
from vlp_jax.inference.regions import Picture, RegionTextPredictor
from vlp_jax.inference.storage import require_faiss, write_graph
from vlp_jax.recipes.lightningdot.evaluation import VIEWS, encoder
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.runner import by_pack
from vlp_jax.weights.folder import Model, save_model


class Embedder(RegionTextPredictor):
    """The inner product of a text's vector and an image's is their score."""

    kind = LIGHTNINGDOT

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._module = TwoTowers(self._config, dtype=activation_dtype("auto"))
        self.width: int = self._config.project_dim or self._config.text.width

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """A float32 row for each text."""
        return self._embed("text", GivenPairs(pieces=self._pieces(texts)))

    def embed_images(self, images: Iterable[Picture]) -> np.ndarray:
        """A float32 row for each image."""
        return self._embed("regions", GivenPairs(regions=self._regions(images)))

    def score_all(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """[images, texts]"""
        return self.embed_images(images) @ self.embed_texts(texts).T

    def _embed(self, stream: str, pairs: GivenPairs) -> np.ndarray:
        if not len(pairs.caption_lengths) + len(pairs.region_counts):
            return np.zeros((0, self.width), np.float32)
        function = encoder(self._module, stream)
        return self._run(f"{stream}_vectors", function, pairs, VIEWS[stream], self._config.text.positions)


_EXAMPLES_PER_PACK = 64


class Retriever(Embedder):
    """A LightningDOT model."""

    def index(
        self,
        source: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        splits: Sequence[str] = (),
        captions: str | os.PathLike[str] | Sequence[str] = (),
        approximate: bool = False,
    ) -> Index:
        """Indexes a folder of photos, or a data set with its captions. `captions` adds sentences, or a file of them."""
        if not isinstance(source, str | os.PathLike):
            raise UserError(f"The source is a {type(source).__name__}. Give the path of a folder or a data set.")
        name, folder = os.fspath(source), Path(out).expanduser()
        splits = [splits] if isinstance(splits, str) else splits
        files.require_vacant(folder)
        if approximate:
            require_faiss()
        sentences = read_sentences(Path(captions)) if isinstance(captions, str | os.PathLike) else list(captions)
        extra = GivenPairs(self._pieces(sentences))
        corpus, data = open_unless_photos(name), None
        if corpus:
            self._check(corpus)
            data = absolute_name(name)
        elif splits:
            raise UserError(f"{name} is a folder of photos, which has no splits. Leave out --split.")
        else:
            place = Path(name).expanduser()
            detect = self._features.from_photos or not any(file.lower().endswith(".npz") for file in files_below(place))
            if detect:
                self.require_detector()
            corpus = stored_regions(place, folder, self._features, detect)

        pairs = {s: corpus.pairs(s, self.tokenizer, self._config.max_regions) for s in splits or corpus.splits}
        for split in pairs:
            place_of_texts = f"{split} of {corpus.root}"
            require_coverage(self.tokenizer, sampled_texts(corpus, split), place_of_texts, _remedy, TextPurpose.SCORING)
        manifest = self._manifest(corpus, data, pairs, len(sentences))
        with files.staged(folder) as draft:
            save_model(self._model, draft / storage.MODEL)
            images, texts = storage.sides(draft, manifest)
            self._write_vectors(images, "regions", list(pairs.values()))
            self._write_vectors(texts, "text", [*pairs.values(), extra])
            _write_records(images, texts, list(pairs.values()), sentences)
            for side in (images, texts):
                if approximate and side.count:
                    write_graph(side)
            manifest.save(draft)
            if data is None:
                link_regions(corpus.root, draft / storage.PHOTOS)
        if data is None:  # Only now, so that no failure costs the detector's work.
            shutil.rmtree(corpus.root)
        log.info(f"Wrote {folder}: {manifest.images:,} images and {manifest.captions:,} captions.")
        return Index(folder)

    def _manifest(self, corpus: Corpus, data: str | None, pairs: dict[str, Pairs], sentences: int) -> storage.Manifest:
        whole = {split: corpus.pairs(split, self.tokenizer, storage.ALL_REGIONS) for split in pairs}
        splits = [storage.IndexedSplit(s, len(one.region_counts), one.fingerprint) for s, one in whole.items()]
        images = sum(split.images for split in splits)
        captions = sentences + sum(len(one.caption_images) for one in pairs.values())
        pictures = str(corpus.pictures) if corpus.pictures else None
        return storage.Manifest(self.width, images, captions, data, splits, corpus.features, pictures)

    def _write_vectors(self, side: storage.Side, stream: str, parts: Sequence[Pairs]) -> None:
        if not side.count:
            return
        longest = self._config.text.positions - 2
        tasks = [
            task for p in parts if len(task := PairTask(Selection(p, self.tokenizer, longest, True), VIEWS[stream]))
        ]
        share_shape(tasks, [len(task) for task in tasks], _EXAMPLES_PER_PACK)
        log.info(f"Encoding {side.count:,} {side.name}.")
        side.write_vectors(self._encoded(side, stream, tasks))

    def _encoded(
        self, side: storage.Side, stream: str, tasks: Sequence[PairTask]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the row numbers and vectors of each pack."""
        done, function = 0, encoder(self._module, stream)
        with console.progress("Encoding", side.count) as show:
            for task in tasks:
                first = done
                for examples, found in by_pack(self._runner, f"{stream}_vectors", function, task):
                    if not np.isfinite(found).all():
                        raise UserError(f"{self._name} gives NaN for some {side.name}. Check its weights and the data.")
                    yield first + examples, found
                    done += len(examples)
                    show(done, side.name)


def _remedy(encoder: str) -> str:
    return train_from(encoder, f"--config.model.text.init={encoder}")


def _write_records(images: storage.Side, captions: storage.Side, parts: Sequence[Pairs], sentences: list[str]) -> None:
    names = [part.image_names() for part in parts]
    images.write_records(itertools.chain.from_iterable(names))
    described = (
        [text, own[image]]
        for part, own in zip(parts, names, strict=True)
        for (_, text), image in zip(part.captions(), part.caption_images, strict=True)
    )
    captions.write_records(itertools.chain(described, ([text, None] for text in sentences)))
