"""A search that avoids repeats and favours the tags."""

import numpy as np
import pytest

import vlp_jax
from vlp_jax.data.regions import Regions
from vlp_jax.decoding.decoder import Decoder, Prefixes, Symbols
from vlp_jax.recipes.oscar.guidance import Guidance
from vlp_jax.recipes.oscar.tasks import CAPTION, TAG

END, PIECES = 1, 6
TAGS = [{2, 3}, {5}]
PACK = {
    "real": np.ones(2, bool),
    "joint": {
        "segments": np.array([[1, 1, 1, 1, 2, 2, 2, 0]]),
        "ids": np.array([4, 2, 3, END, 4, 5, END, 0]),
        "parts": np.array([CAPTION, TAG, TAG, TAG, CAPTION, TAG, TAG, CAPTION]),
    },
}


@pytest.mark.parametrize("size", [0, 1, 2, 3])
@pytest.mark.parametrize("length", [1, 2, 7, 11])
def test_unwritten_tags_gain_and_repeated_runs_lose(size, length):
    ids = np.random.default_rng([size, length]).integers(2, PIECES, size=(2, 5, 12))
    plain = Decoder(lambda cache, _: (np.zeros((2, 5, PIECES)), cache), None, PACK["real"], 5, 12, Symbols(4, END, 0))
    logits, _ = Guidance(size, 1.5).steering(plain, PACK).step(None, Prefixes(ids, ids, length))
    for image, lane, piece in np.ndindex(logits.shape):
        written = ids[image, lane, :length].tolist()
        runs = [written[start : start + size] for start in range(length - size + 1)]
        repeats = size > 0 and [*written, piece][-size:] in runs
        assert logits[image, lane, piece] == 1.5 * (piece in TAGS[image] and piece not in written) - 20 * repeats


def test_a_model_searches_as_it_was_trained_to(tiny_model):
    options = {"model.tag_bonus": 15, "model.no_repeat_ngram_size": 2, "max_gen_length": 4}
    image = Regions(np.ones((1, 20)), np.zeros((1, 4)), tags=("tree", "cat"))
    (caption,) = vlp_jax.load(tiny_model("oscar_caption", options)).caption([image], num_beams=2)
    assert sorted(caption.text.lower().split()) == ["cat", "tree"]
