"""Whether a text encoder's vocabulary can hold a body of text, and which encoder's can.

The byte-level vocabularies of BART and CLIP hold every text, and need no such check.

A split is judged by a sample of its first 200,000 texts. A Chinese character counts as a word, and numbers, punctuation
and emoji do not. Loanwords such as "café" do not count as words that lose their accents.
"""

import collections
import enum
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from vlp_jax.console import log
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError, some
from vlp_jax.metrics.words import HAN

CHINESE = "google-bert/bert-base-chinese"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
TEXTS_TO_READ = 200_000  # of a split, for learning or checking a vocabulary
_SAMPLE = 10_000  # of those, evenly spaced
_VOCABULARY_SIZES = {CHINESE: 21_128, MULTILINGUAL: 119_547}
_MULTILINGUAL_SCRIPTS = (  # as the names of their letters begin in Unicode
    *("LATIN", "GREEK", "CYRILLIC", "ARMENIAN", "GEORGIAN", "HEBREW", "ARABIC", "THAI", "MYANMAR"),
    *("DEVANAGARI", "BENGALI", "GURMUKHI", "GUJARATI", "TAMIL", "TELUGU", "KANNADA", "MALAYALAM"),
    *("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "FULLWIDTH", "IDEOGRAPHIC"),
)
_MOST_STRIPPED = 0.01  # of a captioner's words may lose their accents
_STRAY_WORDS = 2  # So many are no sign of another language, however few the texts are.
_STRAY_QUERIES = 0.1  # of one call's texts may be unreadable
_ENGLISH_WORDS = frozenset({"the", "and", "of", "with", "is", "are", "on", "at", "to", "for", "from", "his", "while"})
_ENGLISH_PIECES = 1.15  # for each word, at most, in a text without those words
_MOST_FOREIGN = 0.3  # of English texts may look foreign
_ENGLISH_EITHER_WAY = re.compile(  # loanwords that are as right without their accents
    "(cafe|naive|facade|decor|resume|cliche|fiancee?|saute(ed)?|puree|entree|souffle|crepe|creme|brulee|jalapeno"
    "|pinata|pokemon|applique|ombre|macrame|lame|rose|pate)s?"
)


class TextPurpose(enum.Enum):
    """What texts are for. The value is the share of their words that may be unknown."""

    TRAINING = 0.05
    SCORING = 1 / 3  # A vocabulary that was learnt from few texts lacks some characters of any others.


class HasTexts(Protocol):
    """A data set of any kind that can list the texts of a split."""

    def texts(self, split: str, /) -> Iterable[str]: ...


def sampled_texts(data: HasTexts, split: str, most: int = _SAMPLE) -> list[str]:
    """Return evenly spaced texts of a split, or none if the data holds word pieces already or lacks the split."""
    try:
        texts = list(itertools.islice(data.texts(split), TEXTS_TO_READ))
    except UserError:  # A missing or damaged split is reported where it is opened for use.
        return []
    return texts[:: 1 + len(texts) // most]


def require_coverage(
    tokenizer: TextTokenizer,
    texts: Sequence[str],
    place: str,
    remedy: Callable[[str], str],
    purpose: TextPurpose,
    *,
    writes: bool = False,
) -> None:
    """Refuse texts that the vocabulary cannot hold. A model that `writes` text also needs its accents.

    `remedy` makes a sentence of the name of an encoder that can hold them, or of "" if a vocabulary must be learnt.
    """
    if fault := coverage_fault(tokenizer, texts, purpose, writes=writes):
        encoder = encoder_for(tokenizer, texts)
        raise UserError(f"The model's vocabulary cannot hold the texts in {place}: {fault}. {remedy(encoder)}")


def train_from(encoder: str, flags: str) -> str:
    """Return the remedy for a recipe whose `flags` start it from `encoder`."""
    start = "from an encoder that can" if encoder else "from scratch, with a vocabulary that is learnt from them"
    return f"Train {start}: {flags}"


def coverage_fault(
    tokenizer: TextTokenizer, texts: Sequence[str], purpose: TextPurpose, *, writes: bool = False
) -> str | None:
    """Say what the vocabulary would lose of these texts, or return None if that is no more than a stray word."""
    counts = _word_counts(tokenizer, texts)
    unknown = _unknown_words(tokenizer, counts)
    if unknown.total() > max(_STRAY_WORDS, purpose.value * counts.total()):
        examples = ", ".join(word[:20] for word, _ in unknown.most_common(3))
        return f"it does not know {unknown.total() / counts.total():.0%} of their words, such as {examples}"
    return _accent_fault(tokenizer, counts) if writes else None


def _accent_fault(tokenizer: TextTokenizer, counts: collections.Counter[str]) -> str | None:
    """Say which words would be written without their accents, or return None if few would."""
    written = {word: unicodedata.normalize("NFC", "".join(tokenizer.words(word))) for word in counts}
    stripped: collections.Counter[str] = collections.Counter()
    for word, count in counts.items():
        if _marks(written[word]) < _marks(word) and not _ENGLISH_EITHER_WAY.fullmatch(written[word]):
            stripped[word] = count
    if stripped.total() > max(_STRAY_WORDS, _MOST_STRIPPED * counts.total()):
        examples = ", ".join(f"{word[:20]} as {written[word][:20]}" for word, _ in stripped.most_common(2))
        return f"it strips the accents of {stripped.total() / counts.total():.0%} of their words, and writes {examples}"
    return None


def _marks(word: str) -> int:
    """Count a word's accents and other combining marks."""
    return sum(unicodedata.category(char).startswith("M") for char in unicodedata.normalize("NFD", word))


def language_fault(english: TextTokenizer, texts: Sequence[str]) -> str | None:
    """Say why texts do not look English, though an English vocabulary may spell them, or return None if they do.

    Such a text has none of the commonest English words, and the vocabulary cuts its own into fragments.
    """
    by_text = [[word.lower() for word in english.words(text) if word.isalpha()] for text in texts]
    distinct = list({word for words in by_text for word in words})
    pieces = dict(zip(distinct, map(len, english.encoder()(distinct)), strict=True))
    foreign = [
        text
        for text, words in zip(texts, by_text, strict=True)
        if _ENGLISH_WORDS.isdisjoint(words) and sum(pieces[word] for word in words) > _ENGLISH_PIECES * len(words)
    ]
    if len(foreign) > _MOST_FOREIGN * len(texts):
        return f"{len(foreign) / len(texts):.0%} of them do not look English, such as {foreign[0][:40]!r}"
    return None


def encoder_for(tokenizer: TextTokenizer, texts: Sequence[str]) -> str:
    """Name a pretrained encoder for the texts' script, other than this vocabulary's own, or "" if there is none."""
    counts = _word_counts(tokenizer, texts)
    chinese = sum(count for word, count in counts.items() if re.match(f"[{HAN}]", word))
    covered = sum(count for word, count in counts.items() if _script_of(word).startswith(_MULTILINGUAL_SCRIPTS))
    for encoder, count in ((CHINESE, chinese), (MULTILINGUAL, covered)):
        if count >= 0.97 * counts.total() and len(tokenizer) != _VOCABULARY_SIZES[encoder]:
            return encoder
    return ""


def require_readable(
    tokenizer: TextTokenizer, texts: Sequence[str], pieces: Sequence[Sequence[int]], model: str
) -> None:
    """Refuse a caller's texts of which the model knows under half the words. A stray one among many is only named."""
    unknown = tokenizer.unk_id
    unreadable = [
        text
        for text, ids in zip(texts, pieces, strict=True)
        if unknown in ids and (set(ids) == {unknown} or _is_mostly_unknown(tokenizer, text))
    ]
    if not unreadable:
        return
    fault = f"{model} cannot read {some([repr(text[:40]) for text in dict.fromkeys(unreadable)], 3)}"
    if len(unreadable) <= _STRAY_QUERIES * len(texts):
        log.warning(f"{fault}, so the results for that text mean nothing.")
        return
    encoder = encoder_for(tokenizer, unreadable) if _word_counts(tokenizer, unreadable) else ""
    start = f", starting from {encoder}" if encoder else ""
    raise UserError(
        f"{fault}: its vocabulary lacks most of the words. "
        f"Write in the language of its training data, or train a model on such text{start}."
    )


def _is_mostly_unknown(tokenizer: TextTokenizer, text: str) -> bool:
    counts = _word_counts(tokenizer, [text])
    return 2 * _unknown_words(tokenizer, counts).total() > counts.total()


def _word_counts(tokenizer: TextTokenizer, texts: Iterable[str]) -> collections.Counter[str]:
    """Count the words, with their accents. Numbers, punctuation and emoji are not words."""
    words = (word for text in texts for word in tokenizer.words(text, keep_accents=True))
    return collections.Counter(word for word in words if any(map(str.isalpha, word)))


def _unknown_words(tokenizer: TextTokenizer, counts: collections.Counter[str]) -> collections.Counter[str]:
    encoded = zip(counts, tokenizer.encoder()(list(counts)), strict=True)
    return collections.Counter({word: counts[word] for word, ids in encoded if tokenizer.unk_id in ids})


def _script_of(word: str) -> str:
    """Return the Unicode name of a word's first letter, which begins with its script."""
    return unicodedata.name(next(filter(str.isalpha, word)), "")
