"""Any tokenizer.json, such as RoBERTa's or XLM-R's, which the `tokenizers` library runs as it is."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from vlp_jax import files
from vlp_jax.data.tokenizers.base import OPTIONS_FILE, SpecialPieces, TextTokenizer, read_writing, split_words
from vlp_jax.data.tokenizers.spacing import Spacing, join_word_pieces
from vlp_jax.data.tokenizers.spelling import Spelling
from vlp_jax.errors import UserError, first_line
from vlp_jax.hub import Finder

JSON_FILE = "tokenizer.json"
_SPECIALS_FILE = "special_tokens_map.json"
_OUR_MARK = "vlp_jax_text_encoder"  # In tokenizer_config.json. RoBERTa's files would otherwise pass for BART's.
_ROBERTAS = SpecialPieces("<pad>", "<unk>", "<s>", "</s>", "<mask>")
_SPLIT_VOWELS = {"\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3"}  # SentencePiece splits Thai's and Lao's "am".
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


@dataclasses.dataclass(frozen=True)
class JsonTokenizer(TextTokenizer):
    """The tokeniser that a tokenizer.json defines. The file's own padding and truncation are not applied."""

    definition: str = dataclasses.field(repr=False)  # The file's contents.
    vocab: tuple[str, ...] = dataclasses.field(repr=False, compare=False)
    specials: SpecialPieces
    reserved: frozenset[int] = dataclasses.field(repr=False, compare=False)  # The ids of all its special tokens.
    spacing: Spacing | None = dataclasses.field(default=None, repr=False, compare=False)
    spelling: Spelling | None = dataclasses.field(default=None, repr=False, compare=False)

    @staticmethod
    def is_saved_among(find: Finder) -> bool:
        """Say whether `save` wrote a model's tokeniser files."""
        path = find(OPTIONS_FILE)
        return path is not None and _OUR_MARK in files.read_json_object(path)

    @staticmethod
    def of(definition: str, origin: object, find: Finder) -> "JsonTokenizer":
        """Return the tokeniser with this definition, which is from the file `origin`, and the options beside it."""
        options_path = find(OPTIONS_FILE)
        options = files.read_json_object(options_path) if options_path else {}
        if "mask_token" not in options and (path := find(_SPECIALS_FILE)):
            options = files.read_json_object(path) | options
        try:
            engine = _build_engine(definition)
        except Exception as error:  # The library raises the bare class.
            raise UserError(f"{origin} is damaged ({first_line(error)}). Copy or download it again.") from error
        tokenizer = _with_specials(definition, _special_pieces(engine, options, origin))
        return dataclasses.replace(tokenizer, **read_writing(options, options_path))

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached engine out of a pickle."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _engine(self) -> tokenizers.Tokenizer:
        return _build_engine(self.definition)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return self.reserved | {self.ids[piece] for piece in self.specials}

    @functools.cached_property
    def ordinary_ids(self) -> range:
        """The ids of a random replacement: the longest run without a special one."""
        bounds = [-1, *sorted(self.special_ids), len(self)]
        return max((range(low + 1, high) for low, high in itertools.pairwise(bounds)), key=len)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256((repr(tuple(self.specials)) + self.definition).encode()).hexdigest()

    def piece_text(self, number: int) -> str:
        decoder = self._engine.decoder
        text = decoder.decode([self.vocab[number]]).strip() if decoder else self.vocab[number]
        return self.vocab[number] if "\N{REPLACEMENT CHARACTER}" in text else text

    def words(self, text: str, *, keep_accents: bool = False) -> list[str]:
        normalizer = self._engine.normalizer
        return split_words(normalizer.normalize_str(text) if normalizer and not keep_accents else text)

    def encoder(self) -> Callable[[Sequence[str]], list[list[int]]]:
        engine = self._engine

        def encode(texts: Sequence[str]) -> list[list[int]]:
            texts = [text.encode(errors="replace").decode() for text in texts]
            return [encoding.ids for encoding in engine.encode_batch_fast(texts, add_special_tokens=False)]

        return encode

    def unmarked_engine(self) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_str(self._engine.to_str())
        own_splitting = tokenizers.Tokenizer.from_str(self.definition).pre_tokenizer
        if isinstance(own_splitting, pre_tokenizers.ByteLevel):  # It needs no further cut, and release 1.0 takes none.
            engine.pre_tokenizer = own_splitting
        return engine

    def decode(self, ids: Iterable[int]) -> str:
        engine = self._engine
        if isinstance(engine.model, tokenizers.models.WordPiece) and engine.model.continuing_subword_prefix == "##":
            return join_word_pieces([self.vocab[number] for number in ids], self.spacing)
        text = engine.decode(list(map(int, ids)), skip_special_tokens=False).strip()
        for parts, vowel in _SPLIT_VOWELS.items():
            text = text.replace(parts, vowel)
        return unicodedata.normalize("NFC", text)

    def trimmed(self, needed: Collection[int]) -> tuple["JsonTokenizer", list[int]]:
        content = json.loads(self.definition)
        model = content["model"]
        kept = {self.vocab[number] for number in self._with_characters(needed)}
        kept |= {token["content"] for token in content["added_tokens"]}
        kept |= set(filter(_BYTE_PIECE.fullmatch, self.vocab))
        if "merges" in model:
            kept |= self.ids.keys() & pre_tokenizers.ByteLevel.alphabet()
            model["merges"] = _merges_towards(kept, model)
        former_ids = sorted(self.ids[piece] for piece in kept)
        ids = {self.vocab[former]: number for number, former in enumerate(former_ids)}

        if isinstance(model["vocab"], list):  # A Unigram model lists pieces with their scores.
            model["vocab"] = [entry for entry in model["vocab"] if entry[0] in ids]
            if model.get("unk_id") is not None:
                model["unk_id"] = ids[self.vocab[model["unk_id"]]]
        else:
            model["vocab"] = {piece: number for piece, number in ids.items() if piece in model["vocab"]}
        for token in content["added_tokens"]:
            token["id"] = ids[token["content"]]
        marks = {role: [piece, ids[piece]] for role, piece in (("cls", self.specials.cls), ("sep", self.specials.sep))}
        content |= {"post_processor": {"type": "BertProcessing"} | marks, "padding": None}
        smaller = _with_specials(json.dumps(content, ensure_ascii=False), self.specials)
        return dataclasses.replace(smaller, spacing=self.spacing, spelling=self.spelling), former_ids

    def save(self, folder: Path) -> None:
        """Write files with which `transformers` gives the same ids."""
        files.write_text(folder / JSON_FILE, self.definition)
        options = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # With it, `transformers` takes the file as it is.
            "model_input_names": ["input_ids", "attention_mask"],
            _OUR_MARK: True,
        }
        specials = {f"{role}_token": piece for role, piece in self.specials._asdict().items()}
        files.write_json(folder / OPTIONS_FILE, options | specials | self._writing_options())


