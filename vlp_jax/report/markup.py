"""HTML in which every string is text, unless `tag` made it."""

import base64
import html
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import TypeAlias

from vlp_jax import files

_VOID = ("img", "meta")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"  # no script runs, and nothing is fetched


class Html(str):
    """Markup that is not escaped again. What `str`'s own methods make of it is plain text."""


Content: TypeAlias = "str | Iterable[Content] | None"


def joined(*parts: Content) -> Html:
    def markup(part: Content) -> str:
        if isinstance(part, str):
            return part if isinstance(part, Html) else html.escape(part)
        return "".join(map(markup, part or ()))

    return Html(markup(parts))


def tag(name: str, /, *children: Content, **attributes: object) -> Html:
    """`name` may end in classes, as in "td.number". An attribute that is None is left out, and its _ stands for -."""
    name, _, classes = name.partition(".")
    given = {"class": classes.replace(".", " ").strip() or None} | attributes
    listed = "".join(f' {k.replace("_", "-")}="{html.escape(str(v))}"' for k, v in given.items() if v is not None)
    return Html(f"<{name}{listed}>" + ("" if name in _VOID else f"{joined(*children)}</{name}>"))


def folded(summary: str, *children: Content) -> Html:
    return tag("details", tag("summary", summary), *children)


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def write_document(path: Path, title: str, *body: Content, more_style: str = "") -> None:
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


def number(value: float, like: float | None = None) -> str:
    """With about four digits, or with as many decimals as `like` gets."""
    size = abs(value if like is None else like)
    if value != value:
        return "NaN"
    if size >= 1e9 or 0 < size < 0.001:
        return f"{value:.3g}"
    return f"{value:,.{sum(size < limit for limit in (1000, 100, 10, 0.1)) if size else 3}f}"
