"""CLIP's byte-level BPE tokeniser."""

import functools
import gzip
import html
import itertools
import json
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from vlp_jax.data.tokenizers.byte_pairs import PairVocabulary, RawVocabulary, read_raw_vocabulary
from vlp_jax.errors import UserError
from vlp_jax.hub import Finder

CLIP_PIECES = 49408  # The size of the released models' vocabulary.
OPENAI_MERGES = "bpe_simple_vocab_16e6.txt.gz"
_WORD_END = "</w>"
_MARKS = ("<|startoftext|>", "<|endoftext|>")
_OPEN_CLIP_MARKS = ("<start_of_text>", "<end_of_text>")
_LAST_SIGMA = "(?<=\\p{L})\N{GREEK CAPITAL LETTER SIGMA}(?!\\p{L})"  # Python lower-cases it apart, and the library not.
_WORD = r"(?i)'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class ClipPairs(PairVocabulary):
    """CLIP's tokeniser. The last two pieces mark a text's start and end; their names in a text stay text."""

    FILES = f"vocab.json with merges.txt, tokenizer.json or {OPENAI_MERGES}"
    SOURCES = "a CLIP tokeniser's folder or hub name"

    pad_id = 0  # Attention is causal, so nothing that is read depends on it.

    @staticmethod
    def read(find: Finder) -> "ClipPairs | None":
        """Read the tokeniser among a model's files, in Hugging Face's form or OpenAI's. Return None if it has none."""
        vocabulary = read_raw_vocabulary(find)
        if vocabulary is None:
            path = find(OPENAI_MERGES)
            return _read_openai_merges(path) if path else None
        if not is_clip_vocabulary(vocabulary):
            raise UserError(
                f"{vocabulary.origin} is not a CLIP vocabulary, which ends with {' '.join(_MARKS)}. "
                "Give CLIP's own tokeniser."
            )
        return ClipPairs(vocabulary.vocab(), vocabulary.pairs())

    def encode(self, texts: Iterable[str], positions: int) -> list[list[int]]:
        """Return the ids of each text with its marks, cut to `positions` ids."""
        encodings = self._engine.encode_batch([_cleaned(text) for text in texts])
        return [[len(self) - 2, *encoding.ids[: positions - 2], len(self) - 1] for encoding in encodings]

    def standalone(self, positions: int) -> tokenizers.Tokenizer:
        """Return a tokeniser of the library that gives a model's whole input, padded to its positions.

        It makes the usual ones of ftfy's repairs. It leaves HTML entities, and text that was wrongly decoded.
        """
        from ftfy import chardata

        repairs = {chr(code): plain for code, plain in (chardata.LIGATURES | chardata.WIDTH_MAP).items()}
        steps: list[Any] = [normalizers.Replace(odd, plain) for odd, plain in repairs.items()]
        for quotes, plain in ((chardata.SINGLE_QUOTE_RE, "'"), (chardata.DOUBLE_QUOTE_RE, '"')):
            steps.append(normalizers.Replace(tokenizers.Regex(quotes.pattern), plain))
        steps.append(normalizers.Replace(tokenizers.Regex(_LAST_SIGMA), "\N{GREEK SMALL LETTER FINAL SIGMA}"))
        engine = tokenizers.Tokenizer.from_str(self._engine.to_str())
        engine.normalizer = normalizers.Sequence([*steps, normalizers.NFC(), normalizers.Lowercase()])
        start, end = ((self.vocab[number], number) for number in (len(self) - 2, len(self) - 1))
        engine.post_processor = tokenizers.processors.BertProcessing(end, start)
        engine.enable_truncation(positions)
        engine.enable_padding(pad_id=end[1], pad_token=end[0], length=positions)
        return engine

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text between the marks, with a space after each word and punctuation mark."""
        inner = itertools.takewhile(lambda number: number < len(self) - 2, itertools.islice(ids, 1, None))
        text = tokenizers.decoders.ByteLevel().decode([self.vocab[number] for number in inner])
        return text.replace(_WORD_END, " ").strip()

    def spellings(self) -> list[str]:
        """Return each piece's text, by id."""
        return [self.decode([0, number]) for number in range(len(self))]

    def require_readable(self, texts: Sequence[str], model: str) -> None:
        """Accept any texts, since the pieces are made of bytes."""

    @functools.cached_property
    def _engine(self) -> tokenizers.Tokenizer:
        ids = dict(zip(self.vocab, itertools.count()))
        return _with_words(tokenizers.models.BPE(ids, list(self.merges), end_of_word_suffix=_WORD_END))


def clip_pairs_from_merges(merges: Sequence[Sequence[str]], origin: object) -> ClipPairs:
    """Return the tokeniser that a list of merges implies.

    Its vocabulary is the bytes, the bytes at a word's end, what each merge makes, and the marks.
    """
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = (*symbols, *(symbol + _WORD_END for symbol in symbols), *map("".join, merges), *_MARKS)
    return ClipPairs(vocab, RawVocabulary(set(vocab), merges, origin).pairs())


def is_clip_vocabulary(vocabulary: RawVocabulary) -> bool:
    return vocabulary.vocab()[-2:] in (_MARKS, _OPEN_CLIP_MARKS)


def learn_clip_pairs(texts: Iterable[str], merges: int = 2000) -> ClipPairs:
    """Learn a vocabulary for training from scratch, which is the same whenever the texts are."""
    # The library numbers suffixed symbols in an order of chance, and breaks ties by number. So a word's last symbol
    # is learnt as a character of its own.
    offset = 0x1000
    splitter = _with_words(tokenizers.models.BPE()).pre_tokenizer
    words = (word for text in texts for word, _ in splitter.pre_tokenize_str(_cleaned(text)))
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=512 + merges, min_frequency=2, show_progress=False)
    engine.train_from_iterator((word[:-1] + chr(offset + ord(word[-1])) for word in words), trainer)

    def spelt(piece: str) -> str:
        return piece if ord(piece[-1]) < offset else piece[:-1] + chr(ord(piece[-1]) - offset) + _WORD_END

    learnt = ((spelt(first), spelt(second)) for first, second in json.loads(engine.to_str())["model"]["merges"])
    distinct: dict[str, tuple[str, str]] = {}
    for pair in learnt:
        distinct.setdefault("".join(pair), pair)
    return clip_pairs_from_merges(list(distinct.values()), "that was learnt")


def _read_openai_merges(path: Path) -> ClipPairs:
    try:
        lines = gzip.decompress(path.read_bytes()).decode().replace("\r", "").split("\n")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
    # The file has a header, and more merges than fit beside the 512 symbols and the marks.
    return clip_pairs_from_merges([line.split(" ") for line in lines[1 : CLIP_PIECES - 512 - 1] if line], path)


def _cleaned(text: str) -> str:
    import ftfy

    text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(text.encode(errors="replace").decode().split()).lower()


def _with_words(model: Any) -> tokenizers.Tokenizer:
    engine = tokenizers.Tokenizer(model)
    words = pre_tokenizers.Split(tokenizers.Regex(_WORD), "removed", invert=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return engine
