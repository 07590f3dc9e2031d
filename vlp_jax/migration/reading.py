"""Which script a user ran, with which values and on how many GPUs, by the original's own precedence."""

import dataclasses
import difflib
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from vlp_jax.errors import UserError
from vlp_jax.migration.command import UNRESOLVED, Command
from vlp_jax.migration.table import AnyText, Fate, Gpus, Option, Original, Script, Switch01

_RECORDED_GPUS = ("n_gpu", "num_gpus")  # in the options that a run saved
_MOST_FAULTS = 12


@dataclasses.dataclass(frozen=True)
class Given:
    value: Any
    place: str  # as the user wrote it: --seed, SEED, or seed in FILE


@dataclasses.dataclass(frozen=True)
class Invocation:
    script: Script
    values: Mapping[str, Given]
    gpus: int
    gpus_from: str
    notes: Sequence[str]


def read_options(
    system: Original,
    candidates: Sequence[Script],
    command: Command,
    file: Path | None,
    environment: Mapping[str, str],
    gpus: int | None,
) -> Invocation:
    """`file` has the options that the flags outrank."""
    stored = system.read_file(file) if file else {}
    script = _choose_script(system, candidates, command, stored)
    values: dict[str, Given] = {}
    faults: list[str] = []
    notes: list[str] = []

    def take(name: str, place: str, raw: Any, parse: Callable[[Option, Any], Any]) -> None:
        if (option := script.option(name)) is None:
            faults.append(f"{place} is not an option of {script.file}. {_advice(name, script, system)}")
            return
        try:
            value = parse(option, raw)
        except ValueError as error:
            faults.append(f"{place} {error}")
            return
        if option.kind is AnyText and parse is _from_words and raw[0].lower() in ("0", "false", "no", "off"):
            notes.append(f"{place} {raw[0]} switched it ON in the original, which takes any text for true. It is on.")
        values[name] = Given(value, place)

    flags = _flags(script, command, stored if system.file_flag else {}, notes, faults)
    for name, raw in stored.items():
        if name not in flags:
            take(name, f"{name} in {file}", raw, _from_file)
    for name, words in flags.items():
        take(name, f"--{name}", words, _from_words)
    if system.reads_environment:
        variables = {**environment, **command.variables}
        for name in stored:
            if variables.get(name.upper()):
                take(name, name.upper(), variables[name.upper()], _from_variable)
                if name.upper() not in command.variables:
                    notes.append(f"{name} is taken from this shell's {name.upper()}, as the original takes it.")
        notes += [
            f"{name} had no effect: a variable only replaces a key that the JSON has."
            for name in command.variables
            if name.lower() in script.options and name.lower() not in stored
        ]
    if faults:
        raise UserError(listed(faults))
    return Invocation(script, values, *_count_gpus(script, command, values, file, gpus, notes), notes)


def listed(faults: Sequence[str]) -> str:
    shown = [*faults[:_MOST_FAULTS], *["..."] * (len(faults) > _MOST_FAULTS)]
    return faults[0] if len(faults) == 1 else f"{len(faults)} things stand in the way:\n  " + "\n  ".join(shown)


def unresolved(words: Sequence[Any]) -> str:
    """The end of a sentence about the first of the shell's variables that is left in `words`, or else nothing."""
    if not (found := UNRESOLVED.search(" ".join(map(str, words)))):
        return ""
    remedy = f", or put {found[0][1:]}=VALUE before vlp-jax" if found[0][1:].isidentifier() else ""
    return f"uses {found[0]}, whose value is not known. Write the value in its place{remedy}."


def _choose_script(
    system: Original, candidates: Sequence[Script], command: Command, stored: Mapping[str, Any]
) -> Script:
    files = list(dict.fromkeys(script.file for script in candidates))
    if command.script:
        if command.script not in files:
            raise UserError(f"{command.script} is not covered here. Give a command of one of: {', '.join(files)}.")
        candidates = [script for script in candidates if script.file == command.script]
    given = {**stored, **{name: words[0] if words else True for name, words in command.flags}}

    def fit(script: Script) -> tuple[int, bool, bool]:
        unknown = sum(script.option(_spelt_out(name, script)) is None for name in given)
        return -unknown, bool(script.sign and script.sign(given)), script.usual

    fits = [fit(script) for script in candidates]
    best = [script for script, own in zip(candidates, fits, strict=True) if own == max(fits)]
    if len(names := list(dict.fromkeys(script.file for script in best))) > 1:
        raise UserError(f"These options could be those of {' or '.join(names)}. Name it, as in: -- {names[0]} FLAGS")
    return best[0]


def _spelt_out(name: str, script: Script) -> str:
    """argparse takes any unique beginning of a flag."""
    longer = [known for known in script.options if known.startswith(name) and "*" not in known]
    return longer[0] if len(longer) == 1 and not script.option(name) else name


