"""The PyTorch side of a benchmark: its process, and batches padded as the originals pad them."""

import contextlib
import dataclasses
import json
import math
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import flickr_like, mkl
from benchmarks.trial import Trial, accelerated
from vlp_jax.console import log
from vlp_jax.data.streams import PackPlan
from vlp_jax.errors import UserError
from vlp_jax.precision import activation_dtype
from vlp_jax.regiontext.tasks import PairTask

Batch = dict[str, np.ndarray]

_ATTEMPTS = 3
_VERSION = "import importlib.metadata as m; m.version('transformers'); print(m.version('torch'))"


@dataclasses.dataclass(frozen=True)
class Call:
    """A piece of the baseline's work. Its seconds for a unit of the case are the weighted sum over a turn's calls."""

    task: str
    batches: Sequence[Batch]
    weight: float = 1.0
    repeats: int = 1
    decoded: int | None = None  # the tokens that every sequence must have
    update_share: float = 1.0  # of the optimiser's time that counts, if the call is a part of a step
    variant: str = ""  # names a further baseline, which has ratios of its own


class Baseline:
    latest: dict[str, float]  # answer, whose memory and compilation figures cover all calls so far

    def __init__(self, process: Any, scratch: Path, version: str) -> None:
        self._process, self._scratch, self.version = process, scratch, version

    def run(self, call: Call, compiled: bool = False, repeats: int = 1) -> dict[str, float]:
        paths = [str(self._scratch / f"batch{number}.npz") for number in range(len(call.batches))]
        for path, batch in zip(paths, call.batches, strict=True):
            np.savez(path, **batch)  # type: ignore[arg-type]
        request = {"task": call.task, "paths": paths, "compiled": compiled, "repeats": repeats}
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"The baseline ended with status {self._process.wait()} in {call.task}.")
        self.latest = answer = json.loads(line)
        if not math.isfinite(answer["result"]):
            raise RuntimeError(f"The baseline's {call.task} was not finite.")
        if call.decoded not in (None, answer.get("fewest_tokens")):
            raise RuntimeError(f"The baseline must decode {call.decoded} tokens, not {answer['fewest_tokens']:.0f}.")
        return answer

    def seconds(self, call: Call, compiled: bool) -> float:
        """Without loading, and of a run in which nothing was compiled."""
        if accelerated():  # Its libraries choose kernels and claim memory for each new shape.
            self.run(call, compiled)
        for _ in range(_ATTEMPTS):
            answer = self.run(call, compiled, call.repeats)
            if not answer["new_graphs"]:
                return answer["seconds"] - (1 - call.update_share) * answer.get("update_seconds", 0)
            log.info(f"The baseline compiled during {call.task}, which is timed again.")
        raise RuntimeError(f"The baseline compiled in each of {_ATTEMPTS} runs of {call.task}.")

    def release(self) -> None:
        self.run(Call("release", ()))


@contextlib.contextmanager
def baseline(trial: Trial, model: str, content: flickr_like.Content = flickr_like.CLASSIFIED) -> Iterator[Baseline]:
    """Returns at once, while the process still builds its model."""
    sizes = {
        "model": model,
        "vocab_size": content.vocab_size,
        "feature_width": flickr_like.FEATURE_WIDTH,
        "classes": content.classes,
        "layers": trial.layers,
        "device": "cuda" if accelerated() else "cpu",
        "dtype": activation_dtype(trial.overrides.get("precision", "auto")).name,
        "compiled": trial.compiled,
    }
    python, root = trial.torch_python, Path(__file__).parent.parent
    found = subprocess.run([python, "-c", _VERSION], capture_output=True, text=True)
    if found.returncode:
        raise UserError(f"{python} lacks the bench extra. Run `make baselines`, or give --torch-python.")
    command = [python, "-m", "benchmarks.torch_worker", json.dumps(sizes)]
    pipe, variables = subprocess.PIPE, mkl.unhindered(trial.scratch)
    with subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, cwd=root, env=variables) as process:
        try:
            yield Baseline(process, trial.scratch, found.stdout.strip())
        except BaseException:
            process.kill()
            raise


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
