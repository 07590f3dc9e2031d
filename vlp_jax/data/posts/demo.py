"""Synthetic posts for the demos: opinions of invented places and products, with drawings."""

from pathlib import Path

import numpy as np

from vlp_jax.data import demo
from vlp_jax.data.posts.post import POLARITIES, Post, Span, stored
from vlp_jax.data.store import CaptionedImage, DatasetWriter

POSTS = "demo:posts"  # the value of data.path that asks for this data

_SPLITS = {"train": 3000, "val": 200, "test": 200}
_NAMES = ("Zorbo", "Quillon", "Marvex", "Tindra", "Oskel", "Wimbra", "Velmo", "Nupra", "Kestro", "Daxel")
_KINDS = ("Bay", "Park", "Cafe", "Phone", "Hotel", "Cola")  # the second word of a name
_OPINIONS = {
    "POS": ("great", "lovely", "superb", "fun"),
    "NEU": ("okay", "average", "ordinary", "plain"),
    "NEG": ("awful", "dull", "terrible", "poor"),
}
_FILLERS = ("today", "we", "saw", "the", "and", "at", "so", "just", "again", "here", "with", "now", ",", "!")
_FEWEST_WORDS, _MOST_WORDS, _IMAGELESS = 5, 16, 0.1


def posts_dataset() -> Path:
    return demo.made_once("posts-1", _write)


def _write(out: Path) -> None:
    writer = DatasetWriter(out, demo.FEATURES, POSTS)
    for number, (split, size) in enumerate(_SPLITS.items()):
        rng = np.random.default_rng([1, number])
        writer.write_shard(split, 0, [_invent(f"{split}-{i}", rng) for i in range(size)])
    writer.finish(dict.fromkeys(_SPLITS, 1))


def _invent(name: str, rng: np.random.Generator) -> CaptionedImage:
    """The sentiment is the balance of the polarities, and the pair names the drawing's first shape."""
    words, aspects, opinions = _sentence(rng)
    polarities = [aspect.polarity for aspect in aspects]
    sentiment = 1 + int(np.sign(polarities.count("POS") - polarities.count("NEG")))
    regions = None if rng.random() < _IMAGELESS else demo.draw(rng)
    image, pair = (name, regions.tags[1]) if regions else (None, None)
    post = Post(name, tuple(words), image, tuple(aspects), tuple(opinions), sentiment, pair)
    return CaptionedImage(name, regions, *stored(name, [post]))


def _sentence(rng: np.random.Generator) -> tuple[list[str], list[Span], list[Span]]:
    def pick(options: tuple[str, ...]) -> str:
        return options[rng.integers(len(options))]

    count = rng.choice(4, p=[0.1, 0.4, 0.3, 0.2])
    terms = [[pick(_NAMES), pick(_KINDS)][: rng.integers(1, 3)] for _ in range(count)]
    # A filler between two aspects keeps an opinion word from touching both.
    gaps = np.array([0 < gap < count for gap in range(count + 1)], int)
    needed = gaps.sum() + sum(len(term) + 1 for term in terms)
    spare = rng.integers(max(needed, _FEWEST_WORDS), _MOST_WORDS + 1) - needed
    gaps += rng.multinomial(spare, np.full(count + 1, 1 / (count + 1)))

    words, aspects, opinions = [pick(_FILLERS) for _ in range(gaps[0])], [], []
    for term, gap in zip(terms, gaps[1:], strict=True):
        polarity, at = pick(POLARITIES), len(words)
        opinion, leads = pick(_OPINIONS[polarity]), bool(rng.integers(2))
        start, opinion_at = (at + 1, at) if leads else (at, at + len(term))
        aspects.append(Span(start, start + len(term), polarity))
        opinions.append(Span(opinion_at, opinion_at + 1))
        words += [opinion, *term] if leads else [*term, opinion]
        words += [pick(_FILLERS) for _ in range(gap)]
    return words, aspects, opinions
