"""Trains or evaluates a recipe. Run again on the same workdir, training resumes."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from vlp_jax import console, gpus
from vlp_jax.errors import UserError

_OVERRIDE = "--config."
_MAY_DIFFER_BY_HOST = re.compile(r"data\.(workers|(.*\.)?path)")


@console.flushed()
def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args, setting_flags = _parse(argv)
    # JAX is imported only now, so that --help is quick, and so that data workers, which import this module, stay small.
    from vlp_jax.train.distributed.launch import exit_on_failure

    return exit_on_failure(lambda: console.run_command(lambda: _run(args, _overrides(setting_flags))))


def _run(args: argparse.Namespace, overrides: dict[str, str]) -> None:
    """Set up this process, join the others if there are any, and run the job."""
    from vlp_jax.jobs import make_job
    from vlp_jax.train import config
    from vlp_jax.train.checkpoint import storage
    from vlp_jax.train.distributed import hosts, launch, mesh

    job = make_job(args.mode, args.config, overrides, args.workdir)
    if args.mode != "train":
        gpus.allocate_on_demand()
    mesh.tune_process()
    storage.quieten_libraries()
    if args.devices:
        mesh.imitate_devices(args.devices)
    place = launch.find_launch(args.coordinator, args.processes, args.process, os.environ)
    with launch.joined(place, args.host_timeout):
        flat = config.flatten(job.settings.model_dump(mode="json"))
        shared = {f"values of config.{key}": flat[key] for key in flat if not _MAY_DIFFER_BY_HOST.fullmatch(key)}
        hosts.require_same(shared | {"modes": args.mode}, "Start all with the same command.")
        job.run(args.profile)


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """Return the command's own flags, and the remaining arguments, which should be settings."""
    parser = argparse.ArgumentParser(
        prog="python -m vlp_jax.main",
        description=__doc__,
        usage="%(prog)s --config=CONFIG[:PRESET] [--workdir=DIR] [--mode=train|eval|check] [--config.KEY=VALUE ...]",
        epilog="--config.KEY=VALUE overrides a setting, as in --config.data.path=DIR. docs/config.md lists them all.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help="a config file or a shipped config's name, as pretrain:small")
    parser.add_argument("--workdir", type=Path, help="for checkpoints, logs and scores (default: runs/CONFIG-PRESET)")
    parser.add_argument(
        "--mode",
        choices=("train", "eval", "check"),
        default="train",
        help="check validates and downloads all that training needs, and prints its size",
    )
    parser.add_argument("--devices", metavar="N", type=int, help="with --mode=check: plan for so many, on the CPU")
    parser.add_argument(
        "--profile",
        metavar="STEP",
        type=int,
        nargs="?",
        const=0,
        help="traces five steps for XProf: from STEP, or after the first twenty",
    )
    hosts = parser.add_argument_group("several hosts (srun and mpirun give the last two themselves)")
    hosts.add_argument(
        "--host-timeout", metavar="S", type=int, default=60, help="exit once another is silent so long (default: 60)"
    )
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the host of process 0, and a free port on it")
    hosts.add_argument("--processes", metavar="N", type=int, help="how many there are")
    hosts.add_argument("--process", metavar="I", type=int, help="this one's number, from 0")
    args, rest = parser.parse_known_args(argv)
    if args.devices is not None and (args.mode != "check" or not 1 <= args.devices <= 256):
        parser.error("--devices goes with --mode=check, and is 1 to 256. To train on fewer, set CUDA_VISIBLE_DEVICES")
    if args.profile is not None and (args.mode != "train" or args.profile < 0):
        parser.error("--profile goes with --mode=train, and its STEP counts from 1")
    if args.host_timeout < 2:
        parser.error("--host-timeout must be at least 2")
    return args, rest


def _overrides(arguments: list[str]) -> dict[str, str]:
    """Read `--config.KEY=VALUE`, `--config.KEY VALUE`, and a bare `--config.KEY`, which means true."""
    overrides = {}
    while arguments:
        flag, equals, value = arguments.pop(0).partition("=")
        if not flag.startswith(_OVERRIDE):
            raise UserError(f"{flag} is not a flag of this command. Write a setting as --config.KEY=VALUE.")
        if not equals:
            has_value = arguments and not arguments[0].startswith("--")
            value = arguments.pop(0) if has_value else "true"
        overrides[flag.removeprefix(_OVERRIDE)] = value
    return overrides


if __name__ == "__main__":
    sys.exit(main())
