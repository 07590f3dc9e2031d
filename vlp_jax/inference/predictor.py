"""The predictor contract: a trained model in use, with its options, its results, and how they print.

`vlp_jax.load` and `vlp-jax predict` know a system only by the predictors that its `System` lists. A small one:

    TIMES = Flag("--times", "how often to say it", int, "N")

    class Parrot(Predictor):
        families = (PARROT,)
        title = "a parrot model"
        flags = (TEXT, TIMES)

        def predict_rows(self, request):
            for text in request[TEXT]:
                yield {"text": text, "answer": text * (request[TIMES] or 1)}
"""

import abc
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import numpy as np
import pydantic

from vlp_jax.data.formats.entries import MAX_CAPTION_CHARACTERS
from vlp_jax.data.formats.reading import read_sentences
from vlp_jax.errors import UserError, closest
from vlp_jax.iterators import batched
from vlp_jax.train.distributed.mesh import cache_compilations
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.weights.family import ModelFamily, family_named
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.sizes import warn_of_assumed_heads

ResultRow = dict[str, Any]  # One object of `predict --json`.
_Input = TypeVar("_Input")
_Options = TypeVar("_Options", bound=pydantic.BaseModel)


@dataclasses.dataclass(frozen=True)
class Flag:
    """An option of `vlp-jax predict`. Several predictors may declare the same one, each with its own help."""

    name: str  # with its dashes, as in "--num-beams"
    help: str = dataclasses.field(compare=False)
    type: Callable[[str], Any] = str  # `bool` makes it a switch, which takes no value.
    metavar: str | None = dataclasses.field(default=None, compare=False)
    repeated: bool = False

    @property
    def keyword(self) -> str:
        """The name as a Python argument, as in "num_beams"."""
        return self.name.removeprefix("--").replace("-", "_")


# The flags that many predictors take.
SPLIT = Flag("--split", "only this split of a data set", repeated=True)
TEXT = Flag("--text", "a sentence, post or idiom", repeated=True)
TEXT_FILE = Flag("--texts", "further ones: one on each line, or a table", Path, "FILE")
ENCODING = Flag("--encoding", "of a file of those, such as gbk, if it is not Unicode", metavar="NAME")
TEXT_FLAGS = (TEXT, TEXT_FILE, ENCODING)


class Progress:
    """How far a command has come through its inputs. This one keeps nothing, as for results that are printed.

    A predictor that reports its progress lets `--out` show a bar, and go on after a kill.
    """

    def begin(self, keys: Sequence[str]) -> int:
        """Take a key for each input, which changes when the input does, and return how many are done already."""
        return 0

    def reach(self, done: int) -> None:
        """Note that all rows of the first `done` inputs have been yielded, and none of a later one."""


class Inputs(NamedTuple, Generic[_Input]):
    """Some inputs of a command, which are read only as they are needed."""

    keys: Sequence[str]  # as `Progress.begin` takes them
    read_from: Callable[[int], Iterable[_Input]]  # It yields one item for each key, from the given one on.

    @classmethod
    def of(cls, items: Sequence[_Input]) -> "Inputs[_Input]":
        """Return inputs that are in memory, and that their `repr` describes."""
        return cls(list(map(repr, items)), lambda first: items[first:])


@dataclasses.dataclass(frozen=True)
class Request:
    """What a `vlp-jax predict` command asks of its model."""

    inputs: Sequence[str]  # the INPUT arguments
    values: Mapping[Flag, Any]  # of the flags that the command has
    progress: Progress = dataclasses.field(default_factory=Progress)

    def __getitem__(self, flag: Flag) -> Any:
        """Return a flag's value. An absent flag gives None, or an empty list if it may be repeated."""
        return self.values.get(flag, [] if flag.repeated else None)

    def keywords(self, flags: Iterable[Flag]) -> dict[str, Any]:
        """Return those of `flags` that the command has, as keyword arguments."""
        return {flag.keyword: self.values[flag] for flag in flags if flag in self.values}

    def sentences(self) -> list[str]:
        """Return each --text, and then the sentences in the file of --texts."""
        from_file = read_sentences(self[TEXT_FILE], self[ENCODING]) if self[TEXT_FILE] else []
        return self[TEXT] + from_file

    def batches(self, sources: Sequence[Inputs[_Input]], size: int) -> Iterator[list[_Input]]:
        """Yield the inputs that are not done yet. A batch counts as done once the next one is asked for."""
        done = self.progress.begin([key for source in sources for key in source.keys])
        remaining = []
        to_skip = done
        for source in sources:
            if to_skip < len(source.keys):
                remaining.append(source.read_from(to_skip))
            to_skip = max(0, to_skip - len(source.keys))
        for batch in batched(itertools.chain(*remaining), size):
            yield batch
            done += len(batch)
            self.progress.reach(done)


