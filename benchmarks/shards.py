"""The `shards` case: the peak memory of `prepare` and `index` on Parquet and tar files, at two sizes.

`prepare` keeps only the pictures, and `index` has a tiny model, so that a network's memory hides nothing.
"""

import collections
import io
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from benchmarks.results import rounded
from vlp_jax.console import log

_SIZES = (2000, 20_000)  # pictures, each time in one file
_ROW_GROUP = 100  # as the hub writes pictures
_MEASURED = """
import sys
from benchmarks.memory import peak_resident_bytes
from vlp_jax import cli
status = cli.main(sys.argv[1:])
print(peak_resident_bytes())
sys.exit(status)
"""


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """Run each command once. The ratio is the lowest of the small source's peak divided by the large one's."""
    model = str(scratch / "model")
    briefly = "--config.steps=2", "--config.optimizer.warmup_steps=1"
    _run(scratch, sys.executable, "-m", "vlp_jax.main", "--config=clip", f"--workdir={model}", *briefly)
    results: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for count in _SIZES:
        for suffix, write in (("parquet", _write_parquet), ("tar", _write_tar)):
            source = write(scratch / f"{count}.{suffix}", count)
            for name, *words in (("prepare", str(source), "--detector=none"), ("index", model, str(source))):
                began = time.perf_counter()
                printed = _run(scratch, sys.executable, "-c", _MEASURED, name, *words, f"--out={source}-{name}")
                peak = int(printed.split()[-1])
                figures = results[f"{name} {suffix}"]
                figures["source_mb"].append(round(source.stat().st_size / 1e6))
                figures["peak_mb"].append(round(peak / 1e6))
                figures["seconds"].append(rounded(time.perf_counter() - began))
                log.info(f"{name} {source.name}: {peak / 1e6:.0f} MB")
    ratio = min(figures["peak_mb"][0] / figures["peak_mb"][1] for figures in results.values())
    return {"ratio": rounded(ratio), "pictures": _SIZES} | results


def _run(scratch: Path, *command: str) -> str:
    root = Path(__file__).parent.parent
    variables = os.environ | {"VLP_JAX_CACHE": str(scratch / "cache")}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=root, env=variables).stdout


def _samples(count: int) -> Iterator[tuple[str, bytes, str]]:
    """Yield keys, JPEGs of about 55 kB that all differ, and captions."""
    rng = np.random.default_rng(0)
    for number in range(count):
        file = io.BytesIO()
        Image.fromarray(rng.integers(256, size=(256, 256, 3), dtype=np.uint8)).save(file, "JPEG", quality=90)
        yield f"{number:09d}", file.getvalue(), f"a red square and a blue triangle, which are picture number {number}"


def _write_parquet(path: Path, count: int) -> Path:
    rows = [{"image": {"bytes": jpeg, "path": f"{key}.jpg"}, "caption": text} for key, jpeg, text in _samples(count)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=_ROW_GROUP)
    return path


def _write_tar(path: Path, count: int) -> Path:
    with tarfile.open(path, "w") as tar:
        for key, jpeg, text in _samples(count):
            for name, data in ((f"{key}.jpg", jpeg), (f"{key}.txt", text.encode())):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return path
