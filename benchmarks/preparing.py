"""The `prepare` case: from JPEG files to regions, against transformers' DETR with the same weights and resolution."""

import contextlib
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from benchmarks import mkl
from benchmarks.flops import matmul_flops
from benchmarks.results import summarised
from vlp_jax.backbones.detr.model import DetrConfig
from vlp_jax.console import log
from vlp_jax.data.formats.paths import MediaFolder
from vlp_jax.errors import UserError
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.images import read_image
from vlp_jax.prepare.options import RegionSettings
from vlp_jax.prepare.regions import photo_source

# Like Flickr8k's. The counts fill our batches, as all but the last few of a shard are filled.
_SIZES = {(500, 333): 8, (500, 375): 8, (333, 500): 4, (375, 500): 4}


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """The baseline takes its best batch size, and stops at boxes and classes. We also pool each box's features."""
    on_cpu, settings, photos = jax.default_backend() == "cpu", RegionSettings(), scratch / "photos"
    names = _write_photos(photos, copies=1 if on_cpu else 32)
    job = {"model": str(scratch / "detr"), "photos": str(photos), "size": settings.size}
    log.info("Compiling and warming up both sides.")
    with _baseline(torch_python, job | {"device": "cpu" if on_cpu else "cuda"}) as process:
        versions = json.loads(process.stdout.readline())
        detector = Detector(str(job["model"]), settings)
        source = photo_source(MediaFolder(photos), detector)

        def ours() -> float:
            began = time.perf_counter()
            if any(isinstance(regions, str) for _, regions in list(source.extract(names))):
                raise RuntimeError("A photo could not be read.")
            return time.perf_counter() - began

        def theirs(batch_size: int) -> float:
            print(batch_size, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        ours()
        batch_sizes = (1, 4) if on_cpu else (16, 64)
        best = min(batch_sizes, key=theirs)
        flops = sum(_flops(detector.model.config, *read_image(photos / name, settings.size).size) for name in names)
        results = []
        for number in range(rounds):
            seconds, their_seconds = ours(), theirs(best)
            with jax.default_matmul_precision("float32"):
                ceiling = matmul_flops(np.dtype(np.float32), {})
            log.info(
                f"round {number + 1}: {len(names) / seconds:.2f} images/s against {len(names) / their_seconds:.2f}"
            )
            results.append(
                {
                    "ratio": their_seconds / seconds,
                    "per_second": len(names) / seconds,
                    "baseline_per_second": len(names) / their_seconds,
                    "ceiling_share": flops / seconds / ceiling,
                    "ceiling_gflops": ceiling / 1e9,
                }
            )
    return summarised(results) | versions | {"unit": "images", "size": settings.size, "baseline_batch": best}


@contextlib.contextmanager
def _baseline(python: str, job: dict[str, Any]) -> Iterator[Any]:
    if subprocess.run([python, "-c", "import torch, transformers"], capture_output=True).returncode:
        raise UserError(f"{python} lacks the bench extra. Run `make baselines`, or give --torch-python.")
    command, root = [python, "-m", "benchmarks.torch_detr", json.dumps(job)], Path(__file__).parent.parent
    pipe, variables = subprocess.PIPE, mkl.unhindered(Path(job["photos"]).parent)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=root, env=variables) as process:
        yield process


def _write_photos(folder: Path, copies: int) -> list[str]:
    """Smooth colours under some grain, which gives files of a photo's size."""
    folder.mkdir()
    rng, names = np.random.default_rng(0), []
    sizes = [size for size, count in _SIZES.items() for _ in range(copies * count)]
    for number, (width, height) in enumerate(rng.permutation(sizes).tolist()):
        smooth = Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize((width, height))
        pixels_HW3 = np.asarray(smooth) + rng.normal(0, 12, (height, width, 1))
        names.append(f"{number}.jpg")
        Image.fromarray(pixels_HW3.clip(0, 255).astype(np.uint8)).save(folder / names[-1], quality=95)
    return names


def _flops(config: DetrConfig, width: int, height: int) -> float:
    """Of the convolutions and products that an image needs without padding, each computed directly."""

    def cells(stride: int) -> int:
        return -(-width // stride) * -(-height // stride)

    products, channels, stride = cells(2) * 7 * 7 * 3 * config.stem_width, config.stem_width, 4
    for number, stage in enumerate(config.stages):
        for block in range(stage.blocks):
            products += cells(stride) * channels * stage.inner_width
            stride *= 2 if number and not block else 1
            shortcut = 0 if block else channels * stage.width
            products += cells(stride) * (stage.inner_width * (9 * stage.inner_width + stage.width) + shortcut)
            channels = stage.width
    size, seen, queries = config.width, cells(stride), config.queries
    encoder = 2 * seen * size * (2 * size + seen + config.encoder.mlp_width)
    decoder = 2 * size * (queries * (3 * size + queries + seen + config.decoder.mlp_width) + seen * size)
    return 2.0 * (products + seen * channels * size + config.encoder.layers * encoder + config.decoder.layers * decoder)
