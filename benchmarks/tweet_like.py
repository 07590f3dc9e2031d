"""A data set of random posts with Twitter-2015's lengths, and bart-base's vocabulary size and the detector's sizes."""

import itertools
import string
from pathlib import Path

import numpy as np

from benchmarks.flickr_like import FEATURE_WIDTH, Content
from vlp_jax.backbones.bart.weights import BART_PIECES
from vlp_jax.data.kinds import kind_named
from vlp_jax.data.posts.post import POLARITIES, REGIONS, SENTIMENTS, Post, Span, encode_posts, stored_posts
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import StoredExample
from vlp_jax.data.tokenizers.byte_pairs import BytePairs
from vlp_jax.recipes.mabsa.tokens import ADDED_ROWS

CONTENT = Content(BART_PIECES + ADDED_ROWS, 1601, tags=False)
LAYERS = 6  # of each of bart-base's stacks

# Of Twitter-2015's training split, in bart-base's pieces.
_MEAN_PIECES, _STD_PIECES, _FEWEST_PIECES = 20.4, 7.4, 2
_ASPECT_SHARES = {1: 0.62, 2: 0.276, 3: 0.081, 4: 0.018, 5: 0.005}
_POSTS_PER_IMAGE = 32  # It keeps the files small. Both sides still read a post's regions for every post.
_SPACE = "Ġ"


def write(folder: Path, split: str, posts: int, pieces: int = 0) -> tuple[Path, Path]:
    """Return the data set's folder and the vocabulary's. Unless `pieces` gives the posts' length, it is drawn."""
    rng, (tokenizer, words) = np.random.default_rng(0), _vocabulary()
    tokenizer.save(folder / "vocab")
    examples = [_image(f"{split}{i}", words, rng, pieces) for i in range(posts // _POSTS_PER_IMAGE)]
    kind_named("posts").write(folder / "data", FeatureInfo("random", FEATURE_WIDTH, CONTENT.classes), {split: examples})
    return folder / "data", folder / "vocab"


def _vocabulary() -> tuple[BytePairs, list[str]]:
    """And words that are one piece each."""
    letters = string.ascii_lowercase
    first = ("<s>", "<pad>", "</s>", "<unk>", _SPACE, *letters)
    spellings = ("".join(word) for size in itertools.count(1) for word in itertools.product(letters, repeat=size))
    words = list(itertools.islice(spellings, BART_PIECES - len(first) - 1))
    merges = tuple((_SPACE + word[:-1], word[-1]) for word in words)
    return BytePairs((*first, *(_SPACE + word for word in words), "<mask>"), merges), words


def _image(name: str, words: list[str], rng: np.random.Generator, pieces: int) -> StoredExample:
    corners = np.sort(rng.random((REGIONS, 2, 2)), axis=1).reshape(REGIONS, 4)
    features = np.maximum(0, rng.standard_normal((REGIONS, FEATURE_WIDTH), np.float32)).astype(np.float16)
    probs = rng.dirichlet(np.ones(CONTENT.classes), REGIONS).astype(np.float16)
    posts = [_post(f"{name}-{i}", name, words, rng, pieces) for i in range(_POSTS_PER_IMAGE)]
    return stored_posts(name, Regions(features, corners, probs), *encode_posts(name, posts))


def _post(name: str, image: str, words: list[str], rng: np.random.Generator, pieces: int) -> Post:
    """Twitter-2015 does not mark opinions or pairs. We take an opinion for each aspect, and a pair of two pieces."""
    length = pieces or max(_FEWEST_PIECES, round(rng.normal(_MEAN_PIECES, _STD_PIECES)))
    count = min(length, int(rng.choice(list(_ASPECT_SHARES), p=list(_ASPECT_SHARES.values()))))
    adjective, noun, *text = (words[i] for i in rng.integers(len(words), size=2 + length))
    named, judging = (np.sort(rng.choice(length, count, replace=False)).tolist() for _ in range(2))
    aspects = tuple(Span(at, at + 1, POLARITIES[rng.integers(len(POLARITIES))]) for at in named)
    opinions, sentiment = tuple(Span(at, at + 1) for at in judging), int(rng.integers(len(SENTIMENTS)))
    return Post(name, tuple(text), image, aspects, opinions, sentiment, f"{adjective} {noun}")
