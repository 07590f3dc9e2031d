"""Times us and the PyTorch baseline in alternation. The last line of output is JSON."""

import argparse
import json
import sys

from vlp_jax import console

CASES = ("pretrain",)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rounds", type=int, default=3, help="each is one cycle of the task mix (default: 3)")
    parser.add_argument("--layers", type=int, default=12, help="per tower, for a quick look (default: 12, base size)")
    parser.add_argument(
        "--torch-python", default=sys.executable, help="an interpreter with the bench extra (default: this one)"
    )
    args = parser.parse_args()
    if not 1 <= args.rounds <= 20 or args.layers < 1:
        parser.error("--rounds must be 1 to 20, which is an epoch of the data, and --layers at least 1")

    def measure() -> None:
        from benchmarks import pretrain

        print(json.dumps({"case": args.case} | pretrain.measure(args.rounds, args.layers, args.torch_python)))

    return console.run_command(measure)


if __name__ == "__main__":
    sys.exit(main())
