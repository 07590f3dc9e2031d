"""The `search` case: one exact query over a million 768-wide vectors, against one pass over their bytes."""

import functools
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import flickr_like
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from vlp_jax.console import log
from vlp_jax.inference import storage
from vlp_jax.metrics.retrieval import nearest
from vlp_jax.search import Index
from vlp_jax.weights.folder import Model, save_model

_VECTORS, _WIDTH, _REPEATS = 1_000_000, 768, 5
_QUERY = " ".join(f"w{piece}" for piece in range(200, 212))


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Time a query. The baseline is the quicker of two passes over the mapped file: a maximum, and a product."""
    log.info("Writing an index of random vectors.")
    vectors = _write_index(scratch, layers)
    index = Index(scratch / "index")
    query = np.array(vectors[0])
    timed: dict[str, Callable[[], object]] = {
        "seconds": functools.partial(index.search, _QUERY),
        "scan_seconds": functools.partial(nearest, query, vectors, 10),
        "maximum_seconds": vectors.view(np.uint32).max,
        "product_seconds": functools.partial(np.dot, vectors, query),
    }
    results = []
    for _ in range(rounds):
        times = {name: _median_seconds(function) for name, function in timed.items()}
        results.append({"ratio": min(times["maximum_seconds"], times["product_seconds"]) / times["seconds"]} | times)
    tracemalloc.start()
    index.search(_QUERY)
    memory = {
        "query_megabytes": round(tracemalloc.get_traced_memory()[1] / 1e6, 1),
        "mapped_megabytes": vectors.nbytes / 1e6,
    }
    return summarised(results) | memory | {"vectors": _VECTORS, "layers": layers}


def _median_seconds(function: Callable[[], object]) -> float:
    function()
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def _write_index(scratch: Path, layers: int) -> np.ndarray:
    """Write an index of random vectors with an untrained model of the base size, and return its mapped vectors."""
    base = BaseModel("retrieval", *flickr_like.write(scratch, flickr_like.VAL), layers)
    folder = scratch / "index"
    save_model(Model(base.card, jax.device_get(base.params)), folder / storage.MODEL)
    source = storage.SourceInfo(str(scratch), False, ["pictures"], None)
    manifest = storage.IndexManifest(_WIDTH, None, "", source, storage.TableInfo(storage.IMAGES, _VECTORS))
    images = storage.TableFiles(folder, storage.IMAGES, _WIDTH)
    images.write_records(f"{number}.jpg" for number in range(_VECTORS))
    rng = np.random.default_rng(0)
    images.write_vectors(rng.random(_WIDTH, np.float32) - 0.5 for _ in range(_VECTORS))
    manifest.save(folder)
    return storage.open_snapshot(folder).images.vectors