class Predictor(abc.ABC):
    """A trained model in use. A subclass also has whatever methods suit its callers in Python."""

    families: ClassVar[Sequence[ModelFamily]]  # whose models it applies
    title: ClassVar[str]  # what help and messages call it, as in "a caption model"
    flags: ClassVar[Sequence[Flag]] = ()  # The command refuses all others.

    def __init__(self, name: str, model: Model) -> None:
        warn_of_assumed_heads(name, model.card)
        self.name = name  # as the user gave it, for messages
        self.model = model

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        """Tell whether this class can apply the model that `card` describes."""
        return any(card.kind == family.name for family in cls.families)

    @abc.abstractmethod
    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        """Yield the results of a command. Check its inputs before the first, so that a fault prints no results."""

    def format_row(self, row: ResultRow) -> Iterable[Sequence[str]]:
        """Return the lines that show a result without --json, each as its cells. By default, one line of its values."""
        return [[str(value) for value in row.values()]]

    def table_rows(self, row: ResultRow) -> Iterable[ResultRow]:
        """Return a result's lines in a CSV file, each as its cells by column. By default, one line of its values."""
        return [row]

    @functools.cached_property
    def config(self) -> Any:
        """The model's config, of its family's `config_type`."""
        card = self.model.card
        return family_named(card.kind, self.families).config_of(card)

    @functools.cached_property
    def checksum(self) -> str:
        """A digest of the config, the tokeniser and the weights."""
        from isal import isal_zlib

        tokenizer = self.model.card.tokenizer
        checksums = [
            (path, isal_zlib.crc32(np.ascontiguousarray(weight, np.float32).reshape(-1).view(np.uint8).data))
            for path, weight in sorted(self.model.weights.items())
        ]
        described = repr([self.config, tokenizer.fingerprint if tokenizer else None, checksums])
        return hashlib.sha256(described.encode()).hexdigest()

    @functools.cached_property
    def runner(self) -> PackRunner:
        """The means to run a function over packs on all local devices, as with `pack_runner.collect`."""
        return PackRunner.local(self.model.weights)


class WarmablePredictor(Predictor):
    """A predictor whose inputs take so few shapes that it can compile all its programs in advance."""

    def warm_up(self, *, images: bool = True) -> None:
        """Compile for texts of every length and number, so that no later call has to wait for that.

        With `images`, do so for pictures and clips too. Like `fit`, this turns on our compilation cache, unless JAX has
        one already.
        """
        if not jax.config.values["jax_compilation_cache_dir"]:
            cache_compilations()
        self._warm_up_texts()
        if images:
            self._warm_up_images()

    def _warm_up_texts(self) -> None:
        """Run each program that reads texts on a made-up input, if the model has such programs."""

    def _warm_up_images(self) -> None:
        """Run each of the other programs likewise."""


def numbered_cells(others: Iterable[ResultRow]) -> ResultRow:
    """Return the cells of the results that follow the best one, in columns such as caption_2 and caption_3."""
    return {f"{name}_{rank}": value for rank, other in enumerate(others, 2) for name, value in other.items()}


def require_tokenizer(name: str, card: ModelCard) -> None:
    if card.tokenizer is None:
        raise UserError(f"{name} comes without a tokeniser. Convert it with `vlp-jax convert --tokenizer VOCAB`.")


def checked_list(items: Any, item_type: Any, noun: str, expected: str) -> list[Any]:
    """Return a caller's iterable as a list. Refuse a lone item, and an item of another type than `expected` says."""
    if isinstance(items, item_type) or not isinstance(items, Iterable):
        raise UserError(f"The {noun}s are one {type(items).__name__}. Give a list.")
    items = list(items)
    for number, item in enumerate(items, 1):
        if not isinstance(item, item_type):
            raise UserError(f"{noun.capitalize()} {number} is a {type(item).__name__}. Give {expected}.")
    return items


def checked_texts(texts: Iterable[str], noun: str = "text") -> list[str]:
    """Return a caller's texts as a list, and refuse one that is too long."""
    texts = checked_list(texts, str, noun, "a string")
    longest = max(map(len, texts), default=0)
    if longest > MAX_CAPTION_CHARACTERS:
        raise UserError(f"A text has {longest:,} characters. Shorten it to {MAX_CAPTION_CHARACTERS:,}.")
    return texts


def checked_options(options_type: type[_Options], options: Mapping[str, Any]) -> _Options:
    """Return a caller's keyword arguments as an `options_type`, or refuse the first that is unknown or not allowed."""
    if unknown := options.keys() - options_type.model_fields.keys():
        raise UserError(f"{min(unknown)} is not an option here. {closest(min(unknown), options_type.model_fields)}")
    try:
        return options_type(**options)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise UserError(str(fault["ctx"]["error"])) from error
        raise UserError(f"{fault['loc'][0]}={fault['input']!r} is not allowed. {fault['msg']}.") from error
