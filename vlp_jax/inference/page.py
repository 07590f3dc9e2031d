"""Search results as one self-contained HTML page."""

import os
from collections.abc import Sequence
from pathlib import Path

from vlp_jax.data.clips.frames import ClipSpan
from vlp_jax.inference.index import Hit, Index
from vlp_jax.report.markup import Html, tag, write_document
from vlp_jax.report.pictures import file_still, thumbnail_tag

_THUMBNAIL = 400  # pixels on the longer side


def write_page(path: Path, index: Index, query: str, hits: Sequence[Hit], *, is_text: bool) -> None:
    """Write a page of thumbnails. A query that is not a text names a file, or an image of the index."""
    order = "the re-ranking score" if hits and hits[0].rerank_score is not None else "score"
    header = tag(
        "header.query",
        tag("h1", query, dir="auto"),
        tag("p.note", f"The best {len(hits)}, by {order}"),
        None if is_text else _query_thumbnail(index, query),
    )
    entries = (_entry(rank, hit, _thumbnail(index, hit.image)) for rank, hit in enumerate(hits, 1))
    write_document(path, query, header, tag("ol.hits", entries))


def _query_thumbnail(index: Index, query: str) -> Html | None:
    file = Path(os.path.expanduser(ClipSpan.of(query).video))  # noqa: PTH111 - Path's raises for a name such as ~5.jpg
    if file.suffix == ".npz":
        return None
    if file.is_file():
        return thumbnail_tag(query, lambda: file_still(file, query, index.is_clip(query), _THUMBNAIL))
    return _thumbnail(index, query)


def _thumbnail(index: Index, name: str | None) -> Html | None:
    return thumbnail_tag(name, lambda: index.still(name, _THUMBNAIL)) if name else None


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
