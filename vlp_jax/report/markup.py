"""Building self-contained HTML, in which every string is escaped unless `tag` made it."""

import base64
import html
import math
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import TypeAlias

from vlp_jax import files

_VOID_ELEMENTS = ("img", "meta")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"  # No script runs, and nothing is fetched.

Content: TypeAlias = "str | Iterable[Content] | None"


class Html(str):
    """Markup that is not escaped again. What `str`'s own methods make of it is plain text."""


def tag(name: str, /, *children: Content, **attributes: object) -> Html:
    """Return an element, whose `name` may end in classes, as in "td.number".

    An attribute that is None is left out, and an underscore in its name stands for a hyphen.
    """
    name, _, classes = name.partition(".")
    opening = name
    for key, value in {"class": classes.replace(".", " ").strip() or None, **attributes}.items():
        if value is not None:
            opening += f' {key.replace("_", "-")}="{html.escape(str(value))}"'
    if name in _VOID_ELEMENTS:
        return Html(f"<{opening}>")
    return Html(f"<{opening}>{_render(children)}</{name}>")


def _render(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else html.escape(content)
    return "".join(map(_render, content or ()))


def folded(summary: str, *children: Content) -> Html:
    """Return content that is hidden until its summary is clicked."""
    return tag("details", tag("summary", summary), *children)


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def number(value: float, like: float | None = None) -> str:
    """Format a number with about four digits, or with as many decimals as `like` would get."""
    if math.isnan(value):
        return "NaN"
    size = abs(value if like is None else like)
    if size >= 1e9 or 0 < size < 0.001:
        return f"{value:.3g}"
    decimals = sum(size < limit for limit in (1000, 100, 10, 0.1)) if size else 3
    return f"{value:,.{decimals}f}"


def write_document(path: Path, title: str, *body: Content, more_style: str = "") -> None:
    """Write a whole page, with style.css inside it."""
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = (
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Html(style + more_style)),
    )
    page = "<!doctype html>\n" + tag("html", tag("head", head), tag("body", body), lang="en") + "\n"
    files.write_text(path, page.encode(errors="replace").decode())
