"""Synthetic posts for the demos: opinions of invented places and products, with drawings."""

import numpy as np

from vlp_jax.data import demo
from vlp_jax.data.posts.post import POLARITIES, Post, Span, encode_posts, stored_posts
from vlp_jax.data.store import StoredExample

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


def invent_splits() -> dict[str, list[StoredExample]]:
    """Return the examples of each split, which are the same every time."""
    splits = {}
    for number, (split, size) in enumerate(_SPLITS.items()):
        rng = np.random.default_rng([1, number])
        splits[split] = [_invent(f"{split}-{i}", rng) for i in range(size)]
    return splits


def _invent(name: str, rng: np.random.Generator) -> StoredExample:
    """Invent a post. Its sentiment is the balance of its polarities, and its pair names the drawing's first shape."""
    words, aspects, opinions = _sentence(rng)
    polarities = [aspect.polarity for aspect in aspects]
    sentiment = 1 + int(np.sign(polarities.count("POS") - polarities.count("NEG")))
    regions = None if rng.random() < _IMAGELESS else demo.draw(rng)
    image = name if regions else None
    pair = regions.tags[1] if regions else None
    post = Post(name, tuple(words), image, tuple(aspects), tuple(opinions), sentiment, pair)
    return stored_posts(name, regions, *encode_posts(name, [post]))


def _sentence(rng: np.random.Generator) -> tuple[list[str], list[Span], list[Span]]:
    """Return the words, aspects and opinions of a post. Each aspect has an opinion word beside it."""

    def pick(options: tuple[str, ...]) -> str:
        return options[rng.integers(len(options))]

    count = rng.choice(4, p=[0.1, 0.4, 0.3, 0.2])
    terms = [[pick(_NAMES), pick(_KINDS)][: rng.integers(1, 3)] for _ in range(count)]
    # A filler between two aspects keeps an opinion word from touching both.
    gaps = np.array([0 < gap < count for gap in range(count + 1)], int)
    needed = gaps.sum() + sum(len(term) + 1 for term in terms)
    spare = rng.integers(max(needed, _FEWEST_WORDS), _MOST_WORDS + 1) - needed
    gaps += rng.multinomial(spare, np.full(count + 1, 1 / (count + 1)))

    words = [pick(_FILLERS) for _ in range(gaps[0])]
    aspects, opinions = [], []
    for term, gap in zip(terms, gaps[1:], strict=True):
        polarity = pick(POLARITIES)
        opinion = pick(_OPINIONS[polarity])
        leads = bool(rng.integers(2))
        start = len(words) + 1 if leads else len(words)
        opinion_at = start - 1 if leads else start + len(term)
        aspects.append(Span(start, start + len(term), polarity))
        opinions.append(Span(opinion_at, opinion_at + 1))
        words += [opinion, *term] if leads else [*term, opinion]
        words += [pick(_FILLERS) for _ in range(gap)]
    return words, aspects, opinions
