"""The `vlp-jax` command. Each subcommand's file has `add_arguments` and `run`, and imports heavy modules in `run`."""

import argparse
import sys
from collections.abc import Sequence

from vlp_jax import __version__, console, gpus
from vlp_jax.cli import convert, export, index, migrate, predict, prepare, report, search

_COMMANDS = {
    "prepare": prepare,
    "convert": convert,
    "export": export,
    "index": index,
    "search": search,
    "predict": predict,
    "report": report,
    "migrate": migrate,
}


@console.flushed()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="vlp-jax", epilog="To train or evaluate: python -m vlp_jax.main --config=pretrain"
    )
    parser.add_argument("--version", action="version", version=f"vlp-jax {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    ours, theirs = migrate.split_off_command(sys.argv[1:] if argv is None else argv)
    args = parser.parse_args(ours, argparse.Namespace(theirs=theirs))
    gpus.allocate_on_demand()  # None of these commands trains.
    return console.run_command(lambda: _COMMANDS[args.command].run(args))
