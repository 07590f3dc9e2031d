"""The weight with which a search mixes a re-ranker's scores into its own. It is fitted once, on validation data."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.captions.pairs import PairsPart
from vlp_jax.data.corpus import Corpus, open_corpus
from vlp_jax.data.splits import validation_split
from vlp_jax.errors import UserError
from vlp_jax.inference.regions import Reranker
from vlp_jax.inference.storage import ALL_REGIONS
from vlp_jax.metrics.reranking import UNFITTED_WEIGHT
from vlp_jax.train.checkpoint.loading import split_checkpoint
from vlp_jax.train.workdir.contents import CONFIG
from vlp_jax.train.workdir.scores import ScoreFolder

if TYPE_CHECKING:
    from vlp_jax.inference.indexing import DualEncoder

_MOST_IMAGES = 300
_DEEPEST = 20  # Deeper candidates cost time, and hardly move the weight.


def mixing_weight(encoder: "DualEncoder", reranker: Reranker, depth: int, data_set: str | None) -> float:
    """Return the re-ranker's weight beside `encoder`, which reads the same regions.

    It is fitted on the validation split of the re-ranker's run, or else on that of the indexed `data_set`.
    """
    for path, held_out in _validation_data(reranker.name, data_set):
        try:
            corpus = open_corpus(path, held_out)
            reranker.check_features(corpus.features, corpus.root)
        except UserError:  # It has been moved, or replaced, since the run.
            continue
        split = validation_split(corpus.splits)
        if split and len(corpus.pairs(split, reranker.tokenizer, 1).caption_images):
            return _fitted_weight(encoder, reranker, min(depth, _DEEPEST), corpus, split)
    log.warning(
        f"The validation data of {reranker.name} is not at hand, so its scores and the index's count alike. "
        "To choose otherwise, give --rerank-weight."
    )
    return UNFITTED_WEIGHT


def _validation_data(reranker: str, data_set: str | None) -> Iterator[tuple[str, float]]:
    """Yield the data sets to try, each with the share of it that a run held out."""
    workdir = split_checkpoint(reranker)[0]
    if (workdir / CONFIG).is_file():
        held_out = files.read_json_object(workdir / CONFIG).get("data", {}).get("held_out", 0.0)
        yield from ((entry.record.data, held_out) for entry in ScoreFolder(workdir).entries().values())
    if data_set:
        yield data_set, 0.0


def _fitted_weight(encoder: "DualEncoder", reranker: Reranker, depth: int, corpus: Corpus, split: str) -> float:
    whole = corpus.pairs(split, reranker.tokenizer, ALL_REGIONS)
    image_M = whole.captioned_sample(_MOST_IMAGES)

    def fit() -> dict[str, np.ndarray]:
        log.info(f"Fitting the re-ranker's weight on {split} of {corpus.root}. Later searches will know it.")
        pairs = PairsPart(whole, image_M)
        text_NP = encoder.scale * encoder.embed_texts([text for _, text in pairs.captions()])
        image_MP = encoder.embed_media([pairs.regions(image, class_probs=False) for image in range(len(image_M))])
        rescored = reranker.pair_scorer(corpus, split, image_M).rescore(reranker.runner, text_NP, image_MP, depth)
        return {"weight": np.array([rescored.fitted_weight(depth)])}

    inputs = (encoder.identity, reranker.checksum, whole.fingerprint, depth)
    return float(CachedArrays("rerank-weight", inputs, fit)["weight"][0])
