"""Which class reads the tokeniser among a text encoder's files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.tokenizers.base import SpecialPieces, TextTokenizer
from vlp_jax.data.tokenizers.byte_pairs import read_raw_vocabulary
from vlp_jax.data.tokenizers.from_json import JSON_FILE, JsonTokenizer, roberta_definition
from vlp_jax.data.tokenizers.wordpiece import VOCAB_FILE, WordPiece
from vlp_jax.hub import Finder, UnreachableError

_BERTS_STEPS: dict[str, dict[str, Any]] = {  # The parts of a tokenizer.json that `WordPiece` computes.
    "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    },
}


def read_text_tokenizer(find: Finder) -> TextTokenizer | None:
    """Read a tokenizer.json as it is, unless it is plain BERT's. Without one, read the vocabulary's older files."""
    if path := _json_file(find):
        content = files.read_json_object(path)
        if not _is_berts(content):
            return JsonTokenizer.of(files.read_unicode(path), path, find)
        normalizer = content.get("normalizer", {})
        return WordPiece.read(find, normalizer.get("lowercase"), normalizer.get("strip_accents"))
    if find(VOCAB_FILE):
        return WordPiece.read(find)
    if pairs := read_raw_vocabulary(find):
        return JsonTokenizer.of(roberta_definition(pairs.ids, pairs.pairs()), pairs.origin, find)
    return None


def _json_file(find: Finder) -> Path | None:
    try:
        return find(JSON_FILE)
    except UnreachableError:
        if path := find(VOCAB_FILE):  # A BERT that was cached without its tokenizer.json still loads offline.
            log.warning(f"Taking {path} for a plain BERT's, since the hub did not say whether it has a {JSON_FILE}.")
            return None
        raise


def _is_berts(content: Mapping[str, Any]) -> bool:
    """Say whether a tokenizer.json departs in nothing from BERT's steps and special tokens."""
    for name, berts in _BERTS_STEPS.items():
        step = content.get(name, {})
        if not isinstance(step, dict) or any(step.get(key, value) != value for key, value in berts.items()):
            return False
    model, added = content.get("model", {}), content.get("added_tokens", [])
    vocab = model.get("vocab")
    if "merges" in model or not isinstance(vocab, dict) or not isinstance(added, list):
        return False
    adds_nothing = all(isinstance(token, dict) and token.get("content") in SpecialPieces() for token in added)
    return adds_nothing and all(piece in vocab for piece in SpecialPieces())