def _flags(
    script: Script, command: Command, stored: Mapping[str, Any], notes: list[str], faults: list[str]
) -> dict[str, list[Any]]:
    flags: dict[str, list[Any]] = {n: [word] for n, word in zip(script.positional, command.arguments, strict=False)}
    if stray := command.arguments[len(script.positional) :]:
        fault = unresolved(stray)
        odd = f"{stray[0]!r} belongs to no flag of {script.file}. Write a flag as --name VALUE."
        faults.append(f"The command {fault}" if fault else odd)
    for typed, words in command.flags:
        name = _spelt_out(typed, script)
        if name != typed and name in stored:
            notes.append(f"--{typed} had no effect: the original lets only the whole --{name} outrank its JSON.")
        elif (option := script.option(name)) and option.repeats:
            flags.setdefault(name, []).append(list(words))
        else:
            flags[name] = list(words)
    return flags


def _from_words(option: Option, words: Sequence[Any]) -> Any:
    if option.fate is Fate.DROPPED and option.kind is str and len(words) < 2:
        return "".join(words)  # Such as an output folder, which may well be a variable that is not set.
    if fault := unresolved(words):
        raise ValueError(fault)
    if option.kind is bool:
        if words:
            raise ValueError(f"is a switch, and takes no value. Remove {words[0]!r}, or the whole flag.")
        return True
    if not words:
        raise ValueError("needs a value. If that was a shell's variable, it is not set.")
    if typing.get_origin(option.kind) in (list, tuple):
        return _checked(option, words)
    if len(words) > 1 and option.kind is not Any:
        raise ValueError(f"takes one value, not {' '.join(words)!r}. Quote a value that has spaces.")
    return bool(words[0]) if option.kind is AnyText else _checked(option, words[0])


def _from_variable(option: Option, text: str) -> Any:
    if fault := unresolved([text]):
        raise ValueError(fault)
    return _checked(option, re.split(r"[\s,]+", text) if typing.get_origin(option.kind) in (list, tuple) else text)


def _from_file(option: Option, value: Any) -> Any:
    if value is None and option.default in (None, ""):
        return option.default
    truth = option.kind in (bool, Switch01, AnyText)
    if truth and isinstance(value, str):  # For the original, "false" would be true.
        raise ValueError(f"is the text {value!r}. Write true or false, without quotes.")
    if isinstance(value, bool) and not truth and option.kind is not Any:
        raise ValueError(f"is {str(value).lower()}, but it is no switch. Give it a value.")
    return _checked(option, value)


def _checked(option: Option, value: Any) -> Any:
    try:
        adapter = pydantic.TypeAdapter(option.kind, config=pydantic.ConfigDict(allow_inf_nan=False))
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        inner = f"at {'.'.join(map(str, fault['loc']))} " if fault["loc"] else ""
        shown = "is missing" if fault["type"] == "missing" else f"is {fault['input']!r:.80}"
        reason = fault["msg"].replace("Input", "It", 1).removeprefix("Value error, ").partition(", unable")[0]
        raise ValueError(f"{inner}{shown}. {reason}. Correct it.") from error


def _advice(name: str, script: Script, system: Original) -> str:
    if other := next((one.file for one in system.scripts if name in one.options), None):
        return f"It is one of {other}: name that script after --, or remove the option."
    near = difflib.get_close_matches(name.strip().lower().replace("-", "_"), script.options, n=1)
    return (
        f"Did you mean {near[0]}?" if near else "Remove it: if your copy of the script added it, it is not known here."
    )


def _count_gpus(
    script: Script, command: Command, values: Mapping[str, Given], file: Path | None, gpus: int | None, notes: list[str]
) -> tuple[int, str]:
    if script.gpus is Gpus.IRRELEVANT:
        if script.trains and (gpus or (command.processes() or (1,))[0]) > 1:
            notes.append(f"{script.file} trains on one GPU however it is launched, so its batch is that of one.")
        return 1, ""
    if gpus:
        return gpus, "--gpus"
    if launched := command.processes():
        if not launched[0]:
            raise UserError(
                f"`{' '.join(command.launcher)}` does not state its number of processes. Give --gpus N, before --."
            )
        return launched
    if script.gpus is Gpus.VISIBLE and (visible := command.visible_gpus()):
        return visible, "CUDA_VISIBLE_DEVICES"
    for name in _RECORDED_GPUS:
        if name in values and (values[name].value or 0) > 0:
            return values[name].value, values[name].place
    if command.launcher and script.gpus is Gpus.LAUNCHED:
        return 1, "no launcher"
    for name in (file.name if file else "", Path(str(values["config"].value)).name if "config" in values else ""):
        if named := re.search(r"(?<!\d)([1-9]\d{0,3})gpu", name):
            return int(named[1]), f"the name of {name}"
    notes.append("Nothing tells how many GPUs the original ran on, so the batch is that of one. If not, give --gpus.")
    return 1, "assumed"
