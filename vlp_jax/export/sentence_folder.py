"""Exports a text tower as a folder that `SentenceTransformer` loads. Writing it needs no PyTorch.

A model lists its steps with the functions here, each of which describes one of that library's modules.
"""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files, outputs
from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.weights import CLIP, tower_json
from vlp_jax.console import log
from vlp_jax.export import card
from vlp_jax.export.onnx_folder import TEMPLATES
from vlp_jax.export.portable import Exportable, SentenceModule
from vlp_jax.weights.family import Backbone
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.sources import CONFIG, SAFETENSORS
from vlp_jax.weights.tables import Tensors, Weights, export_tensors
from vlp_jax.weights.torch_files import write_safetensors

SHORTCUT = "Shortcut"  # The only module that the library lacks. `templates/shortcut.py` defines it.
NORMALISE = SentenceModule("Normalize", {}, {})
_OPTIONS = "sentence_bert_config.json"
_ACTIVATIONS = {"": "linear.Identity", "gelu": "activation.GELU", "relu": "activation.ReLU"}
_USAGE = """\
This is the text tower alone, for sentence-transformers 6 or later. It gives the vectors that the whole model gives, so
they can be compared with those of its pictures.{note}

```python
from sentence_transformers import SentenceTransformer

vectors = SentenceTransformer("."{option}).encode(["a dog", "a cat"])
```"""
_CODE_NOTE = " It has a module of its own in `shortcut.py`, and so needs `trust_remote_code`."


def export_sentence_model(encoder: Exportable, model: Model, out: Path) -> None:
    """Write the folder. The first module's files lie at its top, and each later one has a subfolder."""
    tokenizer, modules = encoder.standalone_tokenizer(), encoder.sentence_modules()
    has_code = any(module.kind == SHORTCUT for module in modules)
    with outputs.staged(out) as draft:
        listed = []
        for number, module in enumerate(modules):
            path = f"{number}_{module.kind}" if number else ""
            _write_module(module, draft / path)
            package = "shortcut" if module.kind == SHORTCUT else "sentence_transformers.models"
            listed.append({"idx": number, "name": str(number), "path": path, "type": f"{package}.{module.kind}"})
        files.write_json(draft / "modules.json", listed)
        files.write_json(draft / "config_sentence_transformers.json", {"similarity_fn_name": "dot"})
        files.write_text(draft / "tokenizer.json", tokenizer.to_str())
        reads_padding = modules[0].files[CONFIG]["model_type"] == "siglip"
        assert tokenizer.padding and tokenizer.truncation
        options = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # With it, `transformers` takes the file as it is.
            "processor_class": "PreTrainedTokenizerFast",  # Or it would look for the settings of pictures.
            "pad_token": tokenizer.padding["pad_token"],
            "model_max_length": tokenizer.truncation["max_length"],
            "model_input_names": ["input_ids"] if reads_padding else ["input_ids", "attention_mask"],
            "split_special_tokens": True,
        }
        files.write_json(draft / "tokenizer_config.json", options)
        if has_code:
            shutil.copyfile(TEMPLATES / "shortcut.py", draft / "shortcut.py")
        note, option = (_CODE_NOTE, ", trust_remote_code=True") if has_code else ("", "")
        card.write_card(draft, encoder.name, model, _USAGE.format(note=note, option=option), "sentence-transformers")
    log.info(f"Wrote {out}: {', '.join(module.kind for module in modules)}")


def first_state(backbone: Backbone, weights: Weights) -> list[SentenceModule]:
    """Return the modules that give the state of a text's first token in a BERT."""
    family, config = backbone.family, backbone.config
    trunk = {path: weight for path, weight in backbone.weights(weights).items() if path.startswith("trunk/")}
    plan = family.plan_export(config, trunk)
    tensors = export_tensors(plan.weights, [entry for entry in plan.table if entry.ours in plan.weights])
    described = family.describe(config, ModelCard(family.name, dataclasses.asdict(config), None, None), set(tensors))
    transformer = SentenceModule("Transformer", {CONFIG: described[CONFIG], _OPTIONS: {}}, tensors)
    return [transformer, _pooling("cls_token", config.width)]


