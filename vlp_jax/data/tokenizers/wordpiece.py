"""BERT's WordPiece tokeniser."""

import collections
import dataclasses
import functools
import hashlib
import re
import string
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.tokenizers.base import (
    OPTIONS_FILE,
    SpecialPieces,
    TextTokenizer,
    bert_normalizer,
    read_writing,
    split_words,
)
from vlp_jax.data.tokenizers.byte_pairs import RawVocabulary
from vlp_jax.data.tokenizers.spacing import Spacing, join_word_pieces
from vlp_jax.data.tokenizers.spelling import Spelling
from vlp_jax.errors import UserError
from vlp_jax.hub import Finder
from vlp_jax.metrics.words import UNSPACED

VOCAB_FILE = "vocab.txt"
_SPECIALS = SpecialPieces()
_BERTS_LONGEST_WORD = 100
_LONGEST_PHRASE = 1000
_UNSPACED_PHRASE = re.compile(f"[{UNSPACED}]{{2}}")
_LAST_LATIN_LETTER = "\u024f"


@dataclasses.dataclass(frozen=True)
class WordPiece(TextTokenizer):
    """BERT's tokeniser: a vocabulary, and how a text is normalised before it is cut into those pieces."""

    vocab: tuple[str, ...] = dataclasses.field(repr=False)
    lowercase: bool
    strip_accents: bool | None = None  # None strips them when lower-casing.
    longest_word: int = _BERTS_LONGEST_WORD  # A word with more characters is [UNK].
    spacing: Spacing | None = dataclasses.field(default=None, repr=False, compare=False)
    spelling: Spelling | None = dataclasses.field(default=None, repr=False, compare=False)

    specials = _SPECIALS

    @staticmethod
    def read(find: Finder, lowercase: bool | None = None, strip_accents: bool | None = None) -> "WordPiece | None":
        """Read the tokeniser among a model's files, or return None if there is none.

        The two options hold unless its tokenizer_config.json has them.
        """
        if path := find(VOCAB_FILE):
            vocab = _read_lines(path)
        elif path := find("tokenizer.json"):
            model = files.read_json_object(path).get("model")
            vocab = RawVocabulary(model.get("vocab") if isinstance(model, dict) else None, (), path).vocab()
        else:
            return None
        missing = ", ".join(name for name in _SPECIALS if name not in vocab)
        if missing:
            raise UserError(f"{path} is not a BERT vocabulary: it lacks {missing}. Give a WordPiece vocab.txt.")
        return _with_options(vocab, find(OPTIONS_FILE), {"do_lower_case": lowercase, "strip_accents": strip_accents})

    @functools.cached_property
    def ordinary_ids(self) -> range:
        """The ids of a random replacement. They follow the special and unused pieces, which BERT lists first."""
        return range(self.ids.get("!", max(self.special_ids) + 1), len(self))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A checksum of all that decides how a text is encoded."""
        limit = () if self.longest_word == _BERTS_LONGEST_WORD else (self.longest_word,)
        return hashlib.sha256(repr((self.vocab, self.lowercase, self.strip_accents, *limit)).encode()).hexdigest()

    def words(self, text: str, *, keep_accents: bool = False) -> list[str]:
        return split_words(text, lowercase=self.lowercase, strip_accents=False if keep_accents else self.strip_accents)

    def suited_to(self, texts: Iterable[str]) -> Self:
        """Return a tokeniser that also reads the texts' long phrases, if their script has no spaces between words."""
        long_words = (word for text in texts for word in text.split() if len(word) > self.longest_word)
        if any(map(_UNSPACED_PHRASE.search, long_words)):
            return dataclasses.replace(self, longest_word=_LONGEST_PHRASE)
        return self

    def encoder(self) -> Callable[[Sequence[str]], list[list[int]]]:
        """Return a function from texts to ids, without [CLS] or [SEP]. A literal "[MASK]" in a text stays text."""
        engine = self._engine_with(bert_normalizer(self.lowercase, self.strip_accents))
        composed = functools.partial(unicodedata.normalize, "NFC")  # A cased vocabulary has its accents so.
        return lambda texts: [encoding.ids for encoding in engine.encode_batch_fast(list(map(composed, texts)))]

    def unmarked_engine(self) -> tokenizers.Tokenizer:
        steps = [tokenizers.normalizers.NFC(), bert_normalizer(self.lowercase, self.strip_accents)]
        return self._engine_with(tokenizers.normalizers.Sequence(steps))

    def _engine_with(self, normalizer: tokenizers.normalizers.Normalizer) -> tokenizers.Tokenizer:
        model = tokenizers.models.WordPiece(self.ids, unk_token="[UNK]", max_input_chars_per_word=self.longest_word)
        engine = tokenizers.Tokenizer(model)
        engine.normalizer = normalizer
        engine.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        return engine

    def decode(self, ids: Iterable[int]) -> str:
        """Return readable text, though not always the original: spaces, and perhaps case, are lost in encoding."""
        return join_word_pieces([self.vocab[number] for number in ids], self.spacing)

    def trimmed(self, needed: Collection[int]) -> tuple["WordPiece", list[int]]:
        former_ids = sorted(self._with_characters(needed))
        return dataclasses.replace(self, vocab=tuple(self.vocab[number] for number in former_ids)), former_ids

    def save(self, folder: Path) -> None:
        files.write_text(folder / VOCAB_FILE, "".join(f"{piece}\n" for piece in self.vocab))
        options: dict[str, object] = {"do_lower_case": self.lowercase, "strip_accents": self.strip_accents}
        if self.longest_word != _BERTS_LONGEST_WORD:
            options["longest_word"] = self.longest_word
        files.write_json(folder / OPTIONS_FILE, options | self._writing_options())


