"""The PyTorch side of a benchmark: its process, and batches padded as the originals pad them."""

import contextlib
import json
import math
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import flickr_like
from vlp_jax.data.streams import PackPlan
from vlp_jax.errors import UserError
from vlp_jax.imagetext.tasks import PairTask
from vlp_jax.train.precision import activation_dtype

Batch = dict[str, np.ndarray]


class Baseline:
    def __init__(self, process: Any, scratch: Path) -> None:
        self._process, self._scratch = process, scratch
        self.version: str = json.loads(process.stdout.readline())["torch"]

    def run(self, task: str, *batches: dict[str, Any]) -> float:
        """Returns the seconds that it took, without loading."""
        return self.answer(task, *batches)["seconds"]

    def answer(self, task: str, *batches: dict[str, Any]) -> dict[str, float]:
        paths = [str(self._scratch / f"batch{number}.npz") for number in range(len(batches))]
        for path, batch in zip(paths, batches, strict=True):
            np.savez(path, **batch)
        print(json.dumps([task, *paths]), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        if not math.isfinite(answer["result"]):
            raise RuntimeError(f"The baseline's {task} was not finite.")
        return answer


@contextlib.contextmanager
def baseline(
    python: str, model: str, layers: int, scratch: Path, content: flickr_like.Content = flickr_like.CLASSIFIED
) -> Iterator[Baseline]:
    sizes = {
        "model": model,
        "vocab_size": content.vocab_size,
        "feature_width": flickr_like.FEATURE_WIDTH,
        "classes": content.classes,
        "layers": layers,
        "device": "cpu" if jax.default_backend() == "cpu" else "cuda",
        "dtype": activation_dtype("auto").name,
    }
    if subprocess.run([python, "-c", "import torch, transformers"], capture_output=True).returncode:
        raise UserError(f"{python} lacks the bench extra. Run pip install '.[bench]', or give --torch-python.")
    command, root = [python, "-m", "benchmarks.torch_worker", json.dumps(sizes)], Path(__file__).parent.parent
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=root) as process:
        yield Baseline(process, scratch)


def token_buckets(task: PairTask, size: int, rng: np.random.Generator) -> list[dict[str, np.ndarray]]:
    """The original's batches of one bucket: sorted by length, cut into equal parts, the remainder dropped."""
    drawn = task.draw(rng.permutation(len(task)), rng)
    order = np.argsort(-drawn["joint"], kind="stable")
    parts = order[: len(order) // size * size].reshape(-1, size)
    return [{name: column[part] for name, column in drawn.items()} for part in parts]


def collate(task: PairTask, drawn: dict[str, np.ndarray], rng: np.random.Generator) -> Batch:
    """The examples, masked as ours are, and padded to the longest."""
    examples: list[Any] = task.sample(PackPlan(drawn, {}), rng)
    batch = {
        "ids": padded_rows([e.ids for e in examples], np.int64),
        "text_mask": padded_rows([np.ones(len(e.ids)) for e in examples], np.int64),
        "features": padded_rows([e.regions.features_RD for e in examples], np.float32),
        "geometry": padded_rows([e.regions.geometry_R7 for e in examples], np.float32),
        "region_mask": padded_rows([np.ones(len(e.regions)) for e in examples], np.int64),
        "image": np.array([e.image for e in examples], np.int64),
        "match": np.array([e.image == e.described for e in examples], np.int64),
    }
    if not task.view.masked:
        return batch
    positions = [e.scored for e in examples]
    scored = np.repeat(np.arange(len(examples)), list(map(len, positions))), np.concatenate(positions)
    if task.view.masked == "text":
        batch["labels"] = np.full_like(batch["ids"], -1)
        batch["labels"][scored] = np.concatenate([e.labels for e in examples])
        return batch
    batch["hidden"] = np.zeros(batch["features"].shape[:2], bool)
    batch["hidden"][scored] = True
    rows = [e.regions.class_probs_RC if task.view.class_probs else e.regions.features_RD for e in examples]
    batch["targets"] = padded_rows(rows, np.float32)[scored]
    batch["features"][scored] = 0
    return batch


def padded_rows(rows: Sequence[np.ndarray], dtype: Any, empty: int = 0) -> np.ndarray:
    padded = np.full((len(rows), max(map(len, rows)), *rows[0].shape[1:]), empty, dtype)
    for i, row in enumerate(rows):
        padded[i, : len(row)] = row
    return padded
