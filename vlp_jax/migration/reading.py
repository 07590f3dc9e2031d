"""Which script a user ran, with which options and on how many GPUs, by the original's own precedence."""

import dataclasses
import difflib
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from vlp_jax import files
from vlp_jax.errors import UserError, closest
from vlp_jax.migration.command import SHELL_SCRIPTS, ShellCommand, parse_command, unresolved_variable
from vlp_jax.migration.paths import PathResolver, exists
from vlp_jax.migration.table import AnyTextIsTrue, GpuSource, Original, Script, ScriptOption, Treatment, ZeroOrOne

_RECORDED_GPUS = ("n_gpu", "num_gpus")  # the usual names, in the options that a run saved
_MOST_FAULTS = 12


@dataclasses.dataclass(frozen=True)
class UserOption:
    """The checked value that the user gave an option."""

    value: Any
    source: str  # as the user wrote it: --seed, SEED, or seed in FILE


@dataclasses.dataclass(frozen=True)
class Invocation:
    """One run of an original's script, as the user described it."""

    script: Script
    options: Mapping[str, UserOption]
    paths: PathResolver
    gpus: int
    gpus_from: str  # how their number is known; empty if it does not matter
    notes: Sequence[str]


def find_original(name: str, originals: Mapping[str, Original]) -> tuple[Original, Sequence[Script]]:
    """Return the original that `name` stands for, and those of its scripts that may be meant.

    The name is a system's, an original's title, or a recipe's, which leaves only the scripts that become that recipe.
    """
    by_name = {system: (original, original.scripts) for system, original in originals.items()}
    for original in originals.values():
        by_name[original.title.lower()] = original, original.scripts
        for recipe in {script.recipe for script in original.scripts} - set(originals):
            by_name[recipe] = original, [script for script in original.scripts if script.recipe == recipe]
    if name.lower() not in by_name:
        raise UserError(f"{name} is not a system. {closest(name.lower(), originals)}")
    return by_name[name.lower()]


def read_invocation(
    original: Original,
    scripts: Sequence[Script],
    file: Path | None,
    words: Sequence[str],
    *,
    gpus: int | None,
    mounts: Mapping[str, str],
    environment: Mapping[str, str],
) -> Invocation:
    """Work out which of `scripts` the user ran, and how.

    `file` is a file of options, a run's folder or a shell script. `words` are the command, or only its flags.
    """
    if not file and not words and not original.default_file():
        raise UserError("There is nothing to migrate. Give the original's file of options, or -- and its command.")
    shell_script = None
    if file and file.suffix.lower() in SHELL_SCRIPTS:
        shell_script, file = file, None
    paths = PathResolver(mounts, original.mounts)
    command = _read_command(original, words, shell_script, environment)

    # The file of options is read first, since it helps to tell the script.
    command, named_file = _split_off_file(original, command)
    file = _choose_file(original, file, named_file, paths)
    file_options = original.read_file(file) if file else {}
    for task in original.unsupported:
        if not command.script and task.matches(file_options):
            raise task.refusal(file)
    script = _choose_script(scripts, command, file_options)

    reader = _OptionReader(original, script, command, file, file_options)
    options = reader.read(environment)
    gpus, gpus_from = reader.count_gpus(gpus)
    return Invocation(script, options, paths, gpus, gpus_from, reader.notes)


def read_saved_options(script: Script, file: Path, names: Iterable[str]) -> dict[str, UserOption]:
    """Return those of these options that a run saved in a JSON file, checked as options of `script`."""
    saved = files.read_json_object(file)
    options = {}
    for name in filter(saved.__contains__, names):
        source = f"{name} in {file}"
        try:
            options[name] = UserOption(_parse_file_value(script.options[name], saved[name]), source)
        except ValueError as error:
            raise UserError(f"{source} {error}") from error
    return options


