"""Write the config that does what an original's training command did."""

import argparse
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

from vlp_jax import outputs
from vlp_jax.console import log
from vlp_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s SYSTEM [FILE] [--out FILE.py] [--gpus N] [--mount THEIRS=OURS] [-- COMMAND]"
    parser.epilog = (
        "After -- comes the original's command, with or without its launcher, or only its flags. "
        "Its optimiser state is not imported. docs/migrating.md has examples."
    )
    parser.add_argument("system", metavar="SYSTEM", help="lightningdot, uniter, oscar, mabsa, clip4mc or affection")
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
    """argparse would take the first word after -- for FILE, and would miss a FILE that follows an option."""
    if not words or words[0] != "migrate":
        return words, ()
    end = words.index("--") if "--" in words else len(words)
    options = [at for at in range(end) if words[at].startswith("-")]
    later = {*options, *(at + 1 for at in options if "=" not in words[at])}
    return [words[at] for at in sorted(range(end), key=later.__contains__)], words[end + 1 :]


def run(args: argparse.Namespace) -> None:
    from vlp_jax import catalogue
    from vlp_jax.migration import request, writing

    if args.gpus is not None and args.gpus < 1:
        raise UserError(f"--gpus is {args.gpus}. Give the number that the original ran on, at least 1.")
    system, scripts = request.find_system(args.system, catalogue.originals())
    file, mounts = args.file and args.file.expanduser(), dict(map(_mount, args.mount))
    draft = request.make_draft(
        system, scripts, file, args.theirs, gpus=args.gpus, mounts=mounts, environment=os.environ
    )
    script = draft.script
    out = (args.out or Path(f"my_{script.recipe}.py")).expanduser()
    if out.suffix != ".py":
        raise UserError(f"--out is {out}, and a config is a Python file. Give a name that ends in .py.")
    # A config is the record of an experiment, so the migration of another command does not replace it.
    command = repr(("migrate", args.system, file and str(file.resolve()), list(args.theirs), args.gpus, mounts))
    with outputs.writing(out, command, "--out"):
        written = writing.write_config(draft, system.title, catalogue.recipes()[script.recipe].settings_type, out)

    log.info(f"{system.title}'s {script.file} becomes a config for {script.recipe}.")
    for line in writing.report(draft):
        log.info(textwrap.fill(line, 120, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False))
    for note in draft.notes:
        log.warning(note)
    if script.trains:
        log.info(f"{draft.batch}\n{writing.FRESH_OPTIMISER}")
    log.info(f"Wrote {', '.join(map(str, written))}. Next:\n  " + "\n  ".join(writing.commands(draft, out)))


def _mount(text: str) -> tuple[str, str]:
    theirs, _, ours = text.partition("=")
    if not theirs or not ours:
        raise UserError(f"--mount {text} is not of the form THEIRS=OURS. Write it as in /txt=/data/txt_db.")
    return theirs, ours
