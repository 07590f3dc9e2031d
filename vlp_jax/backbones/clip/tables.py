"""CLIP's key tables, under the names that each library gives its tensors.

The last part renames those tensors for `transformers` a second time, without the tables, so that `--verify` tests them.
"""

import dataclasses
import re

import numpy as np

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.weights.tables import Entry, Table, Tensors, Weights, layer_norm, linear, stacked, under
from vlp_jax.weights.verify import tensors_beside

_PARTS = ("query", "key", "value")
TORCH_ATTENTION = [  # `torch.nn.MultiheadAttention` has one matrix for the three parts.
    *(Entry(f"{part}/kernel", "in_proj_weight", (1, 0), part=(i, 3)) for i, part in enumerate(_PARTS)),
    *(Entry(f"{part}/bias", "in_proj_bias", part=(i, 3)) for i, part in enumerate(_PARTS)),
    *linear("output", "out_proj"),
]
_BLOCK = [
    *under("attention/", "attn.", TORCH_ATTENTION),
    *layer_norm("attention_norm", "ln_1"),
    *linear("ffn_in", "mlp.c_fc"),
    *linear("ffn_out", "mlp.c_proj"),
    *layer_norm("ffn_norm", "ln_2"),
]
HUGGING_FACE_BLOCK = [
    *(entry for part in _PARTS for entry in linear(f"attention/{part}", f"self_attn.{part[0]}_proj")),
    *linear("attention/output", "self_attn.out_proj"),
    *layer_norm("attention_norm", "layer_norm1"),
    *linear("ffn_in", "mlp.fc1"),
    *linear("ffn_out", "mlp.fc2"),
    *layer_norm("ffn_norm", "layer_norm2"),
]


@dataclasses.dataclass(frozen=True)
class TowerNames:
    """What one library calls the tensors of a tower."""

    inputs: str  # The patches' kernel, or the word table.
    positions: str
    blocks: str
    head_norm: str
    projection: str


@dataclasses.dataclass(frozen=True)
class ClipNames:
    """What one library calls CLIP's tensors."""

    image: TowerNames
    text: TowerNames
    class_token: str
    stem_norm: str
    logit_scale: str = "logit_scale"
    hugging_face: bool = False  # That library has blocks of its own, and stores the projections as linear layers.

    def key_table(self, config: ClipConfig) -> Table:
        table = [
            Entry("image/stem/kernel", self.image.inputs, axes=(2, 3, 1, 0)),
            Entry("image/stem/first", self.class_token),
            *layer_norm("image/stem/norm", self.stem_norm),
            Entry("text/stem/words", self.text.inputs),
            Entry("logit_scale", self.logit_scale),
        ]
        block = HUGGING_FACE_BLOCK if self.hugging_face else _BLOCK
        for tower, names, sizes in (("image", self.image, config.image), ("text", self.text, config.text)):
            table += [
                Entry(f"{tower}/stem/positions", names.positions),
                *stacked(tower + "/layer_{}/", names.blocks + ".{}.", sizes.layers, block),
                *layer_norm(f"{tower}/head/norm", names.head_norm),
                Entry(f"{tower}/head/projection", names.projection, axes=(1, 0) if self.hugging_face else None),
            ]
        return table


OPENAI = ClipNames(  # open_clip has these names too.
    image=TowerNames(
        inputs="visual.conv1.weight",
        positions="visual.positional_embedding",
        blocks="visual.transformer.resblocks",
        head_norm="visual.ln_post",
        projection="visual.proj",
    ),
    text=TowerNames(
        inputs="token_embedding.weight",
        positions="positional_embedding",
        blocks="transformer.resblocks",
        head_norm="ln_final",
        projection="text_projection",
    ),
    class_token="visual.class_embedding",
    stem_norm="visual.ln_pre",
)
HUGGING_FACE = ClipNames(
    image=TowerNames(
        inputs="vision_model.embeddings.patch_embedding.weight",
        positions="vision_model.embeddings.position_embedding.weight",
        blocks="vision_model.encoder.layers",
        head_norm="vision_model.post_layernorm",
        projection="visual_projection.weight",
    ),
    text=TowerNames(
        inputs="text_model.embeddings.token_embedding.weight",
        positions="text_model.embeddings.position_embedding.weight",
        blocks="text_model.encoder.layers",
        head_norm="text_model.final_layer_norm",
        projection="text_projection.weight",
    ),
    class_token="vision_model.embeddings.class_embedding",
    stem_norm="vision_model.pre_layrnorm",
    hugging_face=True,
)


# The renaming for `--verify`. Its patterns also fit MineCLIP's names.

_IMAGE_RENAMES = {
    r"conv1\.": "vision_model.embeddings.patch_embedding.",
    r"(class_embedding|cls_token)$": "vision_model.embeddings.class_embedding",
    r"(positional_embedding|pos_embed)$": "vision_model.embeddings.position_embedding.weight",
    r"ln_pre\.": "vision_model.pre_layrnorm.",
    r"(transformer\.res)?blocks\.": "vision_model.encoder.layers.",
    r"ln_post\.": "vision_model.post_layernorm.",
    r"proj(ection)?$": "visual_projection.weight",
}
_TEXT_RENAMES = {
    r"token_embedding\.": "text_model.embeddings.token_embedding.",
    r"(positional_embedding|pos_embed)$": "text_model.embeddings.position_embedding.weight",
    r"(transformer\.res)?blocks\.": "text_model.encoder.layers.",
    r"ln_final\.": "text_model.final_layer_norm.",
    r"(text_)?projection$": "text_projection.weight",
}
_BLOCK_RENAMES = {".ln_": ".layer_norm", ".attn.": ".self_attn.", ".c_fc.": ".fc1.", ".c_proj.": ".fc2."}


def as_hugging_face(tensors: Tensors) -> Weights:
    """Return the CLIP in any library's file as a state dict of `transformers`."""
    if HUGGING_FACE.image.positions in tensors:
        return dict(tensors)
    state = _renamed(tensors_beside(tensors, "conv1.weight"), _IMAGE_RENAMES)
    state |= _renamed(tensors_beside(tensors, "token_embedding.weight"), _TEXT_RENAMES)
    state["logit_scale"] = tensors_beside(tensors, "logit_scale")["logit_scale"]
    return state


def _renamed(tower: Tensors, renames: dict[str, str]) -> Weights:
    state: Weights = {}
    for name, tensor in tower.items():
        pattern = next((pattern for pattern in renames if re.match(pattern, name)), None)
        if pattern is None:
            continue
        name = re.sub(pattern, renames[pattern], name, count=1)
        for old, new in _BLOCK_RENAMES.items():
            name = name.replace(old, new)
        if "in_proj_" in name:
            for letter, part in zip("qkv", np.split(tensor, 3), strict=True):
                state[name.replace("in_proj_", f"{letter}_proj.")] = part
        else:
            state[name] = tensor.T if name.endswith("_projection.weight") else tensor
    return state
