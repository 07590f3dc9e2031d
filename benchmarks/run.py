"""Times us and a baseline in alternation. The last line of output is JSON."""

import argparse
import importlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.failures import failure
from vlp_jax import console, gpus

AGAINST_PYTORCH = {  # the module, and its `alternation.Case`
    "pretrain": ("training", "Pretrain"),
    "uniter_pretrain": ("training", "UniterPretrain"),
    "mabsa_pretrain": ("mabsa_training", "MabsaPretrain"),
    "clip4mc": ("clip4mc", "Clip4mc"),
    "clip": ("clip", "Clip"),
    "oscar_caption": ("oscar_training", "OscarCaption"),
    "affection": ("affection", "Affection"),
    "oscar_scst": ("oscar_training", "OscarScst"),
    "retrieval_eval": ("retrieval_eval", "RetrievalEval"),
    "mabsa_decode": ("mabsa_decode", "MabsaDecode"),
    "oscar_decode": ("oscar_decode", "OscarDecode"),
    "clip4mc_reward": ("clip4mc", "Clip4mcReward"),
}
OTHERS = {  # the module, which has `measure`
    "search": "search",
    "loading": "loading",
    "prepare": "preparing",
    "index": "indexing",
    "query": "query",
    "search_command": "search_command",
    "serve": "serving",
    "shards": "shards",
}
WHOLE_RUN = "clip_small"
CASES = (*AGAINST_PYTORCH, *OTHERS, WHOLE_RUN)
MAIN_CASES = tuple(case for case in AGAINST_PYTORCH if case != "clip4mc_reward")

_OVERRIDE = "--config."
_BASELINES = Path(__file__).absolute().parent.parent / ".venv-baselines" / "bin" / "python"


def add_options(parser: argparse.ArgumentParser) -> None:
    """Those that the commands which run several cases have too."""
    parser.add_argument(
        "--rounds", metavar="N", type=int, choices=range(1, 16), default=3, help="turns of each side (default: 3)"
    )
    parser.add_argument(
        "--layers",
        metavar="N",
        type=int,
        choices=range(1, 49),
        default=12,
        help="per stack, for a quick look (default: 12, base size; BART stops at 6)",
    )
    parser.add_argument(
        "--torch-python",
        metavar="PATH",
        type=lambda name: str(Path(shutil.which(name) or name).absolute()),
        default=str(_BASELINES) if _BASELINES.exists() else sys.executable,
        help="an interpreter with the bench extra (default: that of `make baselines`, or else this one)",
    )
    parser.add_argument("--no-compile", action="store_true", help="leave out the side that uses torch.compile")
    parser.add_argument("--compile-only", action="store_true", help="only time each side's compiling, one at a time")


def command(case: str, args: argparse.Namespace, *flags: str) -> list[str]:
    """That runs a case with the options of `add_options`."""
    options = [f"--rounds={args.rounds}", f"--layers={args.layers}", f"--torch-python={args.torch_python}"]
    if args.no_compile:
        options.append("--no-compile")
    if args.compile_only:
        options.append("--compile-only")
    return [sys.executable, "-m", "benchmarks.run", case, *options, *flags]


def result_of(case: str, status: int, lines: list[str]) -> dict[str, Any]:
    """From the exit status and the output of `command`, in which a library's last words may follow the result."""
    found = [line for line in lines if line.startswith('{"case"')]
    if found and not status:
        return json.loads(found[-1])
    return {"case": case, "error": failure(status, lines)}


def empty_caches(folder: Path) -> dict[str, str]:
    """The variables with which both sides compile everything afresh."""
    names = ("JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    return {name: str(folder / name.split("_")[0].lower()) for name in names}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.run",
        description=__doc__,
        epilog="--config.KEY=VALUE overrides a setting of our side. The baseline follows precision and batch size.",
        allow_abbrev=False,
    )
    parser.add_argument("case", choices=CASES)
    add_options(parser)
    parser.add_argument("--gate", metavar="FILE", type=Path, help="once prepared, make it, and time when it is removed")
    parser.add_argument("--against-float32", action="store_true", help="time bfloat16 against our own float32")
    args, rest = parser.parse_known_args()
    if args.against_float32 and args.case not in (*AGAINST_PYTORCH, "index"):
        parser.error(f"{args.case} does not take --against-float32. Set VLP_JAX_PRECISION, and run it twice")
    if args.compile_only and (args.case not in AGAINST_PYTORCH or args.no_compile or args.against_float32):
        parser.error("--compile-only goes with a case against torch.compile, and with no other kind of comparison")
    if unknown := [flag for flag in rest if not flag.startswith(_OVERRIDE) or "=" not in flag]:
        parser.error(f"{unknown[0]} is not a flag of this command. Write a setting as --config.KEY=VALUE")
    if args.case in OTHERS and (rest or args.gate):
        parser.error(f"{args.case} takes neither --config.KEY=VALUE nor --gate")
    overrides = dict(flag.removeprefix(_OVERRIDE).split("=", 1) for flag in rest)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The baseline needs the GPU's memory too.
    return console.run_command(lambda: print(json.dumps({"case": args.case} | _measure(args, overrides))))


def _measure(args: argparse.Namespace, overrides: dict[str, str]) -> dict[str, Any]:
    from benchmarks.against_float32 import compare_case
    from benchmarks.alternation import compare
    from benchmarks.trial import Trial
    from vlp_jax.precision import activation_dtype
    from vlp_jax.train.distributed.mesh import tune_process

    tune_process()
    gpus.require_given_gpus()
    with tempfile.TemporaryDirectory() as scratch:
        asked = args.case, args.rounds, args.layers, args.torch_python, Path(scratch)
        if args.case == "index" and args.against_float32:
            return importlib.import_module("benchmarks.indexing").against_float32(args.rounds, Path(scratch))
        if args.case in OTHERS:
            return importlib.import_module(f"benchmarks.{OTHERS[args.case]}").measure(*asked)
        if args.case == WHOLE_RUN:
            return importlib.import_module("benchmarks.clip_small").measure(args.torch_python, Path(scratch), overrides)
        module, name = AGAINST_PYTORCH[args.case]
        kind = getattr(importlib.import_module(f"benchmarks.{module}"), name)
        trial = Trial(*asked, not args.no_compile, overrides, args.gate, args.compile_only)
        if args.against_float32:
            return compare_case(kind, trial)
        return compare(kind, trial) | {"precision": activation_dtype(overrides.get("precision", "auto")).name}


if __name__ == "__main__":
    sys.exit(main())
