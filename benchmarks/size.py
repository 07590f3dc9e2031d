"""Start-up time and memory on a large data set: python -m benchmarks.size 10000000"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.flickr_like import CLASSIFIED, write_vocabulary
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import DatasetWriter, StoredExample

_SHARD, _WIDTH, _CLASSES = 4096, 2, 2  # Real features would take terabytes, and start-up reads none.
_CAPTIONS_OF_FOUR_IMAGES = (1, 1, 3, 5)  # The published mix has about 2.3 for an image.
_EARLY, _EVERY = 200, 1000  # the steps at which memory is read


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the run.", allow_abbrev=False)
    parser.add_argument("captions", type=int)
    parser.add_argument("--steps", type=int, default=_EVERY, help="of the later start (default: %(default)s)")
    args, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        flags = [f"--config.{key}={value}" for key, value in _write(folder, args.captions).items()]
        first, later = (_start(folder, steps, [*flags, *more]) for steps in (1, max(2, args.steps)))
        index = sum(path.stat().st_size for path in (folder / "cache" / "index").rglob("*.npy"))
    print(json.dumps({"captions": args.captions, "index_gb": round(index / 1e9, 3), "first": first, "later": later}))
    return 0


def _write(folder: Path, captions: int) -> dict[str, object]:
    words, rng = np.array(write_vocabulary(folder / "vocab", CLASSIFIED.vocab_size), object), np.random.default_rng(0)
    regions = [Regions(np.ones((n, _WIDTH)), np.zeros((n, 4)), np.full((n, _CLASSES), 0.5)) for n in range(101)]

    def images(start: int, count: int) -> list[StoredExample]:
        """With Flickr8k's lengths."""
        boxes = np.clip(np.round(rng.lognormal(np.log(9.9), 1.335, count)), 10, 100).astype(int)
        own = np.resize(_CAPTIONS_OF_FOUR_IMAGES, count)
        lengths = np.clip(np.round(rng.gamma(9, 12.5 / 9, own.sum())), 2, 60).astype(int)
        texts = map(" ".join, np.split(rng.choice(words, lengths.sum()), lengths.cumsum()[:-1]))
        return [
            StoredExample(str(name), regions[size], {f"{name}#{i}": next(texts) for i in range(many)})
            for name, size, many in zip(range(start, start + count), boxes, own, strict=True)
        ]

    total = round(captions / np.mean(_CAPTIONS_OF_FOUR_IMAGES))
    writer, starts = (
        DatasetWriter(folder / "data", FeatureInfo("random", _WIDTH, _CLASSES), ""),
        range(0, total, _SHARD),
    )
    for number, start in enumerate(starts):
        writer.write_shard("train", number, images(start, min(_SHARD, total - start)))
    writer.write_shard("val", 0, images(total, 100))
    writer.finish({"train": len(starts), "val": 1})
    return {"data.path": folder / "data", "tokenizer": folder / "vocab"}


def _start(folder: Path, steps: int, flags: list[str]) -> dict[str, float]:
    """Of a tiny LightningDOT with all four objectives, which is killed after `steps`."""
    tiny = {"width": 8, "layers": 1, "heads": 1, "ffn_width": 8}
    settings = {"model.text": tiny, "model.image": tiny, "steps": 10**6, "log_every": 1, "eval_every": 0}
    flags = [*(f"--config.{key}={value}" for key, value in (settings | {"checkpoint_every": 0}).items()), *flags]
    command = [sys.executable, "-m", "vlp_jax.main", "--config=pretrain", f"--workdir={folder / str(steps)}", *flags]
    environment, began, figures = os.environ | {"VLP_JAX_CACHE": str(folder / "cache")}, time.monotonic(), {}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        for step, _ in enumerate((line for line in process.stdout if line.startswith("step ")), 1):
            if step in (1, _EARLY) or step % _EVERY == 0:
                used = psutil.Process(process.pid).memory_info()
                figures[f"seconds_to_step_{step}"] = round(time.monotonic() - began, 1)
                figures[f"unmapped_gb_at_step_{step}"] = round((used.rss - used.shared) / 1e9, 3)
            if step == steps:
                status = Path(f"/proc/{process.pid}/status").read_text()
                process.kill()
                return figures | {"peak_gb": round(int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9, 3)}
    sys.exit("The run failed.")


if __name__ == "__main__":
    sys.exit(main())
