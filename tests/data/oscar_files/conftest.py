"""Made-up files of VQA, GQA and pre-training. samples/expected.json has what Oscar's own data sets read from them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from vlp_jax.data.corpus import open_corpus
from vlp_jax.weights.convert import load_tokenizer

SAMPLES = Path(__file__).parent / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
CHECKPOINT = Path(__file__).parents[2] / "golden/oscar/retrieval/checkpoint-0-10"  # It suits the samples.
TOKENIZER = load_tokenizer(str(CHECKPOINT))


@pytest.fixture
def copied(tmp_path):
    return shutil.copytree(SAMPLES, tmp_path / "samples")


def open_pairs(path, split="train"):
    return open_corpus(str(path)).pairs(split, TOKENIZER, max_regions=4)


def region_summary(pairs, caption):
    """Return the number of a caption's regions, and a sum that depends on the place of every stored value."""
    regions = pairs.regions(pairs.caption_images[caption])
    values = np.concatenate([regions.features_RD, regions.geometry_R7[:, :6]], axis=1).astype(float).ravel()
    assert len(regions) == pairs.region_counts[pairs.caption_images[caption]]
    return [len(regions), pytest.approx(values @ np.arange(1, len(values) + 1), abs=1e-3)]


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
