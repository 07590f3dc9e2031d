"""What the tokenisers of BERT and its relatives have in common."""

import abc
import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import pydantic
import tokenizers

from vlp_jax.data.tokenizers.spacing import Spacing
from vlp_jax.data.tokenizers.spelling import Spelling
from vlp_jax.errors import UserError

OPTIONS_FILE = "tokenizer_config.json"


class SpecialPieces(NamedTuple):
    """The pieces that stand for no text. The defaults are BERT's."""

    pad: str = "[PAD]"
    unk: str = "[UNK]"
    cls: str = "[CLS]"
    sep: str = "[SEP]"
    mask: str = "[MASK]"


class TextTokenizer(abc.ABC):
    """The tokeniser of a text encoder. Code calls its special pieces by BERT's names, whatever they are spelt like."""

    __dataclass_fields__: ClassVar[dict[str, Any]]  # Each subclass is a frozen dataclass.
    vocab: tuple[str, ...]
    specials: SpecialPieces
    spacing: Spacing | None  # A captioner learns these two from its training captions.
    spelling: Spelling | None

    FILES = "vocab.txt or tokenizer.json"
    SOURCES = "a text encoder's tokeniser: its file, folder or hub name"

    def __len__(self) -> int:
        return len(self.vocab)

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        return {piece: number for number, piece in enumerate(self.vocab)}

    @property
    def pad_id(self) -> int:
        return self.ids[self.specials.pad]

    @property
    def unk_id(self) -> int:
        return self.ids[self.specials.unk]

    @property
    def cls_id(self) -> int:
        return self.ids[self.specials.cls]

    @property
    def sep_id(self) -> int:
        return self.ids[self.specials.sep]

    @property
    def mask_id(self) -> int:
        return self.ids[self.specials.mask]

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.ids[piece] for piece in self.specials)

    @property
    @abc.abstractmethod
    def ordinary_ids(self) -> range:
        """The ids of a random replacement, none of which is special."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A checksum of all that decides how a text is encoded."""

    def piece_text(self, number: int) -> str:
        """Return a piece as people can read it, without any sign for the space before it."""
        return self.vocab[number]

    def suited_to(self, texts: Iterable[str]) -> Self:
        """Return the tokeniser with any limit of its own raised as these texts need."""
        return self

    @abc.abstractmethod
    def words(self, text: str, *, keep_accents: bool = False) -> list[str]:
        """Return a text's normalised words, punctuation marks and Chinese characters."""

    @abc.abstractmethod
    def encoder(self) -> Callable[[Sequence[str]], list[list[int]]]:
        """Return a function from texts to ids, without [CLS] or [SEP]. A literal "[MASK]" in a text stays text."""

    @abc.abstractmethod
    def unmarked_engine(self) -> tokenizers.Tokenizer:
        """Return a new tokeniser of the library that cuts texts as `encoder` does."""

    def standalone(self, positions: int) -> tokenizers.Tokenizer:
        """Return a tokeniser of the library that gives a model's whole input, padded to a batch's longest text."""
        engine = self.unmarked_engine()
        marks = (self.specials.sep, self.sep_id), (self.specials.cls, self.cls_id)
        engine.post_processor = tokenizers.processors.BertProcessing(*marks)
        engine.enable_truncation(positions)
        engine.enable_padding(pad_id=self.pad_id, pad_token=self.specials.pad)
        return engine

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return readable text, though not always the original."""

    @abc.abstractmethod
    def trimmed(self, needed: Collection[int]) -> tuple["TextTokenizer", list[int]]:
        """Return a smaller tokeniser, and the former ids of its pieces.

        A text whose pieces are all `needed` is cut as before. Other words are spelt from single characters.
        """

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Write the tokeniser's files, which `transformers` reads too."""

    def _with_characters(self, needed: Collection[int]) -> set[int]:
        """Add to some ids the special ones, and those of ASCII and of their own pieces' characters."""
        kept = {*needed, *self.special_ids}
        characters = {*map(chr, range(128)), *"".join(self.vocab[number] for number in kept)}
        return kept | {number for number, piece in enumerate(self.vocab) if piece.removeprefix("##") in characters}

    def _writing_options(self) -> dict[str, Any]:
        """Return what `read_writing` reads."""
        options = {"spacing": self.spacing, "spelling": dataclasses.asdict(self.spelling) if self.spelling else None}
        return {name: value for name, value in options.items() if value is not None}


def read_writing(options: Mapping[str, Any], path: Path | None) -> dict[str, Any]:
    """Return a tokeniser's `spacing` and `spelling`, from the options in its tokenizer_config.json."""
    spacing, spelling = options.get("spacing"), options.get("spelling")
    if not isinstance(spacing, dict | None):
        raise UserError(f"{path}: spacing is damaged. Restore the file from a copy.")
    if spelling is not None:
        try:
            spelling = pydantic.TypeAdapter(Spelling).validate_python(spelling)
        except pydantic.ValidationError as error:
            raise UserError(f"{path}: spelling is damaged. Restore the file from a copy.") from error
    return {"spacing": spacing, "spelling": spelling}


def split_words(text: str, *, lowercase: bool = False, strip_accents: bool | None = False) -> list[str]:
    """Split a text into words, punctuation marks and Chinese characters, as BERT does."""
    cleaned = bert_normalizer(lowercase, strip_accents).normalize_str(unicodedata.normalize("NFC", text))
    return [word for word, _ in tokenizers.pre_tokenizers.BertPreTokenizer().pre_tokenize_str(cleaned)]


@functools.cache
def bert_normalizer(lowercase: bool, strip_accents: bool | None) -> tokenizers.normalizers.Normalizer:
    return tokenizers.normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
