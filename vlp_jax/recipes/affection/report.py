"""How idioms are shown: their card in a report, and the tree in which a reader joined their pieces."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from vlp_jax.report.cards import ExampleCard, Row, Thumbnails, card_layout, chip, user_text
from vlp_jax.report.markup import Html, tag

_SECOND_CELL = "\0"  # stands in for the other half of a wide character, which NLTK takes to be narrow
_TREE_STYLE = """
.tree { margin-top: .7rem; overflow-x: auto; overflow-wrap: normal; display: flex; }
.node { position: relative; display: flex; }
.node > span { position: relative; display: flex; justify-content: center; padding-top: .8rem; }
.node > span::before { content: ""; position: absolute; top: 0; width: 50%; height: .8rem;
  border: 0 solid var(--faint); border-top-width: 1.5px; }
.node > span:first-child::before { left: 50%; border-left-width: 1.5px; }
.node > span:last-child::before { right: 50%; border-right-width: 1.5px; }
.leaf { align-self: start; margin: 0 .2rem; padding: .05rem .45rem; border-radius: .35rem; background: var(--wash);
  white-space: nowrap; }
"""


def _draw_idiom(row: Row, thumbnail: Thumbnails) -> Html:
    has_tree = row["merges"] is not None
    return card_layout(
        None,
        tag("p.lead", user_text(row["idiom"])),
        tag("p.note", user_text(row["context"])) if row["context"] else None,
        (_head_line(head, prediction) for head, prediction in row["heads"].items()),
        tag("div.tree", _tree_html(build_tree(row["pieces"], row["merges"]))) if has_tree else None,
    )


def _head_line(head: str, prediction: Row) -> Html:
    label, predicted = prediction["label"], prediction["predicted"]
    right = None if label is None else label == predicted
    remark = f" {head}, labelled {label}" if right is False else f" {head}"
    return tag("p", chip(f"{predicted} {prediction['probability'] or 0:.0%}", right=right), tag("span.note", remark))


def _tree_html(tree: Any) -> Html:
    """Draw a tree, without the nodes that only carry an item up a level."""
    if isinstance(tree, str):
        return tag("span.leaf", tree)
    if len(tree) == 1:
        return _tree_html(tree[0])
    return tag("span.node", (tag("span", _tree_html(child)) for child in tree))


IDIOM_CARD = ExampleCard("heads", _draw_idiom, style=_TREE_STYLE)


def build_tree(pieces: Sequence[str], merges: Sequence[int]) -> Any:
    """Return the `nltk.Tree` in which, at each level, the item at `merges[level]` joins the next.

    As in the original, every level has a node for each item, merged or not.
    """
    from nltk import Tree

    labels = list(pieces)
    items: list[Any] = list(pieces)
    for at in merges[:-1]:
        children = [[item] for item in items]
        children[at : at + 2] = [items[at : at + 2]]
        labels[at : at + 2] = [labels[at] + labels[at + 1].removeprefix("##")]
        items = list(itertools.starmap(Tree, zip(labels, children, strict=True)))
    return Tree(" ".join(pieces), items)


def tree_text(tree: Any) -> str:
    """Draw an `nltk.Tree` as lines of text, for a terminal."""
    from nltk.tree.prettyprinter import TreePrettyPrinter

    text = TreePrettyPrinter(_pad_wide_characters(tree)).text(unicodelines=True, maxwidth=None)
    return re.sub(f"{_SECOND_CELL}| +$", "", text, flags=re.MULTILINE).rstrip("\n")


def _pad_wide_characters(tree: Any) -> Any:
    if isinstance(tree, str):
        return "".join(char + _SECOND_CELL if unicodedata.east_asian_width(char) in "WF" else char for char in tree)
    return type(tree)(_pad_wide_characters(tree.label()), [_pad_wide_characters(child) for child in tree])
