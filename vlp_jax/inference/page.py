"""Search results as one self-contained HTML page."""

from collections.abc import Sequence
from pathlib import Path

from vlp_jax.inference.index import Hit, Index
from vlp_jax.report.markup import Html, tag, write_document
from vlp_jax.report.pictures import file_thumbnail, stored_thumbnails

_THUMBNAIL = 400  # pixels on the longer side


def write_page(path: Path, index: Index, query: str, picture: Path | None, hits: Sequence[Hit]) -> None:
    """Write a page of thumbnails. `picture` is the query's file, if the query is an image or a clip."""
    order = "the re-ranking score" if hits and hits[0].rerank_score is not None else "score"
    header = tag(
        "header.query",
        tag("h1", query, dir="auto"),
        tag("p.note", f"The best {len(hits)}, by {order}"),
        file_thumbnail(picture, query, index.is_clip(query), _THUMBNAIL) if picture else None,
    )
    without_file = {hit.image for hit in hits if hit.image and not hit.path}
    stored = stored_thumbnails(index.data_set, without_file, _THUMBNAIL) if index.data_set else {}

    def thumbnail(hit: Hit) -> Html | None:
        if not hit.image:
            return None
        return stored.get(hit.image) or file_thumbnail(hit.path, hit.image, index.is_clip(hit.image), _THUMBNAIL)

    entries = (_entry(rank, hit, thumbnail(hit)) for rank, hit in enumerate(hits, 1))
    write_document(path, query, header, tag("ol.hits", entries))


def _entry(rank: int, hit: Hit, thumbnail: Html | None) -> Html:
    scores = f" score {hit.score:.3f}"
    if hit.rerank_score is not None:
        scores += f", re-ranked {hit.rerank_score:.3f}"
    return tag(
        "li",
        thumbnail,
        tag("p", tag("b", f"{rank}."), scores),
        tag("p" if hit.caption else "p.note", hit.caption or hit.image, dir="auto"),
    )
