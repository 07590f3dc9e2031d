"""The order in which a tree reader joined an idiom's pieces, as a tree and as a drawing."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

_SECOND_CELL = "\0"  # stands in for the other half of a wide character, which NLTK takes to be narrow


def composed(pieces: Sequence[str], merges: Sequence[int]) -> Any:
    """An `nltk.Tree` as the original builds it: every level has a node for each item, merged or not."""
    from nltk import Tree

    labels, items = list(pieces), list[Any](pieces)
    for at in merges[:-1]:
        groups = [[item] for item in items]
        groups[at : at + 2], labels[at : at + 2] = (
            [items[at : at + 2]],
            [labels[at] + labels[at + 1].removeprefix("##")],
        )
        items = list(itertools.starmap(Tree, zip(labels, groups, strict=True)))
    return Tree(" ".join(pieces), items)


def drawn(tree: Any) -> str:
    from nltk.tree.prettyprinter import TreePrettyPrinter

    text = TreePrettyPrinter(_widened(tree)).text(unicodelines=True, maxwidth=None)
    return re.sub(f"{_SECOND_CELL}| +$", "", text, flags=re.MULTILINE).rstrip("\n")


def _widened(tree: Any) -> Any:
    if isinstance(tree, str):
        return "".join(c + _SECOND_CELL * (unicodedata.east_asian_width(c) in "WF") for c in tree)
    return type(tree)(_widened(tree.label()), list(map(_widened, tree)))
