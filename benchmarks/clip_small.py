"""The `clip_small` case: one whole run of `clip:small`, against the usual loop with the same layers frozen.

Our time is the command's, with empty caches: starting, compiling, the frozen layers, all steps, scores and checkpoints.
The usual loop would take hours. So it is timed on a few batches, and its time is scaled to the same steps and
evaluations. It is charged nothing for starting or saving. `--config.data.path=DIR` takes real data.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.photos import write_photos
from benchmarks.results import rounded, summarised
from benchmarks.script import Script, script
from vlp_jax.backbones.clip.siglip import key_table
from vlp_jax.console import log
from vlp_jax.data.captions.pictures import Pictures
from vlp_jax.precision import activation_dtype
from vlp_jax.prepare import prepare
from vlp_jax.prepare.input_files import opened
from vlp_jax.recipes.clip.recipe import ClipRecipe
from vlp_jax.train.config import check_settings, read_config

_TIMED_STEPS = 2
_WORDS = ("a", "the", "dog", "cat", "child", "runs", "sits", "red", "blue", "ball", "tree", "snow", "under", "with")


def measure(torch_python: str, scratch: Path, overrides: dict[str, str]) -> dict[str, Any]:
    if "data.path" not in overrides:
        overrides = overrides | {"data.path": _write_data(scratch)}
    settings = check_settings(ClipRecipe.settings_type, read_config("clip:small", overrides))
    recipe = ClipRecipe(settings, ClipRecipe.starting_model(settings).card)
    trained = [entry.theirs for entry in key_table(recipe.model.config) if not recipe.parameter_rule(entry.ours).frozen]
    job = {"model": settings.init, "dtype": activation_dtype(settings.precision).name, "trained": trained}
    with script(torch_python, "torch_siglip", job, scratch) as baseline:
        versions = baseline.answer()
        step, picture, text = _their_costs(baseline, recipe, scratch)

    log.info(f"The usual loop takes {step:.3g} s a step, {picture:.3g} a scored picture and {text:.3g} a text.")

    workdir = scratch / "run"
    seconds = _our_run(overrides, workdir, scratch / "cache")
    entries = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    steps, evaluations = entries[-1]["step"], sum("best_score" in entry for entry in entries)

    def scoring(split: str) -> float:
        pictures = recipe.data.split(split)
        return picture * len(pictures) + text * len(set(pictures.texts()))

    finals = [split for split in settings.final_splits if split in recipe.splits()]
    their_seconds = steps * step + evaluations * scoring(settings.eval_split) + sum(map(scoring, finals))
    times = {"ratio": their_seconds / seconds, "seconds": seconds, "baseline_seconds": their_seconds}
    facts = {"steps": steps, "baseline_step_seconds": rounded(step), "overrides": overrides}
    return summarised([times]) | versions | facts


def _our_run(overrides: dict[str, str], workdir: Path, cache: Path) -> float:
    flags = [f"--config.{key}={value}" for key, value in overrides.items()]
    command = [sys.executable, "-m", "vlp_jax.main", "--config=clip:small", f"--workdir={workdir}", *flags]
    variables = os.environ | {"VLP_JAX_CACHE": str(cache), "JAX_COMPILATION_CACHE_DIR": str(cache / "xla")}
    began = time.perf_counter()
    subprocess.run(command, env=variables, check=True)
    return time.perf_counter() - began


def _their_costs(baseline: Script, recipe: ClipRecipe, scratch: Path) -> tuple[float, float, float]:
    """Return the baseline's seconds for a step, and in evaluation for a picture and for a text."""
    settings, train = recipe.settings, recipe.data.split("train")
    rng = np.random.default_rng(0)
    size = min(len(train), settings.examples_per_step or settings.examples_per_pack * settings.packs_per_step)

    def batch(count: int) -> list[Any]:
        return _batch(train, rng.permutation(len(train))[:count], settings.data.captions_per_picture, scratch)

    baseline.ask(["step", *batch(2)])
    step = statistics.fmean(baseline.ask(["step", *batch(size)]) for _ in range(_TIMED_STEPS))
    paths, texts, _ = batch(size)
    picture = baseline.ask(["embed_pictures", paths, 8]) / len(paths)
    return step, picture, baseline.ask(["embed_texts", texts[:size]]) / size


def _batch(train: Pictures, numbers: np.ndarray, captions_each: int, scratch: Path) -> list[Any]:
    """Return the files of some pictures, their captions, and the place of each caption's picture."""
    all_texts = train.texts()
    paths, texts, owners = [], [], []
    for place, number in enumerate(numbers.tolist()):
        path = scratch / f"picture{number}"
        with opened(train.file(number)) as file:
            path.write_bytes(file.read())
        paths.append(str(path))
        own = np.flatnonzero(train.caption_images == number)[:captions_each]
        texts += [all_texts[caption] for caption in own]
        owners += [place] * len(own)
    return [paths, texts, owners]


def _write_data(scratch: Path) -> str:
    """Prepare 480 photos with five random captions each."""
    rng = np.random.default_rng(0)
    names = write_photos(scratch / "photos", copies=20)
    rows = [{"image": name, "caption": " ".join(rng.choice(_WORDS, 12))} for name in names for _ in range(5)]
    return str(prepare(rows, scratch / "data", images=scratch / "photos", detector="none", verbose=False))
