"""The `pretrain` case: LightningDOT at base size, one published micro-batch a step, in the published task mix."""

import contextlib
import json
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import flickr_like
from vlp_jax.console import log
from vlp_jax.data.streams import PackPlan, PackStream
from vlp_jax.errors import UserError
from vlp_jax.models import parameters
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig
from vlp_jax.recipes.lightningdot.packs import Example
from vlp_jax.recipes.lightningdot.pretrain import Pretrain
from vlp_jax.recipes.lightningdot.settings import PretrainSettings
from vlp_jax.train import config, mesh
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.step import Stepper

_CYCLE = ("itm", "mlm", "itm", "mrfr", "itm", "mlm", "itm", "mrckl")  # 16 : 8 : 4 : 4


class Ours:
    """The `base` preset's own recipe, packer and step, from random weights."""

    def __init__(self, data: Path, vocab: Path, layers: int) -> None:
        overrides = {"data.path": str(data), "tokenizer": str(vocab), "model.text.init": "", "packs_per_step": 1}
        overrides |= {"model.text.layers": layers, "model.image.layers": layers}
        self.settings = config.check_settings(PretrainSettings, config.read_config("pretrain:base", overrides))
        self.recipe = Pretrain(self.settings, Pretrain.starting_model(self.settings).card)
        self.tasks: dict[str, Any] = {source.objective: source.task for source in self.recipe.sources()}
        self._streams = {name: PackStream(task, name, self.settings.seed) for name, task in self.tasks.items()}
        self._cursors = {name: stream.first_epoch() for name, stream in self._streams.items()}
        self._mesh = mesh.make_mesh(1)
        params = parameters.complete(self.recipe.model, {}, self.settings.seed, mesh.replicated(self._mesh))
        roles = {path: self.recipe.role(path) for path in params}
        self._stepper = Stepper(self.recipe.objectives, roles, self.settings, self._mesh)
        self._state = self._stepper.initial_state(params)

    def step(self, objective: str) -> tuple[float, PackPlan]:
        stream, cursor = self._streams[objective], next(self._cursors[objective])
        packs = jax.block_until_ready(mesh.deal([stream.load(cursor)], self._mesh))
        began = time.perf_counter()
        self._state, report = jax.block_until_ready(self._stepper.steps[objective](self._state, packs))
        seconds = time.perf_counter() - began
        if report.skipped:
            raise RuntimeError(f"Our {objective} step was not finite.")
        return seconds, stream.plan(cursor)

    def fill(self) -> float:
        """Over a whole epoch of each objective, part-empty last packs included, weighted by the mix."""
        tokens = slots = 0.0
        for name, stream in self._streams.items():
            tokens += _CYCLE.count(name) * statistics.fmean(stream.plan(c).tokens for c in stream.first_epoch())
            slots += _CYCLE.count(name) * stream.task.shape.slots
        return tokens / slots


def measure(rounds: int, layers: int, torch_python: str) -> dict[str, Any]:
    mesh.cache_compilations()
    with tempfile.TemporaryDirectory() as scratch, _baseline(torch_python, layers, Path(scratch)) as (theirs, torch):
        log.info("Writing the data, then compiling and warming up both sides.")
        ours = Ours(*flickr_like.write(Path(scratch)), layers)
        rng = np.random.default_rng(0)
        batches = _token_buckets(ours.tasks["itm"], ours.settings.examples_per_pack, rng)
        for objective in dict.fromkeys(_CYCLE):
            ours.step(objective)
            theirs(objective, _collate(ours.tasks[objective], batches[-1], rng))
        results = [_round(ours, theirs, batches, number, rounds, rng) for number in range(rounds)]

    def median(key: str) -> float:
        return round(statistics.median(result[key] for result in results), 3)

    return {key: median(key) for key in results[0]} | {
        "ratio_spread": [round(extreme(result["ratio"] for result in results), 3) for extreme in (min, max)],
        "fill": round(ours.fill(), 4),
        "layers": layers,
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "torch": torch,
    }


def _round(
    ours: Ours, theirs: Callable[..., float], batches: list[np.ndarray], number: int, rounds: int, rng: Any
) -> dict[str, float]:
    """The original's batches run from long to short, so a round takes evenly spaced ones; times are per real token."""
    totals: dict[str, float] = dict.fromkeys(("ours", "theirs", "tokens", "slots", "our_tokens", "flops"), 0.0)
    spaced = (np.arange(len(_CYCLE)) + (number + 0.5) / rounds) / len(_CYCLE)
    for objective, place in zip(_CYCLE, rng.permutation(spaced), strict=True):
        batch = _collate(ours.tasks[objective], batches[int(place * len(batches))], rng)
        totals["theirs"] += theirs(objective, batch)
        totals["tokens"] += batch["text_mask"].sum() + batch["region_mask"].sum()
        totals["slots"] += batch["text_mask"].size + batch["region_mask"].size
        seconds, plan = ours.step(objective)
        totals["ours"] += seconds
        totals["our_tokens"] += plan.tokens
        totals["flops"] += _needed_flops(ours.recipe.model.config, objective, plan)
    our_speed, their_speed = totals["our_tokens"] / totals["ours"], float(totals["tokens"]) / totals["theirs"]
    ceiling = _matmul_flops(activation_dtype(ours.settings.precision))
    log.info(f"round {number + 1}: {our_speed:,.0f} tokens/s against {their_speed:,.0f}")
    return {
        "ratio": our_speed / their_speed,
        "ceiling_share": totals["flops"] / totals["ours"] / ceiling,
        "tokens_per_second": our_speed,
        "baseline_tokens_per_second": their_speed,
        "baseline_fill": float(totals["tokens"] / totals["slots"]),
        "ceiling_gflops": ceiling / 1e9,
    }


