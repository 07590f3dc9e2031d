"""The part of a large tokenizer.json that one text needs.

The `tokenizers` library takes over a second to load SigLIP 2's 256,000 pieces and 580,000 merges. A merge can only
apply to a text if the piece that it makes occurs in that text. So the library cuts the text alike if it is given only
those merges, in their order, and then it loads in milliseconds.
"""

import json
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tokenizers

from vlp_jax.data.cached import CachedArrays, in_sorted
from vlp_jax.errors import UserError

_ARRAYS = ("vocab_size", "outline", "pieces", "ids", "merges")
_BYTE_PIECES = {f"<0x{byte:02X}>" for byte in range(256)}


class Excerpts:
    """The excerpts of one tokenizer.json, from a table of its pieces and merges that is kept in the cache folder.

    `load` builds the whole tokeniser from `inputs`, and is called only to make that table.
    """

    def __init__(self, inputs: object, load: Callable[[], tokenizers.Tokenizer]) -> None:
        self._table = CachedArrays("tokeniser", (inputs, tokenizers.__version__), lambda: _checked(_table_of(load())))
        stored = {name: self._table[name] for name in _ARRAYS}
        if _checked(stored)["checksum"] != self._table["checksum"]:
            raise UserError(f"{self._table.name} in the cache folder is damaged. Delete it.")

    @property
    def vocab_size(self) -> int:
        """The number of pieces in the whole tokeniser."""
        return int(self._table["vocab_size"][0])

    @property
    def exist(self) -> bool:
        """Whether the tokeniser is of a kind that has excerpts."""
        return len(self._table["outline"]) > 0

    def engine_for(self, text: str) -> tokenizers.Tokenizer:
        """Return a small tokeniser that gives `text` the ids that the whole one does, with special tokens as text."""
        content = json.loads(self._table["outline"].tobytes())
        pieces_V, id_V, merges_M3 = (self._table[name] for name in ("pieces", "ids", "merges"))
        # Without merges, the library normalises the text and stops at the symbols from which merging would start.
        symbols = _engine_of(content).encode(text).tokens
        longest = pieces_V.itemsize
        runs = {"".join(symbols[start:end]) for start in range(len(symbols)) for end in range(start, start + longest)}
        wanted_N = _sortable(list(runs))
        wanted_N = wanted_N[np.strings.str_len(wanted_N) <= longest].astype(pieces_V.dtype)
        is_kept_V = np.zeros(len(pieces_V), bool)
        is_kept_V[np.searchsorted(pieces_V, wanted_N[in_sorted(wanted_N, pieces_V)])] = True

        kept = {int(place): pieces_V[place][:-1].decode() for place in np.flatnonzero(is_kept_V)}
        merges = merges_M3[is_kept_V[merges_M3[:, 2]]].tolist()
        content["model"]["vocab"] |= {piece: int(id_V[place]) for place, piece in kept.items()}
        pairs = ((kept.get(left), kept.get(right)) for left, right, _ in merges)
        content["model"]["merges"] = [pair for pair in pairs if None not in pair]
        return _engine_of(content)


def _engine_of(content: dict[str, Any]) -> tokenizers.Tokenizer:
    engine = tokenizers.Tokenizer.from_str(json.dumps(content))
    engine.encode_special_tokens = True
    return engine


def _table_of(engine: tokenizers.Tokenizer) -> dict[str, np.ndarray]:
    """Return the arrays of `Excerpts`. A merge is the places of its two parts and of its result among the pieces."""
    size = {"vocab_size": np.array([engine.get_vocab_size()])}
    content = json.loads(engine.to_str())
    model = content["model"]
    if not _merges_plainly(model):
        return dict.fromkeys(_ARRAYS, np.zeros(0, np.uint8)) | size
    ids: dict[str, int] = model["vocab"]
    pieces_V = _sortable(list(ids))
    order_V = np.argsort(pieces_V)
    places = dict(zip(ids, np.argsort(order_V).tolist(), strict=True))
    merges = [(places[left], places[right], places[left + right]) for left, right in model["merges"]]

    # The outline has every piece that no merge needs to make. The library would renumber an added token that it lacks.
    named = {token["content"] for token in content["added_tokens"]} | {model["unk_token"]}
    made = {left + right for left, right in model["merges"]} - named - _BYTE_PIECES
    model |= {"vocab": {piece: number for piece, number in ids.items() if piece not in made}, "merges": []}
    has_same_ids = all(ids.get(token["content"]) == token["id"] for token in content["added_tokens"])
    return size | {
        "outline": np.frombuffer(json.dumps(content).encode() if has_same_ids else b"", np.uint8),
        "pieces": pieces_V[order_V],
        "ids": np.array(list(ids.values()), np.int32)[order_V],
        "merges": np.array(merges, np.int32).reshape(-1, 3),
    }


def _checked(table: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a table with its checksum. A damaged merge would change a query's pieces without any error."""
    return table | {"checksum": np.array([sum(zlib.crc32(table[name].data) for name in _ARRAYS)])}


def _merges_plainly(model: dict[str, Any]) -> bool:
    """Say whether a model makes every piece by joining two that stand side by side, with nothing added or left out."""
    options = ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges", "dropout")
    return model["type"] == "BPE" and not any(model.get(option) for option in options)


def _sortable(pieces: list[str]) -> np.ndarray:
    """Return pieces as an array of bytes. Each gets a last byte, since NumPy would drop a NUL from its end."""
    return np.array([piece.encode() + b"|" for piece in pieces], "S")
