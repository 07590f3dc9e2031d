"""The `prepare` case: from JPEG files to regions, against transformers' DETR with the same weights and resolution."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.flops import matmul_flops
from benchmarks.photos import write_photos
from benchmarks.results import summarised
from benchmarks.script import script
from vlp_jax.backbones.detr.model import DetrConfig
from vlp_jax.console import log
from vlp_jax.data.formats.paths import MediaFolder
from vlp_jax.prepare.detr import DetrDetector
from vlp_jax.prepare.images import read_image
from vlp_jax.prepare.options import RegionSettings
from vlp_jax.prepare.regions import photo_source


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    """The baseline takes its best batch size, and stops at boxes and classes. We also pool each box's features."""
    on_cpu, settings, photos = jax.default_backend() == "cpu", RegionSettings(), scratch / "photos"
    names = write_photos(photos, copies=1 if on_cpu else 32)
    job = {"model": str(scratch / "detr"), "photos": str(photos), "size": settings.size}
    log.info("Compiling and warming up both sides.")
    with script(torch_python, "torch_detr", job, scratch) as theirs:
        versions = theirs.answer()
        detector = DetrDetector(str(job["model"]), settings)
        extract = photo_source(MediaFolder(photos), detector).extract
        assert extract

        def ours() -> float:
            began = time.perf_counter()
            if any(isinstance(regions, str) for _, regions in list(extract(names))):
                raise RuntimeError("A photo could not be read.")
            return time.perf_counter() - began

        ours()
        batch_sizes = (1, 4) if on_cpu else (16, 64)
        best = min(batch_sizes, key=theirs.ask)
        flops = sum(_flops(detector.model.config, *read_image(photos / name, settings.size).size) for name in names)
        results = []
        for number in range(rounds):
            seconds, their_seconds = ours(), theirs.ask(best)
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
