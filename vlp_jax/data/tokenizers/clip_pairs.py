"""CLIP's byte-level BPE tokeniser."""

import functools
import gzip
import html
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import ftfy
import tokenizers
from tokenizers import pre_tokenizers

from vlp_jax.data.tokenizers.byte_pairs import Listed, PairVocabulary, read_listed
from vlp_jax.errors import UserError

CLIP_PIECES, OPENAI_MERGES = 49408, "bpe_simple_vocab_16e6.txt.gz"
_WORD_END = "</w>"
_MARKS = ("<|startoftext|>", "<|endoftext|>")
_OPEN_CLIP_MARKS = ("<start_of_text>", "<end_of_text>")
_WORD = r"(?i)'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class ClipPairs(PairVocabulary):
    """The last two pieces mark a text's start and end. Their names in a text stay text."""

    def encode(self, texts: Iterable[str], positions: int) -> list[list[int]]:
        """Each text with its marks, cut to `positions` ids."""
        encodings = self._engine.encode_batch([_cleaned(text) for text in texts])
        return [[len(self) - 2, *encoding.ids[: positions - 2], len(self) - 1] for encoding in encodings]

    def decode(self, ids: Iterable[int]) -> str:
        """What lies between the marks, with a space after each word and punctuation mark."""
        inner = itertools.takewhile(lambda number: number < len(self) - 2, itertools.islice(ids, 1, None))
        text = tokenizers.decoders.ByteLevel().decode([self.vocab[number] for number in inner])
        return text.replace(_WORD_END, " ").strip()

    @functools.cached_property
    def _engine(self) -> tokenizers.Tokenizer:
        ids = dict(zip(self.vocab, itertools.count()))
        return _with_words(tokenizers.models.BPE(ids, list(self.merges), end_of_word_suffix=_WORD_END))


def of_merges(merges: Sequence[Sequence[str]], origin: object) -> ClipPairs:
    """The merges decide the vocabulary: the bytes, the bytes at a word's end, what each merge makes, the marks."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocab = (*symbols, *(symbol + _WORD_END for symbol in symbols), *map("".join, merges), *_MARKS)
    return ClipPairs(vocab, Listed(set(vocab), merges, origin).pairs())


def read_clip_pairs(find: Callable[[str], Path | None]) -> ClipPairs | None:
    """The tokeniser among a model's files, in Hugging Face's form or in OpenAI's, or None if there is none."""
    if listed := read_listed(find):
        if not is_clips(listed):
            raise UserError(
                f"{listed.origin} is not a CLIP vocabulary, which ends with {' '.join(_MARKS)}. "
                "Give CLIP's own tokeniser."
            )
        return ClipPairs(listed.vocab(), listed.pairs())
    if not (path := find(OPENAI_MERGES)):
        return None
    try:
        lines = gzip.decompress(path.read_bytes()).decode().replace("\r", "").split("\n")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from error
    return of_merges([line.split(" ") for line in lines[1 : CLIP_PIECES - 512 - 1] if line], path)


def is_clips(listed: Listed) -> bool:
    return listed.vocab()[-2:] in (_MARKS, _OPEN_CLIP_MARKS)


def learn_clip_pairs(texts: Iterable[str], merges: int = 2000) -> ClipPairs:
    """A vocabulary for training from scratch, which is the same whenever the texts are."""
    # The library numbers suffixed symbols in an order of chance, and breaks ties by number. So a word's last symbol
    # is learnt as a character of its own.
    splitter, offset = _with_words(tokenizers.models.BPE()).pre_tokenizer, 0x1000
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
    return of_merges(list(distinct.values()), "that was learnt")


def _cleaned(text: str) -> str:
    text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(text.encode(errors="replace").decode().split()).lower()


def _with_words(model: Any) -> tokenizers.Tokenizer:
    engine, words = tokenizers.Tokenizer(model), pre_tokenizers.Split(tokenizers.Regex(_WORD), "removed", invert=True)
    engine.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return engine
