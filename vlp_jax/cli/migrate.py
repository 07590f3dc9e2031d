"""Write the config that does what an original's training command did."""

import argparse
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

from vlp_jax import catalogue, outputs
from vlp_jax.console import log
from vlp_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SYSTEM [FILE] [--out FILE.py] [--gpus N] [--mount THEIRS=OURS] [-- COMMAND]"
    parser.epilog = (
        "After -- comes the original's command, with or without its launcher, or only its flags. "
        "Its optimiser state is not imported. docs/migrating.md has examples."
    )
    parser.add_argument("system", metavar="SYSTEM", help="whose command it is; docs/migrating.md lists the names")
    parser.add_argument(
        "file", metavar="FILE", type=Path, nargs="?", help="its JSON or YAML config, a run's folder, or a shell script"
    )
    parser.add_argument("--out", metavar="FILE.py", type=Path, help="the config to create (default: my_RECIPE.py)")
    parser.add_argument("--gpus", metavar="N", type=int, help="how many the original ran on (default: the launcher's)")
    parser.add_argument(
        "--mount",
        metavar="THEIRS=OURS",
        action="append",
        default=[],
        help="where a folder in its paths is now, as in /txt=/data/txt_db; may be repeated",
    )


def split_off_command(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the words that are for argparse, and those after migrate's --, which are the original's command.

    argparse would take the first word after -- for FILE. It would also miss a FILE that follows an option, so the
    options are moved to the end.
    """
    if not words or words[0] != "migrate":
        return words, ()
    end = words.index("--") if "--" in words else len(words)
    flags = {at for at in range(end) if words[at].startswith("-")}
    option_places = flags | {at + 1 for at in flags if "=" not in words[at]}
    positional = [words[at] for at in range(end) if at not in option_places]
    options = [words[at] for at in range(end) if at in option_places]
    return positional + options, words[end + 1 :]


def run(args: argparse.Namespace) -> None:
    from vlp_jax.migration import reading, writing
    from vlp_jax.migration.draft import make_draft

    if args.gpus is not None and args.gpus < 1:
        raise UserError(f"--gpus is {args.gpus}. Give the number that the original ran on, at least 1.")
    original, scripts = reading.find_original(args.system, catalogue.originals())
    file = args.file.expanduser() if args.file else None
    mounts = dict(map(_parse_mount, args.mount))
    words = list(args.original_command)
    draft = make_draft(
        reading.read_invocation(original, scripts, file, words, gpus=args.gpus, mounts=mounts, environment=os.environ)
    )

    script = draft.script
    out = (args.out or Path(f"my_{script.recipe}.py")).expanduser()
    if out.suffix != ".py":
        raise UserError(f"--out is {out}, and a config is a Python file. Give a name that ends in .py.")
    # A config is the record of an experiment, so the migration of another command does not replace it.
    command = repr(("migrate", args.system, str(file.resolve()) if file else None, words, args.gpus, mounts))
    with outputs.writing(out, command, "--out"):
        written = writing.write_config(draft, original.title, catalogue.recipes()[script.recipe].settings_type, out)

    log.info(f"{original.title}'s {script.file} becomes a config for {script.recipe}.")
    for line in writing.option_summary(draft):
        log.info(textwrap.fill(line, 120, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False))
    for note in draft.notes:
        log.warning(note)
    if script.trains:
        log.info(f"{draft.batch_summary}\n{writing.FRESH_OPTIMISER}")
    log.info(f"Wrote {', '.join(map(str, written))}. Next:\n  " + "\n  ".join(writing.next_commands(draft, out)))


def _parse_mount(text: str) -> tuple[str, str]:
    old_folder, _, new_folder = text.partition("=")
    if not old_folder or not new_folder:
        raise UserError(f"--mount {text} is not of the form THEIRS=OURS. Write it as in /txt=/data/txt_db.")
    return old_folder, new_folder
