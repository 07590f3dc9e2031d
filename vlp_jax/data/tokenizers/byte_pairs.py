"""Byte-level BPE vocabularies and their files, and BART's tokeniser."""

import dataclasses
import functools
import hashlib
import itertools
import json
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
import tokenizers

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.hub import Finder

_VOCAB_FILE = "vocab.json"
_MERGES_FILE = "merges.txt"
START, PAD, END = 0, 1, 2
WORD_FORM: Final = "NFC"  # Accents are composed, however the file spelt them.
_FIRST = ("<s>", "<pad>", "</s>", "<unk>")  # A BART vocabulary begins and ends with these pieces.
_LAST = "<mask>"
_REMEMBERED_WORDS = 1 << 17


@dataclasses.dataclass(frozen=True)
class PairVocabulary:
    """A BPE vocabulary: the pieces in the order of their ids, and the merges in the order in which they apply."""

    vocab: tuple[str, ...] = dataclasses.field(repr=False)
    merges: tuple[tuple[str, str], ...] = dataclasses.field(repr=False)

    def __len__(self) -> int:
        return len(self.vocab)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached engine out of a pickle."""
        return {"vocab": self.vocab, "merges": self.merges}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A checksum of all that decides how a text is encoded."""
        return hashlib.sha256(repr((self.vocab, self.merges)).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        files.write_text(folder / _VOCAB_FILE, json.dumps(dict(zip(self.vocab, itertools.count())), ensure_ascii=False))
        files.write_text(folder / _MERGES_FILE, "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in self.merges))


class BytePairs(PairVocabulary):
    """BART's tokeniser. A literal "<s>" or "<mask>" in a text stays text."""

    FILES = "vocab.json with merges.txt"
    SOURCES = "a BART tokeniser's folder or hub name"

    @staticmethod
    def read(find: Finder) -> "BytePairs | None":
        """Read the tokeniser among a model's files, or return None if there is none."""
        vocabulary = read_raw_vocabulary(find)
        return _checked(vocabulary) if vocabulary else None

    def encode(self, text: str) -> list[int]:
        return self._engine.encode(text).ids

    def encode_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the pieces of words that each have a space before them, and the place of each word's first piece."""
        pieces = list(map(self._word_pieces, words))
        counts = np.fromiter(map(len, pieces), int, len(pieces))
        return np.fromiter(itertools.chain.from_iterable(pieces), np.int32), counts.cumsum() - counts

    @functools.cached_property
    def _word_pieces(self) -> Callable[[str], list[int]]:
        """A cached encoder of words. Every epoch reads a post again, and the engine costs more than all the rest."""
        return functools.lru_cache(_REMEMBERED_WORDS)(lambda word: self.encode(_spaced(word)))

    @functools.cached_property
    def _engine(self) -> tokenizers.Tokenizer:
        ids = dict(zip(self.vocab, itertools.count()))
        return _with_bytes(tokenizers.models.BPE(ids, list(self.merges), unk_token=_FIRST[-1]))


class RawVocabulary(NamedTuple):
    """A vocabulary as its files have it, unchecked."""

    ids: Any
    merges: Sequence[Any]
    origin: object  # What messages call it.

    def vocab(self) -> tuple[str, ...]:
        """Return the pieces in the order of their ids, or none unless those count up from 0."""
        ids = self.ids
        numbered = isinstance(ids, dict) and {str(number) for number in ids.values()} == set(map(str, range(len(ids))))
        return tuple(sorted(ids, key=lambda piece: int(ids[piece]))) if numbered else ()

    def pairs(self) -> tuple[tuple[str, str], ...]:
        """Return the merges as pairs of pieces. Refuse any that the vocabulary lacks."""
        if isinstance(self.ids, dict) and not self.vocab():
            raise UserError(f"{self.origin}: the ids do not count up from 0 as whole numbers. Restore it from a copy.")
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in self.merges]
        for number, pair in enumerate(pairs, 1):
            if len(pair) != 2 or not all(piece in self.ids for piece in (*pair, "".join(pair))):
                raise UserError(
                    f"Merge {number} does not fit the vocabulary {self.origin}. Give both files of one tokeniser."
                )
        return tuple((first, second) for first, second in pairs)


def read_raw_vocabulary(find: Finder) -> RawVocabulary | None:
    """Read the BPE vocabulary among a model's files, or return None if there is none."""
    vocab_file = find(_VOCAB_FILE)
    merges_file = find(_MERGES_FILE) if vocab_file else None
    if vocab_file and merges_file:
        lines = files.read_unicode(merges_file).split("\n")
        merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
        if not merges:
            log.warning(f"{merges_file} lists no merges, so every byte is a piece. If it was cut off, copy it again.")
        return RawVocabulary(files.read_json_object(vocab_file), merges, vocab_file)
    if path := find("tokenizer.json"):
        model = files.read_json_object(path).get("model")
        if isinstance(model, dict) and "merges" in model:
            return RawVocabulary(model.get("vocab"), model["merges"], path)
    return None


def learn_byte_pairs(words: Iterable[str], size: int = 2000) -> BytePairs:
    """Learn a vocabulary for training from scratch."""
    engine = _with_bytes(tokenizers.models.BPE())
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=list(_FIRST), initial_alphabet=alphabet, show_progress=False
    )
    engine.train_from_iterator(map(_spaced, words), trainer)
    model = json.loads(engine.to_str())["model"]
    return _checked(
        RawVocabulary(model["vocab"] | {_LAST: len(model["vocab"])}, model["merges"], "The learnt tokeniser")
    )


def _spaced(word: str) -> str:
    return " " + unicodedata.normalize(WORD_FORM, word).encode(errors="replace").decode()


def _with_bytes(model: Any) -> tokenizers.Tokenizer:
    engine = tokenizers.Tokenizer(model)
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return engine


def _checked(vocabulary: RawVocabulary) -> BytePairs:
    vocab = vocabulary.vocab()
    if (*vocab[:4], *vocab[-1:]) != (*_FIRST, _LAST):
        raise UserError(
            f"{vocabulary.origin} is not a BART vocabulary, which begins with {' '.join(_FIRST)} and ends with "
            f"{_LAST}. Give BART's own tokeniser."
        )
    return BytePairs(vocab, vocabulary.pairs())
