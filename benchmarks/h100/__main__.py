"""Compiles a preset's training step for an H100, with no GPU, and estimates its memory, time and utilisation.

--config.KEY=VALUE changes a setting. The last line of the output is JSON.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.h100.compiler import start_without_gpu
from benchmarks.h100.estimate import AbstractRun, summary
from benchmarks.h100.roofline import ASSUMPTIONS, kernel_table
from benchmarks.h100.workloads import GPUS, published, write_inputs
from vlp_jax import console, files
from vlp_jax.console import log
from vlp_jax.errors import UserError

_FIGURES = """\
  Memory: {memory_gb:.1f} GB a GPU
  Kernels: {launches:,.0f} launches; {product_tflop:.2f} TFLOP of products, of which real tokens need \
{needed_tflop:.2f}; {other_gb:.1f} GB moved by the others
  Roofline: {roofline_ms:.1f} ms, {product_ms:.1f} of them in products; estimated utilisation \
{estimated_utilisation:.1%}
  Cautious: {cautious_ms:.1f} ms; estimated utilisation {cautious_utilisation:.1%}
  Not in the time: {collective_gb:.2f} GB of collectives"""


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__, allow_abbrev=False)
    parser.add_argument("name", metavar="NAME[:PRESET]", help="a config, by default its preset base")
    parser.add_argument("--objective", metavar="X", action="append", help="only this one; it may be repeated")
    parser.add_argument("--layers", metavar="N", type=int, help="of each stack (default: the preset's)")
    parser.add_argument("--gpus", metavar="N", type=int, help="default: as many as the published run had")
    parser.add_argument("--longest", action="store_true", help="make every example as long as the preset allows")
    parser.add_argument("--kernels", action="store_true", help="list the kernels with their shares of the time")
    parser.add_argument("--hlo", metavar="DIR", type=Path, help="save each step's optimised HLO here")
    args, flags = parser.parse_known_args(argv)
    if unknown := [flag for flag in flags if not flag.startswith("--config.") or "=" not in flag]:
        parser.error(f"{unknown[0]} is neither an option nor of the form --config.KEY=VALUE")
    if any(count is not None and count < 1 for count in (args.layers, args.gpus)):
        parser.error("--layers and --gpus must be at least 1")
    overrides = dict(flag.removeprefix("--config.").split("=", 1) for flag in flags)
    with tempfile.TemporaryDirectory() as folder:
        return console.run_command(lambda: _estimate(args, overrides, Path(folder)))


def _estimate(args: argparse.Namespace, overrides: dict[str, str], folder: Path) -> None:
    name = published(args.name)
    start_without_gpu()
    gpus = args.gpus or GPUS[name]
    run = AbstractRun(name, gpus, write_inputs(name, folder, args.layers, longest=args.longest) | overrides, folder)
    if unknown := set(args.objective or ()) - set(run.mix):
        raise UserError(f"{name} has no objective {min(unknown)}. Give one of {', '.join(run.mix)}.")
    log.info(f"{ASSUMPTIONS}\n\n{name} on {gpus} x H100, with {run.settings.packs_per_step} pack(s) a step")

    steps, own = {}, {}
    for objective in args.objective or run.mix:
        step = steps[objective] = run.step(objective)
        own[objective] = summary({objective: step}, run.mix)
        log.info(f"\n{objective}: a pack is {run.tasks[objective].shape}\n{_FIGURES.format(**own[objective])}")
        for caveat in sorted(step.program.launches.caveats):
            log.info(f"  {caveat}")
        if args.kernels:
            log.info(f"\n{kernel_table(step.program.launches.kernels)}")
        if args.hlo:
            args.hlo.mkdir(parents=True, exist_ok=True)
            files.write_text(args.hlo / f"{name.replace(':', '-')}-{objective}.hlo", step.program.text)
    mean = summary(steps, run.mix)
    if len(steps) > 1:
        log.info(f"\nA mean step, by the preset's mix of objectives:\n{_FIGURES.format(**mean)}")
    facts = {"preset": name, "estimate_for": "H100", "gpus": gpus, "layers": args.layers}
    facts |= {"longest": args.longest, "overrides": overrides}
    objectives = {objective: _rounded(figures) for objective, figures in own.items()}
    print(json.dumps(facts | _rounded(mean) | {"objectives": objectives}))


def _rounded(figures: dict[str, float]) -> dict[str, float]:
    return {key: round(value, 3) for key, value in figures.items()}


if __name__ == "__main__":
    sys.exit(main())
