"""The terms in which a system describes its original: the scripts, their options, and what becomes of each option.

A script's table has an entry for each of its options, with the original's default:

    {
        "lr": maps_to("optimizer.learning_rate", 3e-5),  # It is simply one of our settings.
        "batch_size": by_rule(32),  # A function in `Script.rules` makes settings of it.
        "loss": must_be("softmax", "We have no other loss."),  # Any other value is refused.
        **no_effect(UNREAD, num_labels=int),  # It did nothing in the original either.
        **dropped(WORKDIR, output_dir=str),  # It did something that has no counterpart here.
    }
"""

import dataclasses
import enum
import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import pydantic

from vlp_jax import files
from vlp_jax.errors import UserError
from vlp_jax.migration.command import ShellCommand

if TYPE_CHECKING:
    from vlp_jax.migration.draft import ConfigDraft

# Types of options, beside Python's own. A plain bool is a flag that takes no value.
Count = Annotated[int, pydantic.Field(ge=1, le=10**9)]
ZeroOrOne = Annotated[bool, "takes a value, 0 or 1"]
AnyTextIsTrue = Annotated[bool, "argparse's type=bool, for which any text is true"]

# Reasons that many options share.
UNREAD = "Not used by the script."
RECORDED = "A run records it; it is no option."
WORKDIR = "A run lives in its --workdir, which keeps the last three checkpoints and the best."
EVALUATION_BATCH = "Evaluation sizes its own packs."
DEVICES = "JAX finds the devices; JAX_PLATFORMS=cpu keeps it on the CPU."


class Treatment(enum.Enum):
    """What became of an option. Each value is the heading under which the user is told."""

    MAPPED = "Mapped"
    NO_EFFECT = "Had no effect in the original"
    DROPPED = "Not carried over"


@dataclasses.dataclass(frozen=True)
class ScriptOption:
    """An entry in a script's table. The functions below make them."""

    default: Any  # the original's
    type: Any  # any that pydantic can check
    treatment: Treatment  # unless a rule marks it otherwise
    why: str = ""
    key: str = ""  # our setting, if the option is simply that
    convert: Callable[[Any], Any] | None = None  # to the setting's value; may raise a ValueError that says why not
    allowed: Collection[Any] | None = None  # Any other value is refused with `why`.
    repeats: bool = False  # Each use of the flag adds an item.


OptionTable = Mapping[str, ScriptOption]  # A name may be a pattern with *.
DraftRule = Callable[["ConfigDraft"], None]


def maps_to(key: str, default: Any, type_: Any = None, convert: Callable[[Any], Any] | None = None) -> ScriptOption:
    """Describe an option that is our setting `key`. Its type is that of its default, unless one is given."""
    return ScriptOption(default, type_ or _type_of(default), Treatment.MAPPED, key=key, convert=convert)


def by_rule(default: Any, type_: Any = None, *, if_unused: str = "", repeats: bool = False) -> ScriptOption:
    """Describe an option that the script's rules read. If none uses it, it had no effect, and `if_unused` says why."""
    return ScriptOption(default, type_ or _type_of(default), Treatment.NO_EFFECT, if_unused, repeats=repeats)


def must_be(default: Any, why: str, or_else: Collection[Any] = ()) -> ScriptOption:
    """Describe an option of which we support only the default, and the values in `or_else`."""
    return ScriptOption(default, _type_of(default), Treatment.MAPPED, why, allowed=(default, *or_else))


def no_effect(why: str, **types: Any) -> dict[str, ScriptOption]:
    """Describe options that the original accepts and ignores, each given as name=type."""
    return {name: ScriptOption(None, type_, Treatment.NO_EFFECT, why) for name, type_ in types.items()}


def no_effect_here(why: str, table: OptionTable) -> dict[str, ScriptOption]:
    """Describe the options of another mode, which this one ignores, such as those of training in an evaluation."""
    return {name: ScriptOption(option.default, option.type, Treatment.NO_EFFECT, why) for name, option in table.items()}


def dropped(why: str, **types: Any) -> dict[str, ScriptOption]:
    """Describe options whose effect has no counterpart here, and leaves the trained weights as they are."""
    return {name: ScriptOption(None, type_, Treatment.DROPPED, why) for name, type_ in types.items()}


def _type_of(default: Any) -> type:
    return str if default is None else type(default)


# A switch for mixed precision, such as --fp16.
HALF_PRECISION = maps_to("precision", False, convert=lambda enabled: "auto" if enabled else "float32")


class GpuSource(enum.Enum):
    """How a script came by its GPUs."""

    LAUNCHED = enum.auto()  # A launcher starts a process for each.
    VISIBLE = enum.auto()  # The same, or without a launcher one process uses all that it sees.
    IRRELEVANT = enum.auto()  # Their number does not change its batch.


class Suggestion(NamedTuple):
    """A setting that the user may want, which the config shows as a comment."""

    key: str
    value: Any
    comment: str


@dataclasses.dataclass(frozen=True)
class Script:
    """One of an original's scripts, or one mode of it, and how it becomes a config for `recipe`."""

    file: str
    recipe: str
    options: OptionTable
    rules: Sequence[DraftRule] = ()  # They run in order, after the plainly mapped options are set.
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # our settings for what its code decides
    suggestions: Sequence[Suggestion] = ()
    gpus: GpuSource = GpuSource.LAUNCHED
    matches: Callable[[Mapping[str, Any]], bool] | None = None  # whether options, still unchecked, point to this one
    is_default: bool = False  # It is taken where nothing tells it from another.
    trains: bool = True
    positional: Sequence[str] = ()  # options that follow the file of options, for a script that takes no flags

    def option(self, name: str) -> ScriptOption | None:
        """Return an option's own entry, or else that of a pattern that matches its name."""
        matching = (option for key, option in self.options.items() if "*" in key and fnmatch.fnmatchcase(name, key))
        return self.options.get(name) or next(matching, None)

    def label(self, name: str) -> str:
        """Return the name under which an option is reported.

        A pattern stands for all its names, unless some of those have entries of their own.
        """
        patterns = (key for key in self.options if "*" in key and fnmatch.filter(self.options, key) == [key])
        return next((pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern)), name)


@dataclasses.dataclass(frozen=True)
class UnsupportedTask:
    """A task of an original that has no recipe here."""

    title: str
    scripts: Sequence[str]
    matches: Callable[[Mapping[str, Any]], bool] = lambda options: False  # whether a file of options is of this task
    remedy: str = "Keep running it with the original's code."

    def refusal(self, source: object) -> UserError:
        """Return the error for a script or a file of options that is of this task."""
        return UserError(f"{source} is for {self.title}, which vlp_jax does not support. {self.remedy}")


@dataclasses.dataclass(frozen=True)
class Original:
    """The repository that a system reimplements: its scripts, and where they take their options from."""

    title: str
    scripts: Sequence[Script]
    read_file: Callable[[Path], dict[str, Any]] = files.read_json_object  # reads its file of options
    file_flag: str = ""  # the flag that names that file
    saved_as: str = ""  # where a run's folder keeps that file
    default_file: Callable[[], Path | None] = lambda: None  # finds the file that it reads without being told
    reads_environment: bool = False  # whether the variable NAME outranks the file's `name`, and the flag too
    mounts: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of its container, from its checkout
    # Those of its shell scripts that are too intricate to read, each with a function that gives the command it runs.
    wrappers: Mapping[str, Callable[[ShellCommand], ShellCommand]] = dataclasses.field(default_factory=dict)
    short_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)  # such as -j, each with its long form
    unsupported: Sequence[UnsupportedTask] = ()
