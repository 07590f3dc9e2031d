"""Cards: how one saved prediction is drawn in a report.

A system lists its cards in `System.example_cards`. It takes them from here if its rows are rankings, masked
predictions or answers, and otherwise builds its own from the parts at the end of this file.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vlp_jax.report.markup import Content, Html, number, tag

Row = Mapping[str, Any]  # a line of a file of predictions
Thumbnails = Callable[[str], Html]  # gives the picture of a photo or clip, by its name in the data set

MOST_LISTED = 5  # hits or references on a card
_MOST_TARGETS = 8
_MOST_CHARACTERS = 600
_TARGET_DETAILS = ("region", "error", "probability")
_RIGHT, _WRONG = "\N{CHECK MARK}", "\N{BALLOT X}"


@dataclasses.dataclass(frozen=True)
class ExampleCard:
    """A way to draw one kind of prediction."""

    key: str  # It draws the rows that have this key.
    draw: Callable[[Row, Thumbnails], Html]
    clips: bool = False  # whether those rows name clips of videos, and not photos
    style: str = ""  # any CSS that it needs beyond style.css


def draw_row(row: Any, cards: Sequence[ExampleCard], picture: Callable[[str, bool], Html]) -> Html:
    """Draw a row with the first card that knows it. `picture` takes a name, and whether it is a clip's.

    A row that no card knows, or that is not what its card expects, is shown field by field.
    """
    if not isinstance(row, dict):
        return _draw_plain({"": row})
    card = next((card for card in cards if card.key in row), None)
    if card:
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            return card.draw(row, lambda name: picture(name, card.clips))
    return _draw_plain(row)


def _draw_plain(row: Row) -> Html:
    lines = (tag("p", tag("span.note", f"{key} "), user_text(value)) for key, value in row.items())
    return tag("article.example.plain", tag("div", lines))


# Rankings: what a caption or a picture found.


def _draw_ranking(row: Row, thumbnail: Thumbnails) -> Html:
    rank = row["rank"]
    verdict = chip(f"rank {rank:,}" if rank else "no rank", right=rank == 1)
    hits = row["found"][:MOST_LISTED]
    if "caption" not in row:
        return card_layout((thumbnail(row["image"]), verdict), tag("ol", map(_caption_hit, hits)))
    answer = tag("figure.own", thumbnail(row["image"]), tag("figcaption.note", "its own"))
    strip = tag("div", answer, (_picture_hit(hit, thumbnail) for hit in hits))
    return tag("article.example.strip", tag("p", user_text(row["caption"]), " ", verdict), strip)


def _caption_hit(hit: Row) -> Html:
    score = tag("span.note", f" {score_text(hit['score'])}")
    return tag("li.right" if hit["right"] else "li", user_text(hit["caption"]), score)


def _picture_hit(hit: Row, thumbnail: Thumbnails) -> Html:
    score = tag("figcaption.note", f"{_RIGHT} " if hit["right"] else None, score_text(hit["score"]))
    return tag("figure.right" if hit["right"] else "figure", thumbnail(hit["image"]), score)


IMAGE_RANKING = ExampleCard("found", _draw_ranking)
VIDEO_RANKING = ExampleCard("found", _draw_ranking, clips=True)


# Masked predictions: what a pre-training head took the hidden words or regions for.


def _draw_masked(row: Row, thumbnail: Thumbnails) -> Html:
    targets = sorted(row["targets"], key=lambda target: target.get("label") == target.get("predicted"))  # wrong first
    masked = sorted(target["word"] for target in targets if "word" in target)
    words = marked_words(row["words"], [(place, place + 1, "", "") for place in masked])
    chips = [(_target_chip(target), " ") for target in targets[:_MOST_TARGETS]]
    left_out = len(targets) - len(chips)
    return card_layout(
        thumbnail(row["image"]) if row["image"] else None,
        words,
        tag("p", chips) if chips else tag("p.note", "none masked"),
        tag("p.note", f"and {left_out} more") if left_out else None,
    )


def _target_chip(target: Row) -> Html:
    details = [
        f" {key} {number(value) if isinstance(value, float) else value}"
        for key, value in target.items()
        if key in _TARGET_DETAILS
    ]
    if "label" not in target:
        return chip(details, right=target.get("right"))
    right = target["label"] == target["predicted"]
    correction = None if right else [", not ", _answer(target["label"])]
    return chip(_answer(target["predicted"]), correction, tag("small", details), right=right)


def _answer(label: str | int) -> Content:
    return tag("q", user_text(label)) if isinstance(label, str) else f"class {label}"


MASKED_PREDICTION = ExampleCard("targets", _draw_masked)


# Answers: what a model picked for a question, or for a text to classify.


def _draw_answers(row: Row, thumbnail: Thumbnails) -> Html:
    best, *others = row["answers"]
    is_right = None if row["score"] is None else row["score"] > 0
    right = [_answer(answer) for answer in row["right"] or ()][:MOST_LISTED]
    return card_layout(
        [thumbnail(name) for name in row["images"]],
        tag("p.lead", user_text(row["text"])),
        tag("p", chip(_guess(best), right=is_right), ((" ", chip(_guess(other), right=None)) for other in others)),
        tag("p.note", "right:", ((" ", answer) for answer in right)) if right and row["score"] < 1 else None,
        tag("p.note", user_text(row["answer_type"])) if row["answer_type"] else None,
    )


def _guess(guess: Row) -> Content:
    return user_text(guess["answer"]), tag("small", f" {guess['probability'] or 0:.0%}")


ANSWERS = ExampleCard("answer_type", _draw_answers)


# The parts that cards are built from.


def card_layout(picture: Content, *body: Content) -> Html:
    """Return a card with the picture, if there is one, beside its body."""
    return tag("article.example", tag("div.picture", picture) if picture else None, tag("div", body))


def user_text(value: Any) -> Html:
    """Return a text from the data, cut short if it is long. Any other value is shown as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS] + "…"
    return tag("bdi", text)


def score_text(score: float | None) -> str:
    """Format a saved score, which is None if it was not finite."""
    return "NaN" if score is None else number(score)


def chip(*content: Content, right: bool | None) -> Html:
    """Return a small label: green with a tick, red with a cross, or grey if `right` is None."""
    if right is None:
        return tag("span.chip", content)
    if right:
        return tag("span.chip.good", f"{_RIGHT} ", content)
    return tag("span.chip.bad", f"{_WRONG} ", content)


def marked_words(words: Sequence[str], spans: Sequence[tuple[int, int, str, str]]) -> Html:
    """Return a paragraph in which spans of words are highlighted.

    A span is its start, its end, a label and a tone ("good", "bad" or ""). They come in ascending order, and those
    that overlap repeat the words that they share.
    """

    def parts() -> Iterator[Content]:
        done = 0
        for start, end, label, tone in spans:
            yield " ".join([*words[done:start], ""])
            yield tag(f"mark.{tone}", " ".join(words[start:end]), tag("small", label) if label else None), " "
            done = max(done, end)
        yield " ".join(words[done:])

    return tag("p", parts(), dir="auto")