def learn_word_pieces(texts: Iterable[str], most_words: int = 8000) -> WordPiece:
    """Learn a vocabulary for training from scratch: every character of `texts`, and their most frequent words."""
    counts = collections.Counter(
        word for text in texts for word in split_words(text, lowercase=True, strip_accents=False)
    )
    seen = "".join({"!", *"".join(counts)})
    if any(char.isalpha() and char > _LAST_LATIN_LETTER for char in seen):
        seen += string.ascii_lowercase  # A detector's tags are English, whatever the captions are.
    characters = sorted(set(seen))
    phrases = {word: count for word, count in counts.items() if _UNSPACED_PHRASE.search(word)}
    parts = _frequent_parts(phrases, most_words // 4)
    words = [word for word in counts if len(word) > 1 and word not in phrases]
    words = sorted(words, key=lambda word: (-counts[word], word))[:most_words]
    pieces = (*characters, *(f"##{c}" for c in characters), *words, *parts, *(f"##{part}" for part in parts))
    # A vocabulary without accents goes on stripping them, so that it reads a query's "café" as "cafe".
    stripped = bert_normalizer(lowercase=True, strip_accents=True).normalize_str(seen)
    accented = stripped != bert_normalizer(lowercase=True, strip_accents=False).normalize_str(seen)
    vocab = tuple(dict.fromkeys([*_SPECIALS, *pieces]))
    return WordPiece(vocab, lowercase=True, strip_accents=False if accented else None).suited_to(counts)


def _frequent_parts(phrases: Mapping[str, int], most: int) -> list[str]:
    """Find the frequent runs of characters in phrases without spaces, which stand in for their words."""
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    size = len(set("".join(phrases))) + most
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, min_frequency=2, max_token_length=8, show_progress=False)
    engine.train_from_iterator((phrase for phrase, count in phrases.items() for _ in range(count)), trainer)
    return sorted(part for part in engine.get_vocab() if len(part) > 1)


def fewest_pieces(text: str) -> int:
    """Count a text's words, punctuation marks and Chinese characters. In any vocabulary, each is a piece or more."""
    return len(split_words(text, lowercase=True, strip_accents=None))


def _read_lines(path: Path) -> tuple[str, ...]:
    # Not splitlines(): the Chinese vocabulary has U+2028 as a piece.
    vocab = tuple(line.strip(" \t") for line in files.read_unicode(path).rstrip("\n \t").split("\n"))
    if "" in vocab[:-1]:
        log.warning(
            f"{path}, line {vocab.index('') + 1} is blank, and counts as a piece. "
            "Unless the model was trained so, delete it: it shifts the ids of all later pieces."
        )
    return vocab


def _with_options(vocab: tuple[str, ...], path: Path | None, defaults: Mapping[str, Any]) -> WordPiece:
    """Return the tokeniser with the options in a tokenizer_config.json. Without those, its pieces tell its case."""
    options = {key: value for key, value in defaults.items() if value is not None}
    options |= files.read_options(path) if path else {}
    for key in ("do_lower_case", "strip_accents"):
        if options.get(key) not in (None, True, False):
            raise UserError(f"{path}: {key} is {options[key]!r:.40}. Write true or false.")
    longest_word = options.get("longest_word", _BERTS_LONGEST_WORD)
    if not isinstance(longest_word, int) or longest_word < 1:
        raise UserError(f"{path}: longest_word is damaged. Restore the file from a copy.")
    is_cased = any(piece.isascii() and piece.isalpha() and not piece.islower() for piece in vocab)
    lowercase = bool(options.get("do_lower_case", not is_cased))
    strip_accents = None if options.get("strip_accents") is None else bool(options["strip_accents"])
    return WordPiece(vocab, lowercase, strip_accents, longest_word, **read_writing(options, path))
