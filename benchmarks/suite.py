"""Runs cases one after another, each in a process of its own, and gives their table and chart."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import chart, run
from benchmarks.table import machines, speed_table
from vlp_jax import console, files
from vlp_jax.console import log
from vlp_jax.errors import UserError


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of {', '.join(run.CASES)} (default: the first eleven)"
    )
    parser.add_argument("--out", metavar="FILE.json", type=Path, required=True, help="keeps the cases that are not run")
    parser.add_argument("--chart", metavar="FILE.svg", type=Path, help="where to draw the ratios to PyTorch")
    parser.add_argument("--draw-only", action="store_true", help="run nothing, and take the results from --out")
    run.add_options(parser)
    args = parser.parse_args(argv)
    if unknown := [case for case in args.cases if case not in run.CASES]:
        parser.error(f"{unknown[0]} is not a case. Choose from {', '.join(run.CASES)}")
    failed: list[str] = []
    return console.run_command(lambda: failed.extend(_suite(args))) or int(bool(failed))


def _suite(args: argparse.Namespace) -> list[str]:
    """Returns the cases that failed."""
    results, failed = _read(args.out) if args.draw_only or args.out.exists() else {}, []
    for case in () if args.draw_only else args.cases or run.MAIN_CASES:
        log.info(f"{case}:")
        results[case] = _measure(case, args)
        if "error" in results[case]:
            failed.append(case)
        results = {name: results[name] for name in run.CASES if name in results} | results
        files.write_text(args.out, json.dumps(results, indent=1) + "\n")
    log.info(f"\n{speed_table(results)}\n\nMeasured on: {machines(results.values())}")
    if failed:
        log.warning(f"These cases failed: {', '.join(failed)}.")
    if args.chart:
        charted = {name: one for name, one in results.items() if name in run.MAIN_CASES and "ratio" in one}
        if not charted:
            raise UserError(f"{args.out} has no ratio to PyTorch to draw. Run a case such as pretrain first.")
        chart.draw(charted, args.chart)
    return failed


def _read(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_text())
    except ValueError:
        results = None
    if not isinstance(results, dict) or not all(isinstance(one, dict) for one in results.values()):
        raise UserError(f"{path} does not hold this command's results. Give another --out.")
    return results


def _measure(case: str, args: argparse.Namespace) -> dict[str, Any]:
    began, lines = time.monotonic(), []
    with tempfile.TemporaryDirectory() as scratch:
        # A case that is killed leaves its data behind, so that goes in here too.
        variables = os.environ | run.empty_caches(Path(scratch)) | {"TMPDIR": scratch}
        with subprocess.Popen(
            run.command(case, args), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables
        ) as process:
            for line in process.stdout or ():
                lines.append(line.rstrip())
                log.info(f"  {time.monotonic() - began:4.0f} s  {lines[-1]}")
    return run.result_of(case, process.returncode, lines) | {"wall_seconds": round(time.monotonic() - began)}


if __name__ == "__main__":
    sys.exit(main())
