"""The tokenisers of SigLIP and SigLIP 2, which `tokenizers` runs from their tokenizer.json."""

import dataclasses
import functools
import hashlib
import itertools
import json
import string
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.tokenizers.excerpts import Excerpts
from vlp_jax.errors import UserError, first_line, some
from vlp_jax.hub import Finder

_FILE, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_PROCESSOR = "SiglipProcessor"
_OUR_CLASS = "PreTrainedTokenizerFast"  # With it, `transformers` takes a tokenizer.json as it is.
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # It stands for a space in a piece.
_SAMPLE, _STRAY = 2000, 0.05  # So many texts are checked for their script, and this share of them may fail.
_LARGE_FILE = 4 << 20  # bytes. A smaller definition loads quickly enough as a whole.
_LONGEST_QUERY = 1000  # characters. An excerpt takes longer to find as the text grows.
_PUNCTUATION = "[" + "".join(f"\\{mark}" for mark in string.punctuation) + "]"


@dataclasses.dataclass(frozen=True)
class SiglipTokenizer:
    """SigLIP's tokeniser. It lower-cases, as both models' training did. A literal "<eos>" in a text stays text.

    A large one encodes its first query with an excerpt, so that a process which has no other never loads the whole.
    """

    FILES = _FILE
    SOURCES = "a SigLIP tokeniser's folder or hub name"

    definition: bytes = dataclasses.field(repr=False)  # The contents of tokenizer.json.
    origin: str = dataclasses.field(compare=False)  # That file, for messages.
    pad_token: str
    lowercase: bool  # Whether to lower-case before the definition's own steps.
    strip_punctuation: bool  # Likewise. The first SigLIP's tokenizer.json keeps three marks that its model never saw.

    @staticmethod
    def is_among(find: Finder) -> bool:
        """Say whether a model's tokeniser files are SigLIP's."""
        path = find(_CONFIG)
        return path is not None and files.read_json_object(path).get("processor_class") == _PROCESSOR

    @staticmethod
    def read(find: Finder) -> "SiglipTokenizer | None":
        """Read the tokeniser among a model's files, or return None if there is none."""
        path, config_path = find(_FILE), find(_CONFIG)
        if path is None:
            return None
        config = files.read_json_object(config_path) if config_path else {}
        kind = str(config.get("tokenizer_class"))
        is_first_siglip = kind.startswith("SiglipTokenizer")
        pad_token = config.get("pad_token") or ("</s>" if is_first_siglip else "<pad>")
        return SiglipTokenizer(
            definition=path.read_bytes(),
            origin=str(path),
            pad_token=pad_token["content"] if isinstance(pad_token, dict) else pad_token,
            lowercase=not config.get("normalised_by_vlp_jax"),
            strip_punctuation=is_first_siglip,
        )

    def __len__(self) -> int:
        return self._excerpts.vocab_size if self._excerpts else self._engine.get_vocab_size()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached engine out of a pickle."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A checksum of all that decides how a text is encoded. Saving and reading the tokeniser keeps it."""
        return hashlib.sha256((self.pad_token + self._engine.to_str()).encode()).hexdigest()

    @functools.cached_property
    def pad_id(self) -> int:
        """The id that fills a text up to the model's length. The model reads it, so no other will do."""
        known = (excerpt.token_to_id(self.pad_token) for excerpt in self._first_query.values())
        number = next(known, None)
        if number is None:
            number = self._engine.token_to_id(self.pad_token)
        if number is None:
            raise UserError(f"{self.origin} lacks the padding token {self.pad_token}. Give {self.SOURCES}.")
        return number

    def encode(self, texts: Iterable[str], positions: int) -> list[list[int]]:
        """Return the ids of each text with its end mark, cut to `positions` ids."""
        texts = [text.encode(errors="replace").decode() for text in texts]
        encodings = self._engine_for(texts).encode_batch_fast(texts)
        return [encoding.ids[:-1][: positions - 1] + encoding.ids[-1:] for encoding in encodings]

    def standalone(self, positions: int) -> tokenizers.Tokenizer:
        """Return a tokeniser of the library that gives a model's whole input, padded to its positions."""
        engine = tokenizers.Tokenizer.from_str(self._engine.to_str())
        engine.enable_truncation(positions)
        engine.enable_padding(pad_id=self.pad_id, pad_token=self.pad_token, length=positions)
        return engine

    def spellings(self) -> list[str]:
        """Return each piece's text, by id."""
        return [(self._engine.id_to_token(number) or "").strip(_SPACE) for number in range(len(self))]

    def require_readable(self, texts: Sequence[str], model: str) -> None:
        """Refuse texts in a script that the vocabulary lacks, as the first SigLIP's does all but the Latin one.

        A stray one among many is only named.
        """
        sample = texts[:: 1 + len(texts) // _SAMPLE]
        unreadable = []
        for text in itertools.filterfalse(str.isascii, sample):
            text = text.encode(errors="replace").decode()
            engine = self._engine_for([text])
            encoding, unknown = engine.encode(text), engine.token_to_id("<unk>")
            spans = (span for number, span in zip(encoding.ids, encoding.offsets, strict=True) if number == unknown)
            lost = sum(char.isalpha() and not char.isascii() for start, end in spans for char in text[start:end])
            if 2 * lost > sum(map(str.isalpha, text)):
                unreadable.append(repr(text[:40]))
        if not unreadable:
            return
        fault = f"{model} cannot read {some(list(dict.fromkeys(unreadable)), 3)}"
        if len(unreadable) > _STRAY * len(sample):
            raise UserError(
                f"{fault}: its vocabulary lacks most of the letters. Choose SigLIP 2, which is multilingual."
            )
        log.warning(f"{fault}, so the results for that text mean nothing.")

    def save(self, folder: Path) -> None:
        """Write files with which `transformers` gives the same ids, lower-casing included."""
        files.write_text(folder / _FILE, self._engine.to_str())
        config = {
            "tokenizer_class": _OUR_CLASS,
            "processor_class": _PROCESSOR,
            "pad_token": self.pad_token,
            "model_input_names": ["input_ids"],
            "model_max_length": 64,
            "split_special_tokens": True,
            "normalised_by_vlp_jax": True,
        }
        files.write_json(folder / _CONFIG, config)

    def _engine_for(self, texts: Sequence[str]) -> tokenizers.Tokenizer:
        """Return the excerpt for `texts` if they are the first query, and otherwise the whole tokeniser."""
        is_query = len(texts) == 1 and len(texts[0]) <= _LONGEST_QUERY
        if not is_query or "_engine" in vars(self) or not self._excerpts or not self._excerpts.exist:
            return self._engine
        if not self._first_query:
            self._first_query[texts[0]] = self._excerpts.engine_for(texts[0])
        return self._first_query.get(texts[0]) or self._engine

    @functools.cached_property
    def _first_query(self) -> dict[str, tokenizers.Tokenizer]:
        """The first query with its excerpt, once there has been one."""
        return {}

    @functools.cached_property
    def _excerpts(self) -> Excerpts | None:
        if len(self.definition) < _LARGE_FILE:
            return None
        checksum = hashlib.sha256(self.definition).hexdigest()
        try:
            return Excerpts((checksum, self.lowercase, self.strip_punctuation), lambda: self._engine)
        except (OSError, UserError):  # The cache is read-only or damaged, and would only have saved time.
            return None

    @functools.cached_property
    def _engine(self) -> tokenizers.Tokenizer:
        try:
            engine = tokenizers.Tokenizer.from_str(self.definition.decode(json.detect_encoding(self.definition)))
        except Exception as error:  # The library raises the bare class.
            raise UserError(f"{self.origin} is damaged ({first_line(error)}). Copy or download it again.") from error
        steps: list[Any] = [normalizers.Lowercase()] if self.lowercase else []
        if self.strip_punctuation:
            steps.append(normalizers.Replace(tokenizers.Regex(_PUNCTUATION), ""))
        if steps:
            engine.normalizer = normalizers.Sequence([*steps, engine.normalizer] if engine.normalizer else steps)
        engine.no_padding()
        engine.no_truncation()
        engine.encode_special_tokens = True
        return engine