@contextlib.contextmanager
def _baseline(python: str, layers: int, scratch: Path) -> Iterator[tuple[Callable[..., float], str]]:
    """Yields a function that times one PyTorch step, and PyTorch's version."""
    sizes = {
        "vocab_size": flickr_like.VOCAB_SIZE,
        "feature_width": flickr_like.FEATURE_WIDTH,
        "classes": flickr_like.CLASSES,
        "layers": layers,
        "device": "cpu" if jax.default_backend() == "cpu" else "cuda",
        "dtype": activation_dtype("auto").name,
    }
    if subprocess.run([python, "-c", "import torch, transformers"], capture_output=True).returncode:
        raise UserError(f"{python} lacks the bench extra. Run pip install '.[bench]', or give --torch-python.")
    command = [python, str(Path(__file__).with_name("torch_pretrain.py")), json.dumps(sizes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(line: str = "") -> dict[str, Any]:
            assert process.stdin and process.stdout
            print(line, end="", file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        def step(objective: str, batch: dict[str, Any]) -> float:
            np.savez(scratch / "batch.npz", **batch)
            answer = ask(f"{objective} {scratch / 'batch.npz'}\n")
            if not math.isfinite(answer["loss"]):
                raise RuntimeError(f"The baseline's {objective} step was not finite.")
            return answer["seconds"]

        yield step, ask()["torch"]


def _token_buckets(task: Any, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The original's batches of one bucket: sorted by length, cut into equal parts, the remainder dropped."""
    order = rng.permutation(len(task))
    drawn = task.draw(order, rng)
    order = order[np.argsort(-(drawn["text"] + drawn["regions"]), kind="stable")]
    return list(order[: len(order) // size * size].reshape(-1, size))


def _collate(task: Any, chosen: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The examples, masked as ours are, and padded to the longest as the original does."""
    plan = PackPlan(task.draw(chosen, rng), {"text": np.zeros(len(chosen))})
    examples: list[Any] = task.sample(plan, rng)
    batch = {
        "ids": _padded([e.ids for e in examples], np.int64),
        "text_mask": _padded([np.ones(len(e.ids)) for e in examples], np.int64),
        "features": _padded([e.regions.features_RD for e in examples], np.float32),
        "geometry": _padded([e.regions.geometry_R7 for e in examples], np.float32),
        "region_mask": _padded([np.ones(1 + len(e.regions)) for e in examples], np.int64),
    }
    if task.view.masked == "text":
        batch["labels"] = np.full_like(batch["ids"], -1)
        batch["labels"][_scored(examples)] = np.concatenate([e.labels for e in examples])
    elif task.view.masked:
        batch["hidden"] = np.zeros(batch["features"].shape[:2], bool)
        batch["hidden"][_scored(examples)] = True
        probs = _padded([e.regions.class_probs_RC for e in examples], np.float32)
        batch["targets"] = (probs if task.view.class_probs else batch["features"])[batch["hidden"]]
        batch["features"][batch["hidden"]] = 0
    return batch


def _scored(examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    positions = [np.asarray(example.scored) for example in examples]
    return np.repeat(np.arange(len(examples)), [len(p) for p in positions]), np.concatenate(positions)


def _padded(rows: Sequence[np.ndarray], dtype: Any) -> np.ndarray:
    padded = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), dtype)
    for i, row in enumerate(rows):
        padded[i, : len(row)] = row
    return padded


def _needed_flops(model: TwoTowerConfig, objective: str, plan: PackPlan) -> float:
    """Of the matrix products that real tokens need, forward and backward."""
    width, examples = model.text.width, plan.examples
    scored = int(plan.drawn["scored"].sum()) if "scored" in plan.drawn else 0
    products = 0.0  # multiply-adds of the forward pass
    for stream, tower in (("text", model.text), ("regions", model.image)):
        lengths = plan.drawn[stream].astype(float)
        read = scored if scored and (stream == "text") == (objective == "mlm") else examples
        whole = tower.layers - 1  # The last layer needs keys and values everywhere, and the rest only where it is read.
        products += tower.layers * lengths.sum() * 2 * width**2
        products += (whole * lengths.sum() + read) * (2 * width**2 + 2 * width * tower.ffn_width)
        products += (whole * (lengths**2).sum() + read * lengths.mean()) * 2 * width
    outputs = {"mlm": model.image.vocab_size, "mrfr": model.feature_width, "mrckl": model.classes}
    products += (
        scored * width * (width + outputs[objective]) if scored else examples * 4 * width * (width + model.project_dim)
    )
    feature_products = (plan.drawn["regions"].sum() - examples) * float(model.feature_width * width)
    return 6 * products + 4 * feature_products  # Features need no gradient.


def _matmul_flops(dtype: np.dtype) -> float:
    """The best rate of a large matrix product."""
    size = 4096 if jax.default_backend() == "cpu" else 8192
    matrix, product = jnp.ones((size, size), dtype), jax.jit(jnp.matmul)
    times = []
    for _ in range(4):
        began = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)
