"""From what a user typed to a draft."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from vlp_jax.errors import UserError, closest
from vlp_jax.migration.command import SHELL_SCRIPTS, Command, parse_command
from vlp_jax.migration.draft import Draft, PathResolver, exists, translate
from vlp_jax.migration.reading import read_options, unresolved
from vlp_jax.migration.table import Original, Script


def find_system(name: str, systems: Mapping[str, Original]) -> tuple[Original, Sequence[Script]]:
    """`name` is a system's, or that of one of our configs, which leaves only the scripts that become it."""
    by_name = {key: (system, system.scripts) for key, system in systems.items()}
    for system in systems.values():
        by_name[system.title.lower()] = system, system.scripts
        for recipe in {script.recipe for script in system.scripts} - set(systems):
            by_name[recipe] = system, [s for s in system.scripts if s.recipe == recipe]
    if name.lower() not in by_name:
        raise UserError(f"{name} is not a system. {closest(name.lower(), systems)}")
    return by_name[name.lower()]


def make_draft(
    system: Original,
    scripts: Sequence[Script],
    file: Path | None,
    words: Sequence[str],
    *,
    gpus: int | None = None,
    mounts: Mapping[str, str],
    environment: Mapping[str, str],
) -> Draft:
    if not file and not words and not system.usual_file():
        raise UserError("There is nothing to migrate. Give the original's file of options, or -- and its command.")
    places, known = (
        PathResolver(mounts, system.mounts),
        [*dict.fromkeys(s.file for s in system.scripts), *system.wrappers],
    )
    command = parse_command(words, known, environment)
    if file and file.suffix.lower() in SHELL_SCRIPTS:
        if command.script or command.arguments:
            raise UserError(f"There are two commands, that of {file} and the one after --. Give only one.")
        variables = [f"{name}={value}" for name, value in command.variables.items()]
        inner, file = parse_command([*variables, "bash", str(file)], known, environment), None
        command = dataclasses.replace(inner, flags=[*inner.flags, *command.flags])
    if command.script in system.wrappers:
        command = system.wrappers[command.script](command)
    command, named = _without_file(command, system)
    if file and file.is_dir() and system.saved_as:
        file /= system.saved_as
    if named and file and exists(file) and exists(other := places.locate(named)) and not other.samefile(file):
        raise UserError(f"There are two files of options, {file} and {named}. Give only one.")
    if named and not file and (fault := unresolved([named])):
        raise UserError(f"The file of options {fault}")
    file = file or (places.locate(named) if named else system.usual_file())
    return translate(read_options(system, scripts, command, file, environment, gpus), places)


def _without_file(command: Command, system: Original) -> tuple[Command, str]:
    """The file of options is read first, since it helps to tell the script."""
    flags = [(name, words) for name, words in command.flags if name != system.file_flag]
    named = [words for name, words in command.flags if name == system.file_flag]
    if named and len(named[-1]) != 1:
        raise UserError(f"--{system.file_flag} takes one file. Quote a path that has spaces.")
    if command.arguments and any(script.file == command.script and script.positional for script in system.scripts):
        return dataclasses.replace(command, flags=flags, arguments=command.arguments[1:]), command.arguments[0]
    return dataclasses.replace(command, flags=flags), named[-1][0] if named else ""
