"""The `search_command` case: a whole `vlp-jax search` process, against a script that only embeds the same query."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import mkl
from benchmarks.results import rounded, summarised
from benchmarks.script import require_bench_extra
from benchmarks.trial import accelerated
from vlp_jax import opening
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.console import log
from vlp_jax.inference import storage
from vlp_jax.precision import activation_dtype

_PHOTOS = 10_000
_QUERIES = (
    "a red kite",
    "two children on a swing",
    "a brown dog runs through deep snow",
    "three women in yellow raincoats wait for a bus in heavy rain",
)


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Time both processes from their start to their exit, with the default model in the page cache.

    Each side first runs once with empty caches. That is `first_seconds`, and is not a part of the ratio.
    """
    require_bench_extra(torch_python)
    vectors_ND = write_index(scratch / "index", _PHOTOS)
    caches = {"VLP_JAX_CACHE": str(scratch / "cache"), "JAX_COMPILATION_CACHE_DIR": str(scratch / "programs")}
    variables = mkl.unhindered(scratch) | caches
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    dtype = activation_dtype("auto").name
    versions: dict[str, str] = {}

    def timed(*command: str) -> tuple[float, Any]:
        began = time.perf_counter()
        root = Path(__file__).parent.parent
        output = subprocess.run(command, stdout=subprocess.PIPE, cwd=root, env=variables, check=True).stdout
        return time.perf_counter() - began, json.loads(output)

    def one_round(query: str) -> dict[str, float]:
        seconds, hits = timed(sys.executable, "-m", "vlp_jax.cli", "search", str(scratch / "index"), query, "--json")
        device = "cuda" if accelerated() else "cpu"
        their_seconds, answer = timed(torch_python, "-m", "benchmarks.torch_query", DEFAULT_MODEL, device, query)
        _require_same_scores(hits, vectors_ND @ answer.pop("vector"), tolerance=1e-4 if dtype == "float32" else 1e-2)
        versions.update(answer)
        log.info(f"{seconds:.2f} s against {their_seconds:.2f} s")
        return {"ratio": their_seconds / seconds, "seconds": seconds, "baseline_seconds": their_seconds}

    log.info("Running both sides once, to fill their caches.")
    first = one_round("a first query")
    results = [one_round(f"{_QUERIES[number % len(_QUERIES)]} {number}") for number in range(rounds)]
    return summarised(results) | versions | {"first_seconds": rounded(first["seconds"]), "precision": dtype}


def write_index(folder: Path, photos: int) -> np.ndarray:
    """Write an index of random unit vectors that names the default model, and return those vectors."""
    model = opening.load_dual_encoder(DEFAULT_MODEL)
    vectors_ND = np.random.default_rng(0).standard_normal((photos, model.width), np.float32)
    vectors_ND /= np.linalg.norm(vectors_ND, axis=1, keepdims=True)
    folder.mkdir()
    images = storage.TableFiles(folder, storage.IMAGES, model.width)
    images.write_records(f"{number}.jpg" for number in range(photos))
    images.write_vectors(vectors_ND)
    source = storage.SourceInfo(str(folder), False, ["pictures"], None)
    table = storage.TableInfo(storage.IMAGES, photos)
    kind = model.model.card.kind
    storage.IndexManifest(model.width, model.hub_model, model.identity, source, table, model_kind=kind).save(folder)
    return vectors_ND


def _require_same_scores(hits: list[dict[str, Any]], their_score_N: np.ndarray, tolerance: float) -> None:
    """Refuse to compare two sides that have not computed the same vector."""
    theirs_K = their_score_N[[int(Path(hit["image"]).stem) for hit in hits]]
    difference = np.abs(theirs_K - [hit["score"] for hit in hits]).max()
    if not difference <= tolerance:
        raise RuntimeError(f"Our scores differ from those of the baseline's vector by {difference:.2g}.")
