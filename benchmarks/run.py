"""Times us and a baseline in alternation. The last line of output is JSON."""

import argparse
import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from vlp_jax import console

CASES = {
    "pretrain": "training",
    "uniter_pretrain": "training",
    "retrieval_eval": "retrieval_eval",
    "search": "search",
    "oscar_caption": "oscar_training",
    "oscar_decode": "oscar_decode",
    "oscar_scst": "oscar_training",
    "mabsa_pretrain": "mabsa_training",
    "mabsa_decode": "mabsa_decode",
    "clip4mc": "clip4mc",
    "clip4mc_reward": "clip4mc",
    "affection": "affection",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side (default: 3)")
    parser.add_argument(
        "--layers", type=int, default=12, help="per stack, for a quick look (default: 12, base size; BART stops at 6)"
    )
    parser.add_argument(
        "--torch-python", default=sys.executable, help="an interpreter with the bench extra (default: this one)"
    )
    args = parser.parse_args()
    if not 1 <= args.rounds <= 15 or args.layers < 1:
        parser.error("--rounds must be 1 to 15, which is an epoch of the data, and --layers at least 1")

    def measure() -> None:
        from vlp_jax.train.mesh import tune_process

        tune_process()
        case = importlib.import_module(f"benchmarks.{CASES[args.case]}")
        python = str(Path(shutil.which(args.torch_python) or args.torch_python).absolute())
        with tempfile.TemporaryDirectory() as scratch:
            print(
                json.dumps(
                    {"case": args.case} | case.measure(args.case, args.rounds, args.layers, python, Path(scratch))
                )
            )

    return console.run_command(measure)


if __name__ == "__main__":
    sys.exit(main())