def roberta_definition(ids: Mapping[str, int], merges: Sequence[tuple[str, str]]) -> str:
    """Return the tokenizer.json that RoBERTa's older vocab.json and merges.txt stand for."""
    engine = tokenizers.Tokenizer(tokenizers.models.BPE(dict(ids), list(merges)))
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = tokenizers.decoders.ByteLevel()
    engine.add_special_tokens([piece for piece in _ROBERTAS if piece in ids])
    if _ROBERTAS.cls in ids and _ROBERTAS.sep in ids:
        sep, cls = ((piece, ids[piece]) for piece in (_ROBERTAS.sep, _ROBERTAS.cls))
        engine.post_processor = tokenizers.processors.RobertaProcessing(sep, cls, add_prefix_space=False)
    return engine.to_str()


@functools.lru_cache(maxsize=2)  # XLM-R's takes a second to build, and a run makes several copies of its tokeniser.
def _build_engine(definition: str) -> tokenizers.Tokenizer:
    """Return the library's tokeniser, for which a special token in a text is text."""
    engine = tokenizers.Tokenizer.from_str(definition)
    engine.no_padding()
    engine.no_truncation()
    if isinstance(engine.model, tokenizers.models.BPE):
        engine.model.dropout = None  # The same text must always give the same pieces.
    engine.encode_special_tokens = True
    # That is not enough for a Unigram model, which has "<mask>" as a piece too. So its first character is cut off.
    marked = {token.content for token in engine.get_added_tokens_decoder().values() if token.special}
    marked |= {piece for piece in (*_ROBERTAS, *SpecialPieces()) if engine.token_to_id(piece) is not None}
    if starts := [f"{re.escape(piece[0])}(?={re.escape(piece[1:])})" for piece in sorted(marked) if len(piece) > 1]:
        cut = pre_tokenizers.Split(tokenizers.Regex("|".join(starts)), "isolated")
        engine.pre_tokenizer = pre_tokenizers.Sequence([engine.pre_tokenizer, cut] if engine.pre_tokenizer else [cut])
    return engine


def _with_specials(definition: str, specials: SpecialPieces) -> JsonTokenizer:
    engine = _build_engine(definition)
    pieces = {number: piece for piece, number in engine.get_vocab().items()}
    vocab = tuple(pieces.get(number, f"[unused{number}]") for number in range(max(pieces) + 1))
    reserved = frozenset(number for number, token in engine.get_added_tokens_decoder().items() if token.special)
    return JsonTokenizer(definition, vocab, specials, reserved)


def _special_pieces(engine: tokenizers.Tokenizer, options: Mapping[str, Any], origin: object) -> SpecialPieces:
    """Find the special pieces: those that the file puts around a text, or the options name, or else the usual ones."""
    around = engine.encode("").tokens
    found = dict(zip(("cls", "sep"), around, strict=True)) if len(around) == 2 else {}
    for role, berts, robertas in zip(SpecialPieces._fields, SpecialPieces(), _ROBERTAS, strict=True):
        named = options.get(f"{role}_token")
        named = named.get("content") if isinstance(named, dict) else named
        candidates = [found.get(role), named, getattr(engine.model, f"{role}_token", None), robertas, berts]
        if role == "unk":
            candidates.append(found["pad"])  # A vocabulary of bytes needs none.
        known = [piece for piece in candidates if isinstance(piece, str) and engine.token_to_id(piece) is not None]
        if not known:
            raise UserError(
                f"{origin} has no {role} token, such as {berts} or {robertas}. "
                f"Name it as {role}_token in {OPTIONS_FILE}, or give the tokeniser of a text encoder."
            )
        found[role] = known[0]
    return SpecialPieces(**found)


def _merges_towards(kept: set[str], model: Mapping[str, Any]) -> list[Any]:
    """Return the merges of a BPE model that build the `kept` pieces, and add the pieces on the way to those."""
    prefix = model.get("continuing_subword_prefix") or ""
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    results = [first + second.removeprefix(prefix) for first, second in pairs]
    while parts := {part for pair, made in zip(pairs, results, strict=True) if made in kept for part in pair} - kept:
        kept |= parts
    return [merge for merge, made in zip(model["merges"], results, strict=True) if made in kept]
