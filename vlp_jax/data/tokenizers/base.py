"""What the tokenisers of BERT and its relatives have in common."""

import abc
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from vlp_jax.hub import Finder


class SpecialPieces(NamedTuple):
    """The pieces that stand for no text. The defaults are BERT's."""

    pad: str = "[PAD]"
    unk: str = "[UNK]"
    cls: str = "[CLS]"
    sep: str = "[SEP]"
    mask: str = "[MASK]"


class TextTokenizer(abc.ABC):
    """The tokeniser of a text encoder. Code calls its special pieces by BERT's names, whatever they are spelt like."""

    vocab: tuple[str, ...]
    specials = SpecialPieces()

    FILES = "vocab.txt or tokenizer.json"
    SOURCES = "a text encoder's tokeniser: its file, folder or hub name"

    @staticmethod
    def read(find: Finder) -> "TextTokenizer | None":
        """Read the tokeniser among a model's files, or return None if there is none."""
        from vlp_jax.data.tokenizers.wordpiece import WordPiece

        return WordPiece.read(find)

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

    @abc.abstractmethod
    def encoder(self) -> Callable[[Sequence[str]], list[list[int]]]:
        """Return a function from texts to ids, without [CLS] or [SEP]. A literal "[MASK]" in a text stays text."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return readable text, though not always the original."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Write the files that `read` reads."""
