"""The terms in which an original's scripts and their options are described."""

import dataclasses
import enum
import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pydantic

from vlp_jax import files

if TYPE_CHECKING:
    from vlp_jax.migration.command import Command
    from vlp_jax.migration.draft import Draft

Count = Annotated[int, pydantic.Field(ge=1, le=10**9)]
Switch01 = Annotated[bool, "takes a value, 0 or 1"]
AnyText = Annotated[bool, "argparse's type=bool, for which any text is true"]


class Fate(enum.Enum):
    """Each value is its heading in the report."""

    MAPPED = "Mapped"
    IDLE = "Had no effect in the original"
    DROPPED = "Not carried over"


class Gpus(enum.Enum):
    """How a script came by its GPUs."""

    LAUNCHED = enum.auto()  # a process for each
    VISIBLE = enum.auto()  # or else one process for all that it sees
    IRRELEVANT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Option:
    default: Any  # the original's
    kind: Any  # a type that pydantic checks; as a flag, a plain bool takes no value
    fate: Fate  # unless a rule gives it another
    why: str = ""
    key: str = ""  # our setting, if it is simply that
    convert: Callable[[Any], Any] | None = None  # may raise a ValueError that says why not
    allowed: Collection[Any] | None = None  # any other value is refused with `why`
    repeats: bool = False  # each use of the flag adds an item


OptionTable = Mapping[str, Option]  # A name may be a pattern with *.
Rule = Callable[["Draft"], None]


def _kind(default: Any, kind: Any) -> Any:
    return kind or (str if default is None else type(default))


def to(key: str, default: Any, kind: Any = None, convert: Callable[[Any], Any] | None = None) -> Option:
    return Option(default, _kind(default, kind), Fate.MAPPED, key=key, convert=convert)


def ruled(default: Any, kind: Any = None, otherwise: str = "", repeats: bool = False) -> Option:
    """Read by one of the script's rules. Where none of them has a use for it, it had no effect, for that reason."""
    return Option(default, _kind(default, kind), Fate.IDLE, otherwise, repeats=repeats)


def only(default: Any, why: str, allowed: Collection[Any] = ()) -> Option:
    """We always do what its default does, or one of `allowed`."""
    return Option(default, _kind(default, None), Fate.MAPPED, why, allowed=(default, *allowed))


def idle(why: str, **kinds: Any) -> dict[str, Option]:
    return {name: Option(None, kind, Fate.IDLE, why) for name, kind in kinds.items()}


def dropped(why: str, **kinds: Any) -> dict[str, Option]:
    """These did something in the original that has no counterpart, and that leaves the trained weights as they are."""
    return {name: Option(None, kind, Fate.DROPPED, why) for name, kind in kinds.items()}


def idled(table: OptionTable, why: str) -> dict[str, Option]:
    return {name: Option(option.default, option.kind, Fate.IDLE, why) for name, option in table.items()}


@dataclasses.dataclass(frozen=True)
class Script:
    file: str
    recipe: str
    options: OptionTable
    rules: Sequence[Rule] = ()
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # our settings for what its code decides
    offers: Sequence[tuple[str, Any, str]] = ()  # a setting, a value and its effect: written as comments
    gpus: Gpus = Gpus.LAUNCHED
    sign: Callable[[Mapping[str, Any]], bool] | None = None  # whether options, still unchecked, call for this table
    usual: bool = False  # taken where nothing tells it from another
    trains: bool = True
    positional: Sequence[str] = ()  # options that follow the file of options, for a script that takes no flags

    def option(self, name: str) -> Option | None:
        matching = (option for key, option in self.options.items() if "*" in key and fnmatch.fnmatchcase(name, key))
        return self.options.get(name) or next(matching, None)

    def label(self, name: str) -> str:
        """In the report, a pattern stands for its names, unless some of those have entries of their own."""
        whole = (key for key in self.options if "*" in key and fnmatch.filter(self.options, key) == [key])
        return next((key for key in whole if fnmatch.fnmatchcase(name, key)), name)


@dataclasses.dataclass(frozen=True)
class Original:
    title: str
    scripts: Sequence[Script]
    read_file: Callable[[Path], dict[str, Any]] = files.read_json_object
    file_flag: str = ""  # the flag that names that file
    saved_as: str = ""  # where a run's folder keeps its options
    usual_file: Callable[[], Path | None] = lambda: None
    reads_environment: bool = False  # whether NAME outranks the file's `name`, and the flag too
    mounts: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of its container, from its checkout
    # Its own shell scripts that are past reading, each with the command that it stands for.
    wrappers: Mapping[str, Callable[["Command"], "Command"]] = dataclasses.field(default_factory=dict)
