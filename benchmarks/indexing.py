"""The `index` case: from JPEG files to a written index, against vectors from `transformers`. Both load SigLIP 2."""

import contextlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.against_float32 import Side, compare_sides
from benchmarks.photos import write_photos
from benchmarks.results import summarised
from benchmarks.script import script
from benchmarks.trial import accelerated
from vlp_jax import opening
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.console import log
from vlp_jax.precision import activation_dtype, auto_means, wants_int8


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Both sides decode the files. The baseline takes its best batch size, and only we write the vectors."""
    photos, paths = _write_photos(scratch)
    dtype = activation_dtype("auto").name
    ours = _indexer(photos, len(paths), "auto")

    log.info("Compiling and warming up both sides.")
    with script(torch_python, "torch_siglip", {"model": DEFAULT_MODEL, "dtype": dtype}, scratch) as baseline:
        versions = baseline.answer()

        def theirs(batch_size: int) -> float:
            return baseline.ask(["embed_pictures", paths, batch_size])

        ours()
        baseline.ask(["embed_pictures", paths[:4], 4])
        best = min((64, 256) if accelerated() else (2, 4, 8, 24), key=theirs)
        results = []
        for number in range(rounds):
            rate, their_rate = len(paths) / ours(), len(paths) / theirs(best)
            log.info(f"round {number + 1}: {rate:.2f} pictures/s against {their_rate:.2f}")
            results.append({"ratio": rate / their_rate, "per_second": rate, "baseline_per_second": their_rate})
    facts = {"unit": "pictures", "precision": "int8" if wants_int8() else dtype, "baseline_batch": best}
    return summarised(results) | versions | facts


def against_float32(rounds: int, scratch: Path) -> dict[str, Any]:
    """Compare our own two precisions."""
    photos, paths = _write_photos(scratch)

    def prepare(precision: str) -> Side:
        index = _indexer(photos, len(paths), precision)
        return lambda number: index() / len(paths)

    return compare_sides(prepare, rounds, "pictures")


def _write_photos(scratch: Path) -> tuple[Path, list[str]]:
    photos = scratch / "photos"
    return photos, [str(photos / name) for name in write_photos(photos, copies=128 if accelerated() else 1)]


def _indexer(photos: Path, count: int, precision: str) -> Callable[[], float]:
    """Load the model, and return a function that makes a new index of the photos and returns its seconds."""
    with contextlib.nullcontext() if precision == "auto" else auto_means(precision):
        model = opening.load_dual_encoder(DEFAULT_MODEL)
    numbers = itertools.count()

    def index() -> float:
        began = time.perf_counter()
        if len(model.index(photos, photos.with_name(f"{precision}-{next(numbers)}"))) != count:
            raise RuntimeError("A photo could not be read.")
        return time.perf_counter() - began

    return index
