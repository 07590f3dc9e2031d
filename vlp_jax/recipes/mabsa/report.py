"""How a report draws VLP-MABSA's aspects."""

from collections.abc import Sequence

from vlp_jax.report.cards import ExampleCard, Row, Thumbnails, card_layout, chip, marked_words
from vlp_jax.report.markup import Html, tag

_TONES = {"POS": "good", "NEG": "bad"}


def _draw_aspects(row: Row, thumbnail: Thumbnails) -> Html:
    """Draw a post with its predicted aspects, and again with its labelled ones if those differ."""
    predicted, labelled = _spans(row["aspects"]), _spans(row["labels"])
    right = predicted == labelled
    return card_layout(
        thumbnail(row["image"]) if row["image"] else None,
        tag("p", chip("predicted", right=right)),
        marked_words(row["words"], predicted),
        None if right else [tag("p.note", "labelled"), marked_words(row["words"], labelled)],
    )


def _spans(aspects: Sequence[Row]) -> list[tuple[int, int, str, str]]:
    spans = {(aspect["from"], aspect["to"], aspect.get("polarity", "")) for aspect in aspects}
    return [(start, end, polarity, _TONES.get(polarity, "")) for start, end, polarity in sorted(spans)]


ASPECT_CARD = ExampleCard("labels", _draw_aspects)
