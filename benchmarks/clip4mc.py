"""The `clip4mc` and `clip4mc_reward` cases: ViT-B/16 on 16 frames of 160 x 256, with random weights."""

import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.baseline import Baseline, baseline
from benchmarks.flops import clip_flops, matmul_flops
from benchmarks.ours import BaseModel
from benchmarks.results import summarised
from benchmarks.training import Trainer
from vlp_jax.console import log
from vlp_jax.data.clip_pairs import CLIP_PIECES, of_merges
from vlp_jax.data.frames import USUAL_FRAMES, USUAL_SIZE, Frames, frame_info
from vlp_jax.data.layout import pad
from vlp_jax.data.store import CaptionedImage, DatasetWriter
from vlp_jax.search import VideoModel
from vlp_jax.train.precision import activation_dtype
from vlp_jax.weights.folder import Model

_CLIPS = _ENVIRONMENTS = 4
_PROMPTS, _REWARD_STEPS, _TRAINED_BLOCKS = 32, 4, 2
_PIECES = (10, 36)  # of a transcript, without its two marks


def measure(case: str, rounds: int, layers: int, torch_python: str, scratch: Path) -> dict[str, Any]:
    rng, trained = np.random.default_rng(0), min(layers, _TRAINED_BLOCKS)
    with baseline(torch_python, "Clip4mc", layers, scratch) as theirs:
        log.info("Writing the data, then compiling and warming up both sides.")
        frozen = dict.fromkeys(("video_freeze_layer", "text_freeze_layer"), 1 + layers - trained)
        data, vocab = _write(scratch, rng)
        base = BaseModel("clip4mc", data, vocab, layers, examples_per_pack=_CLIPS, **frozen)
        results = (
            _training(base, theirs, rounds, trained, rng) if case == "clip4mc" else _rewards(base, theirs, rounds, rng)
        )
    return summarised(results) | {"layers": layers, "torch": theirs.version}


def _training(base: BaseModel, theirs: Baseline, rounds: int, trained: int, rng: Any) -> list[dict[str, float]]:
    """Only our time includes the crop, which the original leaves to its loaders."""
    (name,), config, results = base.recipe.objectives, base.recipe.model.config, []
    ours = Trainer(base, (name,))
    task, image_tokens = ours.tasks[name], _CLIPS * config.frames * (1 + config.grid[0] * config.grid[1])
    for number in range(1 + rounds):
        seconds, plan = ours.step(name)
        pack = task.load(plan, rng)
        batch = {"video": _normalised(pack["frames"]), "text": pad(pack["ids"].T, config.positions, np.int64).T}
        their_seconds = theirs.run(name, batch | {"size": pack["entity_size"][:, None], "uniform": pack["swap_draw"].T})
        if not number:
            continue
        lengths, ceiling = pack["ids"].argmax(1) + 1, matmul_flops(activation_dtype(base.settings.precision))
        log.info(f"round {number}: {_CLIPS} clips in {seconds:.1f} s against {their_seconds:.1f}")
        results.append(
            {
                "ratio": their_seconds / seconds,
                "seconds": seconds,
                "baseline_seconds": their_seconds,
                "fill": float(image_tokens + lengths.sum()) / (image_tokens + pack["ids"].size),
                "baseline_fill": float(image_tokens + lengths.sum()) / (image_tokens + batch["text"].size),
                "ceiling_share": clip_flops(config, lengths, trained) / seconds / ceiling,
                "ceiling_gflops": ceiling / 1e9,
            }
        )
    return results


def _rewards(base: BaseModel, theirs: Baseline, rounds: int, rng: Any) -> list[dict[str, float]]:
    """Times are those of one step of all environments."""
    prompts, results = [_text(rng) for _ in range(_PROMPTS)], []
    weights: Any = jax.device_get(base.params)
    reward = VideoModel("the benchmark", Model(base.card, weights)).reward(prompts[0], prompts[1:])
    ids = np.array([pad(row, 77, np.int64) for row in base.recipe.tokenizer.encode(prompts, 77)])
    for number in range(1 + rounds):
        frames_ETHWC = rng.integers(256, size=(_ENVIRONMENTS, USUAL_FRAMES, *USUAL_SIZE, 3), dtype=np.uint8)
        whole, ours, cached = theirs.run("whole", {"video": _normalised(frames_ETHWC), "text": ids}), [], []
        for step in range(_REWARD_STEPS):
            cached.append(theirs.run("cached", {"video": _normalised(frames_ETHWC[:, step, None])}))
            began = time.perf_counter()
            reward.step(frames_ETHWC[:, step])
            ours.append(time.perf_counter() - began)
        if number:
            seconds, caching = statistics.fmean(ours), statistics.fmean(cached)
            log.info(f"round {number}: {seconds:.2f} s a step against {whole:.2f}, or {caching:.2f} with a cache")
            times = {"seconds": seconds, "baseline_seconds": whole, "cached_baseline_seconds": caching}
            results.append({"ratio": whole / seconds, "ratio_to_cached_baseline": caching / seconds} | times)
    return results


def _write(scratch: Path, rng: np.random.Generator) -> tuple[Path, Path]:
    """Random clips, and a made-up vocabulary of CLIP's size in which each letter is a piece."""
    symbols = of_merges([], "").vocab[:256]
    of_merges(list(itertools.islice(itertools.product(symbols, symbols), CLIP_PIECES - 514)), "").save(
        scratch / "vocab"
    )
    writer = DatasetWriter(scratch / "data", frame_info(USUAL_FRAMES, USUAL_SIZE), "benchmark")
    pixels = (rng.integers(256, size=(USUAL_FRAMES, *USUAL_SIZE, 3), dtype=np.uint8) for _ in range(16 * _CLIPS))
    clips = [CaptionedImage(f"{i}", Frames(one, 16.0, 0.01), {f"{i}": _text(rng)}) for i, one in enumerate(pixels)]
    writer.write_shard("train", 0, clips)
    writer.finish({"train": 1})
    return scratch / "data", scratch / "vocab"


def _text(rng: np.random.Generator) -> str:
    return " ".join(rng.choice(list("abcdefgh"), rng.integers(*_PIECES)))


def _normalised(frames_BTHWC: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(frames_BTHWC, -1, 2), np.float32) / 64 - 2
