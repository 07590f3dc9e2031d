"""Says, with no GPU, whether the published presets fit an 80 GB card, and which settings make them fit 24 GB.

Each is compiled for an H100, at its published number of GPUs, with every example as long as it allows.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.h100.compiler import start_without_gpu, usable_bytes
from benchmarks.h100.estimate import AbstractRun
from benchmarks.h100.workloads import GPUS, WORKLOADS, Overrides, published, write_inputs
from benchmarks.table import markdown
from vlp_jax import console
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.train.settings import Settings

LARGE_CARD_GB, SMALL_CARD_GB = 80, 24
_HEADINGS = ("Preset", "GPUs", "Estimated GB on an 80 GB card", "Settings for 24 GB", "Estimated GB with them")


def savings(settings: Settings, gpus: int) -> Iterator[Overrides]:
    """Yield changes of settings that save more and more memory. Those that leave the results alone come first."""
    if settings.packs_per_step > gpus:  # A smaller card takes fewer packs at once by itself.
        yield {}
    changes: Overrides = {"remat": True}
    yield changes
    if gpus > 1:
        changes = changes | {"fsdp": True}
        yield changes
    for parts in range(2, settings.examples_per_pack + 1):
        if settings.examples_per_pack % parts:
            continue
        smaller: Overrides = {"examples_per_pack": settings.examples_per_pack // parts}
        if not settings.examples_per_step:
            smaller["packs_per_step"] = settings.packs_per_step * parts
        if divisor := settings.optimizer.pack_mean_divisor:
            smaller["optimizer.pack_mean_divisor"] = divisor * parts
        yield changes | smaller


def first_that_fits(candidates: Iterator[Overrides], needed: Callable[[Overrides], int]) -> tuple[Overrides, int]:
    """Return the first change with which a step fits the small card, and its bytes."""
    for changes in candidates:
        if (size := needed(changes)) <= usable_bytes(SMALL_CARD_GB):
            return changes, size
    raise UserError(f"No settings make it fit {SMALL_CARD_GB} GB.")


def _row(name: str, folder: Path) -> tuple[str, ...]:
    inputs, gpus = write_inputs(name, folder, longest=True), GPUS[name]

    def planned(changes: Overrides, card_gb: int) -> AbstractRun:
        return AbstractRun(name, gpus, inputs | changes, folder, card_gb)

    def needed(run: AbstractRun) -> int:
        return run.memory_bytes(WORKLOADS[name.partition(":")[0]].largest or next(iter(run.mix)))

    as_published = planned({}, LARGE_CARD_GB)
    size = needed(as_published)
    if size > usable_bytes(LARGE_CARD_GB):
        raise UserError(f"{name} needs {size / 1e9:.1f} GB, which an {LARGE_CARD_GB} GB card does not give JAX.")
    changes: Overrides = {}
    small_size = size
    if size > usable_bytes(SMALL_CARD_GB):
        candidates = savings(as_published.settings, gpus)
        changes, small_size = first_that_fits(candidates, lambda changes: needed(planned(changes, SMALL_CARD_GB)))
    flags = " ".join(f"`{key}={value}`" for key, value in changes.items()) or "the same"
    return f"`{name}`", str(gpus), f"{size / 1e9:.1f}", flags, f"{small_size / 1e9:.1f}"


def _survey(names: list[str]) -> None:
    presets = [published(name) for name in names] or list(GPUS)
    start_without_gpu()
    rows = []
    for name in presets:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(_row(name, Path(folder)))
        log.info(f"Result: {' | '.join(rows[-1])}")
    log.info(f"\n{markdown(_HEADINGS, rows)}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100.fit", description=__doc__)
    parser.add_argument("names", metavar="NAME[:PRESET]", nargs="*", help="default: every published preset")
    args = parser.parse_args(argv)
    return console.run_command(lambda: _survey(args.names))


if __name__ == "__main__":
    sys.exit(main())
