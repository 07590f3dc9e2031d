"""For each published preset: its number of GPUs, made-up data, a start without weights, and the FLOPs that it needs."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import affection, clip, clip4mc, flickr_like, flops, tweet_like
from benchmarks.flickr_like import CLASSIFIED, TAGGED, Content
from vlp_jax.data import MAX_REGIONS
from vlp_jax.data.kinds import kind_named
from vlp_jax.data.questions.question import Question, stored_questions
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import StoredExample
from vlp_jax.data.streams import PackPlan
from vlp_jax.errors import UserError, closest

GPUS = {
    "pretrain:base": 8,
    "retrieval:base": 1,
    "uniter_pretrain:base": 8,
    "uniter_pretrain:large": 16,
    "uniter_retrieval:base": 8,
    "uniter_retrieval:base_hard": 16,
    "uniter_retrieval:large": 8,
    "uniter_vqa:base": 4,
    "uniter_vqa:large": 8,
    "uniter_classify:base": 2,
    "uniter_classify:base_nlvr2": 1,
    "oscar_pretrain:base": 8,
    "oscar_caption:base": 4,
    "oscar_caption:vinvl": 8,
    "oscar_caption:large": 8,
    "oscar_scst:base": 4,
    "oscar_scst:vinvl": 8,
    "oscar_scst:large": 8,
    "oscar_retrieval:base": 4,
    "oscar_retrieval:vinvl": 8,
    "oscar_retrieval:large": 8,
    "oscar_vqa:base": 8,
    "oscar_vqa:base_gqa": 8,
    "oscar_vqa:large": 8,
    "mabsa_pretrain:base": 1,
    "mabsa_finetune:base": 1,
    "clip:base": 1,
    "clip4mc:base": 4,
    "affection:base": 1,
}
# The most word pieces that the presets read of a caption, a post, a passage and a transcript.
_CAPTION_PIECES, _POST_PIECES, _PASSAGE_PIECES, _TRANSCRIPT_PIECES = 60, 256, 128, 75
_VQA_ANSWERS = 3129
_LARGE = {"model.width": 1024, "model.layers": 24, "model.heads": 16, "model.ffn_width": 4096}

Overrides = dict[str, Any]


class Request(NamedTuple):
    """What a workload is to write."""

    folder: Path
    preset: str
    layers: int | None  # of each stack; None keeps the preset's
    longest: bool  # Whether every example is as long as the preset allows. Otherwise lengths are the benchmarks'.


class Workload(NamedTuple):
    """What a recipe's presets are compiled on."""

    write: Callable[[Request], Overrides]  # It returns the settings that use what it wrote.
    # Of a recipe, an objective and a pack. If there is no such formula, the count behind `train/utilisation` serves.
    needed_flops: Callable[[Any, str, PackPlan], float] | None = None
    largest: str = ""  # The objective that needs the most memory, if there are several.


def _from_scratch(request: Request, data: Path, vocab: Path) -> Overrides:
    overrides = {"data.path": data, "tokenizer": vocab, "init": "", "eval_split": "train"}
    return overrides | ({"model.layers": request.layers} if request.layers else {})


def _images(request: Request, content: Content) -> list[StoredExample]:
    rng = np.random.default_rng(0)
    if not request.longest:
        return flickr_like.images("train", flickr_like.TRAIN["train"], content, rng)
    images = [flickr_like.image(f"train{i}", MAX_REGIONS, content, rng, _CAPTION_PIECES) for i in range(96)]
    return [_with_long_tags(image) for image in images]


def _with_long_tags(image: StoredExample) -> StoredExample:
    """Return an image whose tags fill all of the slots that any of Oscar's presets has for text."""
    regions: Any = image.payload
    tags = tuple(f"{tag} {tag} {tag}" for tag in regions.tags)
    return dataclasses.replace(image, payload=dataclasses.replace(regions, tags=tags))


def _stored(request: Request, kind: str, content: Content, examples: list[StoredExample]) -> Overrides:
    data, vocab = request.folder / "data", request.folder / "vocab"
    flickr_like.write_vocabulary(vocab, content.vocab_size)
    kind_named(kind).write(data, FeatureInfo("random", flickr_like.FEATURE_WIDTH, content.classes), {"train": examples})
    return _from_scratch(request, data, vocab)


def _captions(content: Content, request: Request) -> Overrides:
    return _stored(request, "captions", content, _images(request, content))


def _two_towers(request: Request) -> Overrides:
    depths = {f"model.{tower}.layers": request.layers for tower in ("text", "image") if request.layers}
    return _captions(CLASSIFIED, request._replace(layers=None)) | {"model.text.init": ""} | depths


