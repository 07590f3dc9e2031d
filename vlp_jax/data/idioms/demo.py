"""Invented idioms for the demo. One word of each has a mood, which "never" turns round, and so has its sentence."""

import itertools

import numpy as np

from vlp_jax.data.idioms.idiom import SENTIMENT, Context, Idiom, IdiomInContexts

IDIOMS = "demo:idioms"  # the value of data.path that asks for this data

_SPLITS = {"train": 500, "val": 100, "test": 100}
_VERBS = ("chase", "carry", "paint", "count", "borrow", "polish", "feed", "follow")
_NOUNS = ("goose", "kettle", "ladder", "moon", "barrel", "candle", "river", "boots")
# Neutral, positive and negative.
_MOODS = (("round", "wooden", "second"), ("golden", "sunny", "sweet"), ("rusty", "bitter", "broken"))
_CUES = (("so", "then"), ("happily", "luckily"), ("sadly", "alas"))
_FILLERS = ("we", "they", "today", "again", "had", "to", "at", "home", "all", "week", "and", "now")
_CONTEXTS, _TELLING, _NEGATED = 3, 0.5, 0.3


def invent_splits() -> dict[str, list[IdiomInContexts]]:
    """Return the idioms of each split, which are the same every time."""
    rng = np.random.default_rng(0)
    mood_words = [word for words in _MOODS for word in words]
    wordings = list(itertools.product(_VERBS, ("the", "a"), mood_words, _NOUNS))
    idioms = (_invent(number, wordings[pick], rng) for number, pick in enumerate(rng.permutation(len(wordings))))
    return {split: list(itertools.islice(idioms, size)) for split, size in _SPLITS.items()}


def _invent(number: int, words: tuple[str, ...], rng: np.random.Generator) -> IdiomInContexts:
    mood = next(mood for mood, known in enumerate(_MOODS) if words[2] in known)
    if rng.random() < _NEGATED:
        words = ("never", *words)
        mood = -mood % 3  # Positive and negative change places.
    text = " ".join(words)
    contexts = []
    for key in range(number * _CONTEXTS, (number + 1) * _CONTEXTS):
        left, right = (rng.choice(_FILLERS, rng.integers(1, 6)).tolist() for _ in range(2))
        cue = rng.choice(_CUES[mood if rng.random() < _TELLING else 0])
        contexts.append(Context(f"#idiom{key:06d}#", " ".join([cue, *left, ""]), text, " ".join(["", *right])))
    return Idiom(text, number, {SENTIMENT: mood}), contexts
