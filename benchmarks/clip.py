"""The `clip` case: a full fine-tuning step of SigLIP 2's base size, with random weights."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from benchmarks import flickr_like
from benchmarks.alternation import Memory, Turn
from benchmarks.baseline import Call
from benchmarks.flops import siglip_flops
from benchmarks.photos import write_photos
from benchmarks.trainer import Trainer, TrainingCase
from benchmarks.trial import Trial, accelerated, step_repeats
from vlp_jax.backbones.clip.config import ClipConfig, TowerConfig
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.data.tokenizers.siglip import SiglipTokenizer
from vlp_jax.prepare import prepare
from vlp_jax.weights.folder import Model, ModelCard, save_model

_PIECES = 256_000


class Clip(TrainingCase):
    """Neither side's time includes decoding and cropping, which both leave to their loaders."""

    unit, baseline_model = "pairs", "Siglip"
    content = flickr_like.Content(_PIECES, 0, tags=False)
    memory: Memory = "kept"

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        start = write_start(trial.scratch / "start", trial.layers)
        pairs = 128 if accelerated() else 8
        # An epoch's last two packs share what is left over, and a timed pack must be full.
        data = write_data(trial.scratch, pairs * (trial.rounds + 2))
        self.ours = Trainer(trial.model("clip", data, start, init=str(start), examples_per_pack=pairs))
        (self._name,) = self.ours.mix

    def our_turn(self, number: int) -> Turn:
        seconds, plan = self.ours.step(self._name, number)
        return Turn(seconds / plan.examples, siglip_flops(self.ours.base.recipe.model.config, plan.examples) / seconds)

    def their_turn(self, number: int) -> list[Call]:
        pack: Any = self.ours.tasks[self._name].load(self.ours.epochs[self._name][number], np.random.default_rng(0))
        pixels_BCHW = np.ascontiguousarray(np.moveaxis(pack["pixels"], -1, 1), np.float32) / 127.5 - 1
        batch = {"pixels": pixels_BCHW, "ids": pack["ids"].astype(np.int64)}
        return [Call(self._name, [batch], 1 / len(pixels_BCHW), step_repeats())]

    def fills(self) -> dict[str, float]:
        return {"baseline_fill": 1.0}  # SigLIP reads its padding.


def write_start(folder: Path, layers: int) -> Path:
    """Write a model folder without weights, which therefore start afresh. Each of its words is a number."""
    vocab = {"<pad>": 0, "<eos>": 1} | {str(number): number for number in range(2, 1000)}
    engine = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    engine.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    tokenizer = SiglipTokenizer(engine.to_str().encode(), "", "<pad>", lowercase=False, strip_punctuation=False)
    tower = TowerConfig(768, layers, 12, 3072, "gelu_pytorch_tanh", 1e-6)
    config = ClipConfig(tower, tower, 768, 16, (14, 14), _PIECES, positions=64, siglip=True, squash=True)
    save_model(Model(ModelCard(SIGLIP.name, dataclasses.asdict(config), tokenizer, None), {}), folder)
    return folder


def write_data(scratch: Path, pictures: int) -> Path:
    rng = np.random.default_rng(0)
    names = write_photos(scratch / "photos", copies=-(-pictures // 24))
    rows = [{"image": name, "caption": " ".join(map(str, rng.integers(2, 1000, 12)))} for name in names]
    return prepare(rows, scratch / "data", images=scratch / "photos", detector="none", val_fraction=0, test_fraction=0)