def joined_error(faults: Sequence[str]) -> UserError:
    """Return one error that tells of one or several faults."""
    if len(faults) == 1:
        return UserError(faults[0])
    shown = faults if len(faults) <= _MOST_FAULTS else [*faults[:_MOST_FAULTS], "..."]
    return UserError(f"{len(faults)} things stand in the way:\n  " + "\n  ".join(shown))


# The command, the file of options and the script.


def _read_command(
    original: Original, words: Sequence[str], shell_script: Path | None, environment: Mapping[str, str]
) -> ShellCommand:
    """Return the command that starts Python. With a shell script, `words` may only add variables and flags."""
    unsupported = {name: task for task in original.unsupported for name in task.scripts}
    script_files = [*_files_of(original.scripts), *original.wrappers, *unsupported]
    command = parse_command(words, script_files, environment, original.short_flags)
    if shell_script:
        if command.script or command.arguments:
            raise UserError(f"There are two commands, that of {shell_script} and the one after --. Give only one.")
        variables = [f"{name}={value}" for name, value in command.variables.items()]
        launch = [*variables, "bash", str(shell_script)]
        inner = parse_command(launch, script_files, environment, original.short_flags)
        command = dataclasses.replace(inner, flags=[*inner.flags, *command.flags])
    if command.script in unsupported:
        raise unsupported[command.script].refusal(command.script)
    if command.script in original.wrappers:
        return original.wrappers[command.script](command)
    return command


def _split_off_file(original: Original, command: ShellCommand) -> tuple[ShellCommand, str]:
    """Return the command without the file of options that it names, and that file, or "" if it names none."""
    named = [words for name, words in command.flags if name == original.file_flag]
    if named and len(named[-1]) != 1:
        raise UserError(f"--{original.file_flag} takes one file. Quote a path that has spaces.")
    command = dataclasses.replace(command, flags=[flag for flag in command.flags if flag[0] != original.file_flag])
    if command.arguments and any(script.file == command.script and script.positional for script in original.scripts):
        return dataclasses.replace(command, arguments=command.arguments[1:]), command.arguments[0]
    return command, named[-1][0] if named else ""


def _choose_file(original: Original, file: Path | None, named_file: str, paths: PathResolver) -> Path | None:
    """Return the file of options: that given to us, that named in the command, or the original's default one."""
    if file:
        if file.is_dir() and original.saved_as:
            file /= original.saved_as
        other = paths.locate(named_file)
        if named_file and exists(file) and exists(other) and not other.samefile(file):
            raise UserError(f"There are two files of options, {file} and {named_file}. Give only one.")
        return file
    if fault := unresolved_variable([named_file]):
        raise UserError(f"The file of options {fault}")
    return paths.locate(named_file) if named_file else original.default_file()


def _choose_script(scripts: Sequence[Script], command: ShellCommand, file_options: Mapping[str, Any]) -> Script:
    """Return the script that knows most of the options. Ties go to one that `matches`, and then to a default."""
    if command.script:
        if command.script not in _files_of(scripts):
            covered = ", ".join(_files_of(scripts))
            raise UserError(f"{command.script} is not covered here. Give a command of one of: {covered}.")
        scripts = [script for script in scripts if script.file == command.script]
    options = {**file_options, **{name: words[0] if words else True for name, words in command.flags}}

    def fit(script: Script) -> tuple[int, bool, bool]:
        unknown = sum(script.option(_full_name(name, script)) is None for name in options)
        return -unknown, script.matches is not None and script.matches(options), script.is_default

    best_fit = max(map(fit, scripts))
    best = [script for script in scripts if fit(script) == best_fit]
    names = _files_of(best)
    if len(names) > 1:
        raise UserError(f"These options could be those of {' or '.join(names)}. Name it, as in: -- {names[0]} FLAGS")
    return best[0]


def _files_of(scripts: Sequence[Script]) -> list[str]:
    return list(dict.fromkeys(script.file for script in scripts))


def _full_name(name: str, script: Script) -> str:
    """Return the option that a flag stands for, since argparse takes any unique beginning of a name."""
    longer = [known for known in script.options if known.startswith(name) and "*" not in known]
    return longer[0] if len(longer) == 1 and not script.option(name) else name


