"""Trains or evaluates a recipe. Run again on the same workdir, training resumes."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from vlp_jax import console
from vlp_jax.errors import UserError, closest

_OVERRIDE = "--config."


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m vlp_jax.main",
        description=__doc__,
        usage="%(prog)s --config=CONFIG[:PRESET] [--workdir=DIR] [--mode=train|eval] [--config.KEY=VALUE ...]",
        epilog="--config.KEY=VALUE overrides a setting, as in --config.data.path=DIR. docs/config.md lists them all.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help="a config file or a shipped config's name, as pretrain:small")
    parser.add_argument("--workdir", type=Path, help="for checkpoints, logs and scores (default: runs/CONFIG-PRESET)")
    parser.add_argument("--mode", choices=("train", "eval"), default="train")
    args, rest = parser.parse_known_args(argv)
    return console.run_command(lambda: _run(args, _overrides(rest)))


def _overrides(arguments: list[str]) -> dict[str, str]:
    overrides = {}
    while arguments:
        flag, equals, value = arguments.pop(0).partition("=")
        if not flag.startswith(_OVERRIDE):
            raise UserError(f"{flag} is not a flag of this command. Write a setting as --config.KEY=VALUE.")
        if not equals:
            value = arguments.pop(0) if arguments and not arguments[0].startswith("--") else "true"
        overrides[flag.removeprefix(_OVERRIDE)] = value
    return overrides


def _run(args: argparse.Namespace, overrides: dict[str, str]) -> None:
    # Imported here so that --help is quick, and so that data workers, which import this module, stay small.
    from vlp_jax.catalogue import RECIPES
    from vlp_jax.train import checkpoints, config, mesh, run

    mesh.tune_process()
    values = config.read_config(args.config, overrides)
    name = str(values.get("recipe"))
    if name not in RECIPES:
        raise UserError(f"config.recipe={name} is not a recipe. {closest(name, RECIPES)}")
    settings = config.check_settings(RECIPES[name].settings_type, values)
    file, preset = config.split_preset(args.config)
    workdir = (args.workdir or Path("runs") / f"{Path(file).stem}-{preset or 'demo'}").expanduser()
    if args.mode == "eval" and "init" not in overrides and checkpoints.saved_steps(workdir):
        settings = settings.model_copy(update={"init": ""})  # A preset's init is where training starts.
    (run.train if args.mode == "train" else run.evaluate)(RECIPES[name], settings, workdir, mesh.make_mesh())


if __name__ == "__main__":
    sys.exit(main())
