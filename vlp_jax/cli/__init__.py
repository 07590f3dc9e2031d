"""The `vlp-jax` command. Each subcommand's file has `add_arguments` and `run`, and imports heavy modules in `run`."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence

from vlp_jax import __version__, console, gpus
from vlp_jax.cli import convert, export, index, migrate, predict, prepare, report, search, serve

_COMMANDS = {
    "prepare": prepare,
    "convert": convert,
    "export": export,
    "index": index,
    "search": search,
    "serve": serve,
    "predict": predict,
    "report": report,
    "migrate": migrate,
}


@console.flushed()
def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    gpus.allocate_on_demand()  # None of these commands trains.
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:  # `predict` spends seconds here, importing the systems.
        return 130
    if argv is None and args.command == "search":
        _spare_garbage_collection()
    return console.run_command(lambda: _COMMANDS[args.command].run(args))


def _spare_garbage_collection() -> None:
    """Stop looking for cycles in a short process. Nearly all its objects are from imports, and last until it ends."""
    gc.disable()
    atexit.register(gc.freeze)  # Python would still collect at its exit.


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. Only the chosen command adds its arguments, so no other pays for what those import."""
    parser = argparse.ArgumentParser(
        prog="vlp-jax", epilog="To train or evaluate: python -m vlp_jax.main --config=pretrain"
    )
    parser.add_argument("--version", action="version", version=f"vlp-jax {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        if name == chosen:
            command.add_arguments(subparser)
    our_words, original_command = migrate.split_off_command(words)
    return parser.parse_args(our_words, argparse.Namespace(original_command=original_command))