def _self_critical(request: Request) -> Overrides:
    """The large preset takes its sizes from its starting model, so they are given here."""
    return (_LARGE if request.preset == "large" else {}) | _captions(TAGGED, request)


def _questions(content: Content, answers: int, request: Request) -> Overrides:
    """The captions serve as questions."""
    images, examples = _images(request, content), []
    for image, other in zip(images, [*images[1:], images[0]], strict=True):
        second = other.name if request.preset == "base_nlvr2" else None
        texts = enumerate(image.captions.items())
        questions = [Question(key, text, {str(number % 2): 1.0}, "", second) for number, (key, text) in texts]
        examples.append(stored_questions(image.name, image.payload, questions))
    listed = request.folder / "answers.txt"
    listed.write_text("\n".join(map(str, range(answers))))
    return _stored(request, "questions", content, examples) | {"answers.path": listed}


def _posts(request: Request) -> Overrides:
    written = tweet_like.write(request.folder, "train", 2048, _POST_PIECES if request.longest else 0)
    return _from_scratch(request, *written) | {"data.held_out": 0}


def _passages(request: Request) -> Overrides:
    written = affection.write_data(request.folder, _PASSAGE_PIECES if request.longest else 0)
    return _from_scratch(request, *written) | {"encoders.chinese": "", "encoders.english": ""}


def _clips(request: Request) -> Overrides:
    written = clip4mc.write_data(request.folder, _TRANSCRIPT_PIECES if request.longest else 0)
    sides = ("video", "text") if request.layers else ()
    return _from_scratch(request, *written) | {f"{side}_freeze_layer": -min(2, request.layers or 0) for side in sides}


def _pictures(request: Request) -> Overrides:
    """SigLIP's pictures and texts are all of one size."""
    start = clip.write_start(request.folder / "start", request.layers or 12)
    return {"data.path": clip.write_data(request.folder, 768), "init": start, "eval_split": "train"}


def _pretraining_flops(recipe: Any, objective: str, plan: PackPlan) -> float:
    return flops.needed_flops(recipe.model.config, objective, plan)


def _posts_flops(recipe: Any, objective: str, plan: PackPlan) -> float:
    return flops.mabsa_flops(recipe.model.config, objective, plan)


def _self_critical_flops(recipe: Any, objective: str, plan: PackPlan) -> float:
    return flops.scst_flops(recipe.model.config, plan, recipe.critic.samples)


_classified, _tagged = functools.partial(_captions, CLASSIFIED), functools.partial(_captions, TAGGED)
WORKLOADS = {
    "pretrain": Workload(_two_towers, _pretraining_flops, largest="mlm"),
    "retrieval": Workload(_two_towers, _pretraining_flops),
    "uniter_pretrain": Workload(_classified, _pretraining_flops, largest="itm"),
    "uniter_retrieval": Workload(_classified),
    "uniter_vqa": Workload(functools.partial(_questions, CLASSIFIED, _VQA_ANSWERS)),
    "uniter_classify": Workload(functools.partial(_questions, CLASSIFIED, 3)),
    "oscar_pretrain": Workload(_tagged),
    "oscar_caption": Workload(_tagged, lambda recipe, _, plan: flops.caption_flops(recipe.model.config, plan)),
    "oscar_scst": Workload(_self_critical, _self_critical_flops),
    "oscar_retrieval": Workload(_tagged),
    "oscar_vqa": Workload(functools.partial(_questions, TAGGED, _VQA_ANSWERS)),
    "mabsa_pretrain": Workload(_posts, _posts_flops, largest="mlm"),
    "mabsa_finetune": Workload(_posts),
    "clip": Workload(_pictures, lambda recipe, _, plan: flops.siglip_flops(recipe.model.config, plan.examples)),
    "clip4mc": Workload(_clips),
    "affection": Workload(_passages, lambda recipe, _, plan: flops.affection_flops(recipe.model.config, plan)),
}


def published(name: str) -> str:
    """Return RECIPE:PRESET for the name of a published preset, in which `:base` may be left out."""
    full = name if ":" in name else f"{name}:base"
    if full not in GPUS:
        raise UserError(f"{full} is not a published preset. {closest(full, GPUS)}")
    return full


def write_inputs(name: str, folder: Path, layers: int | None = None, *, longest: bool = False) -> Overrides:
    """Write the data and the start of RECIPE:PRESET into a folder, and return the settings that use them."""
    recipe, preset = name.split(":")
    return WORKLOADS[recipe].write(Request(folder, preset, layers, longest))
