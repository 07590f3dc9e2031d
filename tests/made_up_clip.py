"""Tiny random models in the layout of transformers, with tokenisers: a CLIP and a SigLIP."""

import dataclasses
import itertools

import jax
import numpy as np
import tokenizers

from vlp_jax import files
from vlp_jax.backbones.clip.config import ClipConfig, TowerConfig
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.weights import CLIP
from vlp_jax.data.tokenizers.clip_pairs import learn_clip_pairs
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.tables import export_tensors
from vlp_jax.weights.torch_files import write_safetensors

WORDS = (
    "a the of and there is picture shows drawing dog cat snow red green blue yellow purple white square triangle "
    "diamond hourglass , ."
)


def write_clip(folder, seed=0, layers=2):
    tokenizer = learn_clip_pairs([WORDS] * 2)
    tower = TowerConfig(32, layers, 2, 64)
    config = ClipConfig(tower, tower, 24, patch=8, grid=(4, 4), vocab_size=len(tokenizer), positions=32)
    _write(folder, CLIP, config, seed)
    tokenizer.save(folder)
    return folder


def write_siglip(folder, seed=0, layers=2, margin=0):
    vocab = dict(zip(["<pad>", "<eos>", "<unk>", *WORDS.split()], itertools.count()))
    tower = TowerConfig(32, layers, 2, 64, "gelu_pytorch_tanh", 1e-6)
    half = (0.5, 0.5, 0.5)
    config = ClipConfig(tower, tower, 32, 8, (4, 4), len(vocab), 24, half, half, True, True, "bilinear", margin)
    _write(folder, SIGLIP, config, seed)
    engine = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    engine.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    engine.save(str(folder / "tokenizer.json"))
    files.write_json(folder / "tokenizer_config.json", {"processor_class": "SiglipProcessor", "pad_token": "<pad>"})
    return folder


def _write(folder, family, config, seed):
    rng = np.random.default_rng(seed)

    def random(path, like: jax.ShapeDtypeStruct):
        usual = {"scale": 1, "logit_scale": 2.5, "logit_bias": -5}.get(path.rpartition("/")[2], 0)
        return np.asarray(usual + 0.1 * rng.normal(size=like.shape), np.float32)

    plan = family.plan_export(config, {path: random(path, like) for path, like in family.shapes(config).items()})
    tensors = export_tensors(plan.weights, plan.table)
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", tensors, {"format": "pt"})
    card = ModelCard(family.name, dataclasses.asdict(config), None, None)
    for name, content in family.describe(config, card, set(tensors)).items():
        files.write_json(folder / name, content)