# The options' values.


@dataclasses.dataclass
class _OptionReader:
    """A reader of one script's options, which gathers notes and faults as it goes."""

    original: Original
    script: Script
    command: ShellCommand
    file: Path | None
    file_options: Mapping[str, Any]
    options: dict[str, UserOption] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)

    def read(self, environment: Mapping[str, str]) -> dict[str, UserOption]:
        """Return the checked options. Flags outrank the file, and variables outrank both if the original reads any."""
        flags = self._flags()
        for name, value in self.file_options.items():
            if name not in flags:
                self._take(name, f"{name} in {self.file}", value, _parse_file_value)
        for name, words in flags.items():
            self._take(name, f"--{name}", words, _parse_flag)
        if self.original.reads_environment:
            self._read_variables(environment)
        if self.faults:
            raise joined_error(self.faults)
        return self.options

    def count_gpus(self, gpus_flag: int | None) -> tuple[int, str]:
        """Return the number of GPUs that the original ran on, and how it is known. The options must have been read."""
        script, command = self.script, self.command
        launched = command.processes()
        if script.gpus is GpuSource.IRRELEVANT:
            asked_for = gpus_flag or (launched[0] if launched else 1)
            if script.trains and asked_for > 1:
                self.notes.append(
                    f"{script.file} trains on one GPU however it is launched, so its batch is that of one."
                )
            return 1, ""
        if gpus_flag:
            return gpus_flag, "--gpus"
        if launched:
            if not launched[0]:
                launcher = " ".join(command.launcher)
                raise UserError(f"`{launcher}` does not state its number of processes. Give --gpus N, before --.")
            return launched
        if script.gpus is GpuSource.VISIBLE and (visible := command.visible_gpus()):
            return visible, "CUDA_VISIBLE_DEVICES"
        for name in _RECORDED_GPUS:
            if name in self.options and (self.options[name].value or 0) > 0:
                return self.options[name].value, self.options[name].source
        if command.launcher and script.gpus is GpuSource.LAUNCHED:
            return 1, "no launcher"
        return self._guess_gpus()

    def _guess_gpus(self) -> tuple[int, str]:
        """Take the number from a name such as base-8gpu.json: the file's own, or one in a run's saved options."""
        names = [self.file.name] if self.file else []
        if self.original.file_flag in self.options:
            names.append(Path(str(self.options[self.original.file_flag].value)).name)
        for name in names:
            if match := re.search(r"(?<!\d)([1-9]\d{0,3})gpu", name):
                return int(match[1]), f"the name of {name}"
        self.notes.append(
            "Nothing tells how many GPUs the original ran on, so the batch is that of one. If not, give --gpus."
        )
        return 1, "assumed"

    def _flags(self) -> dict[str, list[Any]]:
        """Return the words that the command gives each option, by the option's full name."""
        positional, arguments = self.script.positional, self.command.arguments
        flags: dict[str, list[Any]] = {name: [word] for name, word in zip(positional, arguments, strict=False)}
        stray = arguments[len(positional) :]
        if fault := unresolved_variable(stray):
            self.faults.append(f"The command {fault}")
        elif stray:
            self.faults.append(f"{stray[0]!r} belongs to no flag of {self.script.file}. Write a flag as --name VALUE.")

        for typed, words in self.command.flags:
            name = _full_name(typed, self.script)
            option = self.script.option(name)
            if name != typed and self.original.file_flag and name in self.file_options:
                self.notes.append(
                    f"--{typed} had no effect: the original lets only the whole --{name} outrank its JSON."
                )
            elif option and option.repeats:
                flags.setdefault(name, []).append(list(words))
            else:
                flags[name] = list(words)
        return flags

    def _read_variables(self, environment: Mapping[str, str]) -> None:
        variables = {**environment, **self.command.variables}
        for name in self.file_options:
            variable = name.upper()
            if variables.get(variable):
                self._take(name, variable, variables[variable], _parse_variable)
                if variable not in self.command.variables:
                    self.notes.append(f"{name} is taken from this shell's {variable}, as the original takes it.")
        for variable in self.command.variables:
            if variable.lower() in self.script.options and variable.lower() not in self.file_options:
                self.notes.append(f"{variable} had no effect: a variable only replaces a key that the JSON has.")

    def _take(self, name: str, source: str, raw: Any, parse: Callable[[ScriptOption, Any], Any]) -> None:
        """Keep an option's value, or a fault if the script has no such option or `parse` refuses the value."""
        option = self.script.option(name)
        if option is None:
            self.faults.append(f"{source} is not an option of {self.script.file}. {self._advice(name)}")
            return
        try:
            self.options[name] = UserOption(parse(option, raw), source)
        except ValueError as error:
            self.faults.append(f"{source} {error}")
            return
        if option.type is AnyTextIsTrue and parse is _parse_flag and raw[0].lower() in ("0", "false", "no", "off"):
            self.notes.append(
                f"{source} {raw[0]} switched it ON in the original, which takes any text for true. It is on."
            )

    def _advice(self, unknown: str) -> str:
        for other in self.original.scripts:
            if unknown in other.options:
                return f"It is one of {other.file}: name that script after --, or remove the option."
        if near := difflib.get_close_matches(unknown.strip().lower().replace("-", "_"), self.script.options, n=1):
            return f"Did you mean {near[0]}?"
        return "Remove it: if your copy of the script added it, it is not known here."


