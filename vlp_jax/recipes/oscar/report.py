"""How a report draws Oscar's captions."""

from vlp_jax.report.cards import MOST_LISTED, ExampleCard, Row, Thumbnails, card_layout, score_text, user_text
from vlp_jax.report.markup import Html, tag


def _draw_caption(row: Row, thumbnail: Thumbnails) -> Html:
    references = row["references"][:MOST_LISTED]
    return card_layout(
        thumbnail(row["image"]),
        tag("p.lead", user_text(row["caption"] or "(empty)")),
        tag("p.note", f"confidence {score_text(row['confidence'])}; references:" if references else None),
        tag("ul.note", (tag("li", user_text(text)) for text in references)),
    )


CAPTION_CARD = ExampleCard("references", _draw_caption)
