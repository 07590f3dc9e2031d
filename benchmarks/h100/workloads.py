"""For each recipe, made-up data and a start without weights, and the FLOPs that its real tokens need."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import clip, flickr_like, flops
from vlp_jax.data.streams import PackPlan


class Workload(NamedTuple):
    """What a recipe's presets are compiled on."""

    write: Callable[[Path, int | None], dict[str, Any]]  # into a folder, at a depth; it returns the settings to use
    needed_flops: Callable[[Any, str, PackPlan], float]  # of a recipe, an objective and a pack


def _captions(folder: Path, layers: int | None) -> dict[str, Any]:
    data, vocab = flickr_like.write(folder)
    return {"data.path": data, "tokenizer": vocab, "init": ""} | ({"model.layers": layers} if layers else {})


def _two_towers(folder: Path, layers: int | None) -> dict[str, Any]:
    return _captions(folder, None) | {"model.text.init": "", "model.text.layers": layers, "model.image.layers": layers}


def _pictures(folder: Path, layers: int | None) -> dict[str, Any]:
    start = clip.write_start(folder / "start", layers or 12)
    return {"data.path": clip.write_data(folder, 768), "init": start, "model.layers": layers, "eval_split": "train"}


def _pretraining_flops(recipe: Any, objective: str, plan: PackPlan) -> float:
    return flops.needed_flops(recipe.model.config, objective, plan)


WORKLOADS = {
    "pretrain": Workload(_two_towers, _pretraining_flops),
    "uniter_pretrain": Workload(_captions, _pretraining_flops),
    "clip": Workload(_pictures, lambda recipe, _, plan: flops.siglip_flops(recipe.model.config, plan.examples)),
}
GPUS = {"pretrain:base": 8, "uniter_pretrain:base": 8, "uniter_pretrain:large": 16, "clip:base": 1}
