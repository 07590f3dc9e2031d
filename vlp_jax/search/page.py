"""Search results as one self-contained HTML page."""

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from vlp_jax import files
from vlp_jax.data.frames import Span
from vlp_jax.prepare.images import UnreadableImageError, read_image
from vlp_jax.prepare.videos import UnreadableVideoError, Video
from vlp_jax.search.index import Hit

_THUMBNAIL = 400  # pixels on the longer side
_STILL = (125, 200)  # the height and width of each of the four frames that show a clip
_NOTE = ' class="note"'
_STYLE = """
:root { color-scheme: light dark; font: 16px/1.4 system-ui, sans-serif; }
body { max-width: 1280px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 0; }
header img { width: auto; max-width: 100%; margin-top: 1rem; }
ol { display: grid; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)); gap: 1.5rem 1rem; padding: 0; }
li { list-style: none; }
img, .absent { width: 100%; height: 200px; object-fit: contain; background: #8882; border-radius: 6px; }
.absent { display: grid; place-items: center; }
p { margin: .2rem 0; }
.note, .absent { font-size: .85rem; opacity: .75; }
"""


def write_page(path: Path, query: str, picture: Path | None, hits: Sequence[Hit], clips: bool = False) -> None:
    """`picture` is the query's own, if the query is an image."""
    order = "the re-ranking score" if hits and hits[0].rerank_score is not None else "score"
    page = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(query)}</title>\n<style>{_STYLE}</style>",
        f'<header><h1 dir="auto">{html.escape(query)}</h1><p class="note">The best {len(hits)}, by {order}</p>',
        f"{_image(picture, query, clips) if picture else ''}</header>\n<ol>",
        *(_entry(rank, hit, clips) for rank, hit in enumerate(hits, 1)),
        "</ol>\n</html>\n",
    ]
    files.write_text(path, "\n".join(page).encode(errors="replace").decode())


def _entry(rank: int, hit: Hit, clips: bool) -> str:
    scores = f"score {hit.score:.3f}" + ("" if hit.rerank_score is None else f", re-ranked {hit.rerank_score:.3f}")
    label = f'<p dir="auto"{"" if hit.caption else _NOTE}>{html.escape(hit.caption or hit.image or "")}</p>'
    return f"<li>{_image(hit.path, hit.image, clips) if hit.image else ''}<p><b>{rank}.</b> {scores}</p>{label}</li>"


def _image(path: Path | None, name: str, clip: bool) -> str:
    if path is None:
        return '<div class="absent">no picture file</div>'
    try:
        picture = _stills(path, Span.of(name)) if clip else read_image(path, _THUMBNAIL)
        picture.save(data := io.BytesIO(), "JPEG", quality=85)
    except (UnreadableImageError, UnreadableVideoError) as error:
        return f'<div class="absent">{html.escape(str(error))}</div>'
    return f'<img alt="{html.escape(name)}" src="data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}">'


def _stills(path: Path, span: Span) -> Image.Image:
    grid_RCHW3 = Video.open(path).clip(span.start, span.end, 4, _STILL).reshape(2, 2, *_STILL, 3)
    return Image.fromarray(grid_RCHW3.swapaxes(1, 2).reshape(2 * _STILL[0], 2 * _STILL[1], 3))
