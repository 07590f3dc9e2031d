"""A data set of random content with Flickr8k's lengths and the originals' vocabulary and feature sizes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import CaptionedImage, DatasetWriter
from vlp_jax.data.tokenizer import WordPiece

VOCAB_SIZE, FEATURE_WIDTH, CLASSES = 28996, 2048, 1601
_SPLITS = {"train": 1638, "val": 80}  # With five captions each, the training split is one of the original's buckets.
_SPECIALS = ("[PAD]", *(f"[unused{i}]" for i in range(99)), "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def write(folder: Path, splits: Sequence[str] = tuple(_SPLITS)) -> tuple[Path, Path]:
    """Returns the data set's folder and the vocabulary's."""
    WordPiece((*_SPECIALS, *(f"w{i}" for i in range(len(_SPECIALS), VOCAB_SIZE))), lowercase=True).save(
        folder / "vocab"
    )
    rng = np.random.default_rng(0)
    writer = DatasetWriter(folder / "data", FeatureInfo("random", FEATURE_WIDTH, CLASSES), "benchmark")
    for split in splits:
        size = _SPLITS[split]
        # Regions have median 10, mean 23 and 90th percentile 55. Quantiles keep that true of a small set.
        population = np.clip(np.round(rng.lognormal(np.log(9.9), 1.335, 100_000)), 10, 100)
        counts = np.quantile(population, (rng.permutation(size) + 0.5) / size).astype(int)
        writer.write_shard(split, 0, [_image(f"{split}{i}", count, rng) for i, count in enumerate(counts)])
    writer.finish(dict.fromkeys(splits, 1))
    return folder / "data", folder / "vocab"


def _image(name: str, regions: int, rng: np.random.Generator) -> CaptionedImage:
    corners = np.sort(rng.random((regions, 2, 2)), axis=1).reshape(regions, 4)
    features = np.maximum(0, rng.standard_normal((regions, FEATURE_WIDTH), np.float32)).astype(np.float16)
    probs = rng.dirichlet(np.ones(CLASSES), regions).astype(np.float16)
    lengths = np.clip(np.round(rng.gamma(9, 12.5 / 9, 5)), 2, 60).astype(int)  # Captions average 12.5 pieces.
    captions = [" ".join(f"w{i}" for i in rng.integers(len(_SPECIALS), VOCAB_SIZE, int(n))) for n in lengths]
    return CaptionedImage(name, Regions(features, corners, probs), {f"{name}-{i}": c for i, c in enumerate(captions)})