# Each parser returns a value of the option's type, or raises a ValueError whose text follows the option's name.


def _parse_flag(option: ScriptOption, words: Sequence[Any]) -> Any:
    if option.treatment is Treatment.DROPPED and option.type is str and len(words) < 2:
        return "".join(words)  # An output folder, for one, may well be a variable that is not set.
    if fault := unresolved_variable(words):
        raise ValueError(fault)
    if option.type is bool:
        if words:
            raise ValueError(f"is a switch, and takes no value. Remove {words[0]!r}, or the whole flag.")
        return True
    if not words:
        raise ValueError("needs a value. If that was a shell's variable, it is not set.")
    if _takes_several(option):
        return _validate(option, words)
    if len(words) > 1 and option.type is not Any:
        raise ValueError(f"takes one value, not {' '.join(words)!r}. Quote a value that has spaces.")
    return bool(words[0]) if option.type is AnyTextIsTrue else _validate(option, words[0])


def _parse_variable(option: ScriptOption, text: str) -> Any:
    if fault := unresolved_variable([text]):
        raise ValueError(fault)
    return _validate(option, re.split(r"[\s,]+", text) if _takes_several(option) else text)


def _parse_file_value(option: ScriptOption, value: Any) -> Any:
    if value is None and option.default in (None, ""):
        return option.default
    is_switch = option.type in (bool, ZeroOrOne, AnyTextIsTrue)
    if is_switch and isinstance(value, str):  # For the original, "false" would be true.
        raise ValueError(f"is the text {value!r}. Write true or false, without quotes.")
    if isinstance(value, bool) and not is_switch and option.type is not Any:
        raise ValueError(f"is {str(value).lower()}, but it is no switch. Give it a value.")
    return _validate(option, value)


def _takes_several(option: ScriptOption) -> bool:
    return typing.get_origin(option.type) in (list, tuple)


def _validate(option: ScriptOption, value: Any) -> Any:
    try:
        adapter = pydantic.TypeAdapter(option.type, config=pydantic.ConfigDict(allow_inf_nan=False))
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = f"at {'.'.join(map(str, fault['loc']))} " if fault["loc"] else ""
        problem = "is missing" if fault["type"] == "missing" else f"is {fault['input']!r:.80}"
        reason = fault["msg"].replace("Input", "It", 1).removeprefix("Value error, ").partition(", unable")[0]
        raise ValueError(f"{place}{problem}. {reason}. Correct it.") from error
