"""From what a user typed to a draft."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from vlp_jax.errors import UserError, closest
from vlp_jax.migration.command import Command, parse_command
from vlp_jax.migration.draft import Draft, Places, exists, translate
from vlp_jax.migration.reading import read_options
from vlp_jax.migration.table import Script, System


def find_system(name: str, systems: Mapping[str, System]) -> tuple[System, Sequence[Script]]:
    """`name` is a system's, or that of one of our configs, which leaves only the scripts that become it."""
    by_name = {key: (system, system.scripts) for key, system in systems.items()}
    for system in systems.values():
        for recipe in {script.recipe for script in system.scripts} - set(systems):
            by_name[recipe] = system, [s for s in system.scripts if s.recipe == recipe]
    titles = {system.title.lower(): key for key, system in systems.items()}
    if (key := titles.get(name.lower(), name.lower())) not in by_name:
        raise UserError(f"{name} is not a system. {closest(key, systems)}")
    return by_name[key]


def make_draft(
    system: System,
    scripts: Sequence[Script],
    file: Path | None,
    words: Sequence[str],
    *,
    gpus: int | None = None,
    mounts: Mapping[str, str],
    environment: Mapping[str, str],
) -> Draft:
    places, command = Places(mounts, system.mounts), system.unwrap(parse_command(words))
    command, named = _without_file(command, system, scripts)
    if named and file and exists(places.locate(named)) and not places.locate(named).samefile(file):
        raise UserError(f"There are two files of options, {file} and {named}. Give only one.")
    file = file or (places.locate(named) if named else system.usual_file())
    if not file and not words:
        raise UserError("There is nothing to migrate. Give the original's file of options, or -- and its command.")
    return translate(read_options(system, scripts, command, file, environment, gpus), places)


def _without_file(command: Command, system: System, scripts: Sequence[Script]) -> tuple[Command, str]:
    """The file of options is read first, since it helps to tell the script."""
    flags = [(name, words) for name, words in command.flags if name != system.file_flag]
    named = [words for name, words in command.flags if name == system.file_flag]
    if named and len(named[-1]) != 1:
        raise UserError(f"--{system.file_flag} takes one file. Quote a path that has spaces.")
    if command.arguments and any(script.file == command.script and script.positional for script in scripts):
        return dataclasses.replace(command, flags=flags, arguments=command.arguments[1:]), command.arguments[0]
    return dataclasses.replace(command, flags=flags), named[-1][0] if named else ""
