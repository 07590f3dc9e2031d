"""A data set of random content with Flickr8k's lengths and the originals' vocabulary and feature sizes."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import DatasetWriter, StoredExample
from vlp_jax.data.tokenizers.wordpiece import WordPiece

FEATURE_WIDTH = 2048
TRAIN, VAL = {"train": 1638}, {"val": 80}  # With five captions each, the training split is one of UNITER's buckets.
_SPECIALS = ("[PAD]", *(f"[unused{i}]" for i in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclasses.dataclass(frozen=True)
class Content:
    vocab_size: int
    classes: int  # of the regions' probabilities; 0 if there are none
    tags: bool  # whether each region has a tag, of one word piece


CLASSIFIED, TAGGED = Content(28996, 1601, tags=False), Content(30522, 0, tags=True)


def write_vocabulary(folder: Path, size: int) -> list[str]:
    """Returns its words, which are one piece each."""
    words = [f"w{i}" for i in range(len(_SPECIALS), size)]
    WordPiece((*_SPECIALS, *words), lowercase=True).save(folder)
    return words


def write(folder: Path, splits: Mapping[str, int] = TRAIN | VAL, content: Content = CLASSIFIED) -> tuple[Path, Path]:
    """`splits` has their numbers of images. Returns the data set's folder and the vocabulary's."""
    write_vocabulary(folder / "vocab", content.vocab_size)
    rng = np.random.default_rng(0)
    writer = DatasetWriter(folder / "data", FeatureInfo("random", FEATURE_WIDTH, content.classes), "benchmark")
    for split, size in splits.items():
        writer.write_shard(split, 0, images(split, size, content, rng))
    writer.finish(dict.fromkeys(splits, 1))
    return folder / "data", folder / "vocab"


def images(split: str, size: int, content: Content, rng: np.random.Generator) -> list[StoredExample]:
    """Return images whose numbers of regions have median 10, mean 23 and 90th percentile 55, even if they are few."""
    population = np.clip(np.round(rng.lognormal(np.log(9.9), 1.335, 100_000)), 10, 100)
    counts = np.quantile(population, (rng.permutation(size) + 0.5) / size).astype(int)
    return [image(f"{split}{i}", count, content, rng) for i, count in enumerate(counts)]


def image(name: str, regions: int, content: Content, rng: np.random.Generator, pieces: int = 0) -> StoredExample:
    """Return an image with five captions. Unless `pieces` gives their length, it is drawn."""

    def words(count: int) -> tuple[str, ...]:
        return tuple(f"w{i}" for i in rng.integers(len(_SPECIALS), content.vocab_size, count))

    corners = np.sort(rng.random((regions, 2, 2)), axis=1).reshape(regions, 4)
    features = np.maximum(0, rng.standard_normal((regions, FEATURE_WIDTH), np.float32)).astype(np.float16)
    probs = rng.dirichlet(np.ones(content.classes), regions).astype(np.float16) if content.classes else None
    lengths = np.clip(np.round(rng.gamma(9, 12.5 / 9, 5)), 2, 60).astype(int)  # Captions average 12.5 pieces.
    captions = {f"{name}-{i}": " ".join(words(pieces or int(length))) for i, length in enumerate(lengths)}
    return StoredExample(name, Regions(features, corners, probs, words(regions) if content.tags else ()), captions)
