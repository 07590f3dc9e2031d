"""Write one self-contained HTML page of runs: their scores, settings, curves and examples."""

import argparse
from pathlib import Path

from vlp_jax import catalogue, files, outputs
from vlp_jax.console import log
from vlp_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdirs", metavar="WORKDIR", type=Path, nargs="+", help="a run, or a folder of runs")
    parser.add_argument("--out", metavar="PAGE", type=Path, default="report.html", help="(default: report.html)")
    parser.add_argument("--csv", metavar="TABLE", type=Path, help="also write the scores and the settings that differ")
    parser.add_argument(
        "--images", "--videos", metavar="DIR", type=Path, help="the folder of the pictures, if they or the data moved"
    )


def run(args: argparse.Namespace) -> None:
    from vlp_jax.report.comparison import as_csv, group_repeats
    from vlp_jax.report.page import write_report
    from vlp_jax.report.runs import read_runs

    page = _output_file(args.out, "--out", (".html", ".htm"))
    table = _output_file(args.csv, "--csv", (".csv",)) if args.csv else None
    images = args.images.expanduser() if args.images else None
    if images and not images.is_dir():
        raise UserError(f"--images is {images}, which is not a folder. Give the one that holds the pictures.")

    groups = group_repeats(read_runs(args.workdirs))
    with outputs.writing(page, "report", "--out"):
        write_report(page, groups, catalogue.example_cards, images)
    if table:
        with outputs.writing(table, "report", "--csv"):
            files.write_text(table, as_csv(groups))
    log.info(f"Wrote {page} and {table}" if table else f"Wrote {page}")


def _output_file(path: Path, flag: str, suffixes: tuple[str, ...]) -> Path:
    """Return the path that a flag names, once it is known that a report may be written there."""
    path = path.expanduser()
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UserError(f"{flag} is {path}. Give a file name that ends in {suffixes[0]}.")
    outputs.require_replaceable(path, "report", flag)
    return path