def clip_text_feature(config: ClipConfig, weights: Weights) -> list[SentenceModule]:
    """Return the modules that give the feature of a text in a CLIP or SigLIP, whose length is not 1."""
    plan = (SIGLIP if config.siglip else CLIP).plan_export(config, weights)
    tensors = export_tensors(plan.weights, [entry for entry in plan.table if entry.ours.startswith("text/")])
    sizes = tower_json(config.text) | {"vocab_size": config.vocab_size, "max_position_embeddings": config.positions}
    if config.siglip:
        return [_siglip_text(config, sizes, tensors)]
    marks = {"bos_token_id": config.vocab_size - 2, "eos_token_id": config.vocab_size - 1}
    trunk = {name: tensor for name, tensor in tensors.items() if name.startswith("text_model.")}
    described = sizes | marks | {"model_type": "clip_text_model"}
    transformer = SentenceModule("Transformer", {CONFIG: described, _OPTIONS: {}}, trunk)
    projection_DE = weights["text/head/projection"]
    return [transformer, _pooling("lasttoken", config.text.width), dense(projection_DE, np.zeros(config.embed_width))]


def dense(kernel_DE: np.ndarray, bias_E: np.ndarray, activation: str = "") -> SentenceModule:
    inputs, width = kernel_DE.shape
    function = f"torch.nn.modules.{_ACTIVATIONS[activation]}"
    options = {"in_features": inputs, "out_features": width, "bias": True, "activation_function": function}
    return SentenceModule("Dense", {CONFIG: options}, {"linear.weight": kernel_DE.T, "linear.bias": bias_E})


def layer_norm(scale_D: np.ndarray, bias_D: np.ndarray) -> SentenceModule:
    """Return a norm. The library fixes its epsilon at 1e-5."""
    return SentenceModule(
        "LayerNorm", {CONFIG: {"dimension": len(scale_D)}}, {"norm.weight": scale_D, "norm.bias": bias_D}
    )


def _pooling(mode: str, width: int) -> SentenceModule:
    options = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    return SentenceModule("Pooling", {CONFIG: options}, {})


def _siglip_text(config: ClipConfig, sizes: dict[str, Any], tensors: Tensors) -> SentenceModule:
    """Return a SigLIP with an empty image tower, since `AutoModel` does not load its text tower alone."""
    text = sizes | {"projection_size": config.embed_width, "bos_token_id": None, "eos_token_id": None}
    image = dict.fromkeys(("hidden_size", "num_attention_heads", "image_size", "patch_size"), 1)
    image |= {"num_hidden_layers": 0, "vision_use_head": False}
    stem = "vision_model.embeddings"
    unread = {f"{stem}.patch_embedding.weight": np.zeros((1, 3, 1, 1)), f"{stem}.position_embedding.weight": np.eye(1)}
    scalars = [f"{stem}.patch_embedding.bias", "logit_scale", "logit_bias"]
    scalars += ["vision_model.post_layernorm.weight", "vision_model.post_layernorm.bias"]
    options = {
        "modality_config": {"text": {"method": "get_text_features", "method_output_name": "pooler_output"}},
        "module_output_name": "sentence_embedding",
        "processing_kwargs": {"text": {"padding": "max_length", "max_length": config.positions}},
    }
    described = {"model_type": "siglip", "text_config": text, "vision_config": image}
    all_tensors = {**tensors, **unread, **{name: np.zeros(1) for name in scalars}}
    return SentenceModule("Transformer", {CONFIG: described, _OPTIONS: options}, all_tensors)


def _write_module(module: SentenceModule, folder: Path) -> None:
    folder.mkdir()
    for name, content in module.files.items():
        files.write_json(folder / name, content)
    if module.tensors:
        tensors = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in module.tensors.items()}
        write_safetensors(folder / SAFETENSORS, tensors, {"format": "pt"})
