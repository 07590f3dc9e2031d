"""BERT's WordPiece tokeniser."""

import collections
import dataclasses
import functools
import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import tokenizers

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.byte_pairs import Listed
from vlp_jax.errors import UserError

_VOCAB, _OPTIONS = "vocab.txt", "tokenizer_config.json"
_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


@dataclasses.dataclass(frozen=True)
class WordPiece:
    vocab: tuple[str, ...] = dataclasses.field(repr=False)
    lowercase: bool
    strip_accents: bool | None = None  # None: when lower-casing

    def __len__(self) -> int:
        return len(self.vocab)

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {piece: number for number, piece in enumerate(self.vocab)}

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.ids[name] for name in _SPECIALS)

    @functools.cached_property
    def ordinary_ids(self) -> range:
        """Where a random replacement comes from: after the special and unused pieces, which BERT lists first."""
        return range(self.ids.get("!", max(self.special_ids) + 1), len(self))

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.vocab, self.lowercase, self.strip_accents)).encode()).hexdigest()

    def encoder(self) -> Callable[[Sequence[str]], list[list[int]]]:
        """Maps texts to pieces, without [CLS] or [SEP]. A literal "[MASK]" in a text stays text."""
        engine = tokenizers.Tokenizer(tokenizers.models.WordPiece(self.ids, unk_token="[UNK]"))
        engine.normalizer = _normalizer(self.lowercase, self.strip_accents)
        engine.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        composed = functools.partial(unicodedata.normalize, "NFC")  # A cased vocabulary has its accents so.
        return lambda texts: [encoding.ids for encoding in engine.encode_batch_fast(list(map(composed, texts)))]

    def decode(self, ids: Iterable[int]) -> str:
        """Readable text, though not always the original: spaces, and perhaps case, are lost in encoding."""
        return tokenizers.decoders.WordPiece().decode([self.vocab[number] for number in ids])

    def save(self, folder: Path) -> None:
        files.write_text(folder / _VOCAB, "".join(f"{piece}\n" for piece in self.vocab))
        files.write_json(folder / _OPTIONS, {"do_lower_case": self.lowercase, "strip_accents": self.strip_accents})


def read_tokenizer(find: Callable[[str], Path | None], vocab_file: Path | None = None) -> WordPiece | None:
    """The tokeniser among a model's files, or None if there is none."""
    if path := vocab_file or find(_VOCAB):
        vocab = _read_lines(path)
    elif path := find("tokenizer.json"):
        model = files.read_json_object(path).get("model")
        vocab = Listed(model.get("vocab") if isinstance(model, dict) else None, (), path).vocab()
    else:
        return None
    if lacking := [name for name in _SPECIALS if name not in vocab]:
        raise UserError(f"{path} is not a BERT vocabulary: it lacks {', '.join(lacking)}. Give a WordPiece vocab.txt.")
    options = files.read_options(found) if (found := find(_OPTIONS)) else {}
    for key in ("do_lower_case", "strip_accents"):
        if options.get(key) not in (None, True, False):
            raise UserError(f"{found}: {key} is {options[key]!r:.40}. Write true or false.")
    cased = any(piece.isascii() and piece.isalpha() and not piece.islower() for piece in vocab)
    stripped = options.get("strip_accents")
    return WordPiece(vocab, bool(options.get("do_lower_case", not cased)), None if stripped is None else bool(stripped))


def learn_tokenizer(texts: Iterable[str], most_words: int = 8000) -> WordPiece:
    """A vocabulary for training from scratch: every character of `texts`, and their most frequent words."""
    normalizer, splitter = _normalizer(True, None), tokenizers.pre_tokenizers.BertPreTokenizer()
    counts = collections.Counter(
        word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))
    )
    characters = sorted({"!", *"".join(counts)})
    words = sorted((word for word in counts if len(word) > 1), key=lambda word: (-counts[word], word))[:most_words]
    return WordPiece((*_SPECIALS, *characters, *(f"##{c}" for c in characters), *words), lowercase=True)


def fewest_pieces(text: str) -> int:
    """With any vocabulary, each word, punctuation mark and Chinese character is at least one piece."""
    cleaned = _normalizer(True, None).normalize_str(text)
    return len(tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str(cleaned))


def _normalizer(lowercase: bool, strip_accents: bool | None) -> tokenizers.normalizers.Normalizer:
    return tokenizers.normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)


def _read_lines(path: Path) -> tuple[str, ...]:
    # Not splitlines(): the Chinese vocabulary has U+2028 as a piece.
    vocab = tuple(line.strip(" \t") for line in files.read_unicode(path).rstrip("\n \t").split("\n"))
    if "" in vocab[:-1]:
        log.warning(
            f"{path}, line {vocab.index('') + 1} is blank, and counts as a piece. "
            "Unless the model was trained so, delete it: it shifts the ids of all later pieces."
        )
    return vocab
