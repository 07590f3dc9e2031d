"""Synthetic questions and labelled statements for the demos. A drawing shows one to three copies of a shape."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vlp_jax.data import demo
from vlp_jax.data.questions.question import Question, stored_questions
from vlp_jax.data.regions import Regions
from vlp_jax.data.store import StoredExample

# The values of data.path that ask for these data sets.
QUESTIONS = "demo:questions"  # Questions about a drawing's colour, shape and count.
LABELS = "demo:labels"  # A statement about a drawing, which is "right", "half right" or "wrong".
PAIRS = "demo:pairs"  # A statement about two drawings, which is "true" or "false".

_SPLITS = {"train": 600, "val": 50, "test": 100}  # in drawings, or in pairs of them
_COLOURS = ("red", "green", "blue")
_OUTLINES = ("square", "triangle")
_VERDICTS = ("wrong", "half right", "right")  # by the number of a statement's words that fit


class _Drawing(NamedTuple):
    colour: str
    outline: str
    copies: int
    regions: Regions


def invent_splits(path: str) -> dict[str, list[StoredExample]]:
    """Return the examples of each split of one of the three data sets, which are the same every time."""
    splits = {}
    for number, (split, size) in enumerate(_SPLITS.items()):
        rng = np.random.default_rng([2, number])
        splits[split] = [example for i in range(size) for example in INVENTORS[path](f"{split}-{i}", rng)]
    return splits


def _questions(name: str, rng: np.random.Generator) -> list[StoredExample]:
    """Invent a drawing with four questions."""
    drawing = _draw(rng)
    guess = _guess(drawing.colour, _COLOURS, rng)
    asked = [
        ("what colour are the shapes?", drawing.colour, "other"),
        ("which shape is drawn?", drawing.outline, "other"),
        ("how many shapes are there?", str(drawing.copies), "number"),
        (f"are the shapes {guess}?", "yes" if guess == drawing.colour else "no", "yes/no"),
    ]
    questions = [
        Question(f"{name}-{number}", text, {answer: 1.0}, answer_type)
        for number, (text, answer, answer_type) in enumerate(asked)
    ]
    return [stored_questions(name, drawing.regions, questions)]


def _statements(name: str, rng: np.random.Generator) -> list[StoredExample]:
    """Invent a drawing with three statements, each of which names a colour and a shape."""
    drawing = _draw(rng)
    statements = []
    for number in range(3):
        colour = _guess(drawing.colour, _COLOURS, rng)
        outline = _guess(drawing.outline, _OUTLINES, rng)
        verdict = _VERDICTS[(colour == drawing.colour) + (outline == drawing.outline)]
        statements.append(Question(f"{name}-{number}", f"there is a {colour} {outline}", {verdict: 1.0}))
    return [stored_questions(name, drawing.regions, statements)]


def _pair_statements(name: str, rng: np.random.Generator) -> list[StoredExample]:
    """Invent two drawings, with a statement for each colour: that one of them has it."""
    left, right = _draw(rng), _draw(rng)
    second = f"{name}-right"
    statements = []
    for number, colour in enumerate(_COLOURS):
        verdict = "true" if colour in (left.colour, right.colour) else "false"
        text = f"at least one picture has {colour} shapes"
        statements.append(Question(f"{name}-{number}", text, {verdict: 1.0}, second_image=second))
    return [stored_questions(f"{name}-left", left.regions, statements), stored_questions(second, right.regions, [])]


def _draw(rng: np.random.Generator) -> _Drawing:
    colour, outline = str(rng.choice(_COLOURS)), str(rng.choice(_OUTLINES))
    copies = int(rng.integers(1, 4))
    return _Drawing(colour, outline, copies, demo.draw(rng, [(colour, outline)] * copies))


def _guess(truth: str, options: Sequence[str], rng: np.random.Generator) -> str:
    """Return the truth half of the time, and else another of the options."""
    others = [option for option in options if option != truth]
    return truth if rng.random() < 0.5 else str(rng.choice(others))


INVENTORS: dict[str, Callable[[str, np.random.Generator], list[StoredExample]]] = {
    QUESTIONS: _questions,
    LABELS: _statements,
    PAIRS: _pair_statements,
}
