"""Runs a BERT, BART or CLIP here and in `transformers`. It needs the bench extra."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

from vlp_jax.backbones.bart.weights import bart_json
from vlp_jax.backbones.bert.weights import bert_json
from vlp_jax.backbones.clip.model import Partway
from vlp_jax.backbones.clip.weights import clip_json, squared
from vlp_jax.nn.attention import Across, Memory
from vlp_jax.nn.parameters import variables
from vlp_jax.weights.family import Backbone
from vlp_jax.weights.tables import Weights

Tensors = Mapping[str, np.ndarray]


Outputs = dict[str, Any]


_TOKENS = 12


_POSITIONS = "vision_model.embeddings.position_embedding.weight"


_IMAGE_NAMES = (
    (r"conv1\.", "vision_model.embeddings.patch_embedding."),
    (r"(class_embedding|cls_token)$", "vision_model.embeddings.class_embedding"),
    (r"(positional_embedding|pos_embed)$", _POSITIONS),
    (r"ln_pre\.", "vision_model.pre_layrnorm."),
    (r"(transformer\.res)?blocks\.", "vision_model.encoder.layers."),
    (r"ln_post\.", "vision_model.post_layernorm."),
    (r"proj(ection)?$", "visual_projection.weight"),
)


_TEXT_NAMES = (
    (r"token_embedding\.", "text_model.embeddings.token_embedding."),
    (r"(positional_embedding|pos_embed)$", "text_model.embeddings.position_embedding.weight"),
    (r"(transformer\.res)?blocks\.", "text_model.encoder.layers."),
    (r"ln_final\.", "text_model.final_layer_norm."),
    (r"(text_)?projection$", "text_projection.weight"),
)


_IN_BLOCKS = {".ln_": ".layer_norm", ".attn.": ".self_attn.", ".c_fc.": ".fc1.", ".c_proj.": ".fc2."}


def built_from(trunk: Backbone, tensors: Tensors, config: Mapping[str, Any]) -> Any:
    """The trunk in `transformers`, with a file's tensors, and with its `config` or else our reading of the sizes.

    Raises KeyError for a tensor that the file lacks, and RuntimeError for one of another shape.
    """
    ours, state = _PAIRS[trunk.family.name].adapted(trunk, tensors)
    stated = transformers.AutoConfig.for_model(**copy.deepcopy(config or ours))
    model = transformers.AutoModel.from_config(stated, dtype=torch.float32)
    wanted = [name for name in model.state_dict() if name in state or not name.startswith("pooler.")]
    model.load_state_dict({name: torch.tensor(state[name]) for name in wanted}, strict=False)
    return model


def differences(trunk: Backbone, weights: Weights, theirs: Any) -> dict[str, float]:
    """For each output on a random input, the largest difference as a share of the largest value."""
    config, pair, rng = trunk.config, _PAIRS[trunk.family.name], np.random.default_rng(0)
    inputs = [rng.integers(3, config.vocab_size - 1, (2, min(_TOKENS, config.positions)))]
    if hasattr(config, "image_size"):
        inputs[0][:, -2] = config.vocab_size - 1  # the end mark
        inputs.append(rng.normal(size=(2, *config.image_size, 3)).astype(np.float32))
    module = trunk.family.build(config)
    with jax.default_matmul_precision("highest"):  # A GPU would round to TF32.
        found = jax.jit(lambda w: module.apply(variables(w), *inputs, method=pair.ours))(trunk.weights(weights))
    with torch.no_grad():
        expected = pair.theirs(theirs.float().eval(), *map(torch.from_numpy, inputs))
    pairs = {name: (np.ravel(ours), expected[name].numpy().ravel()) for name, ours in found.items()}
    return {name: float(np.abs(a - b).max() / max(np.abs(b).max(), 1e-30)) for name, (a, b) in pairs.items()}


def _below(tensors: Tensors, ending: str, holding: str = "") -> dict[str, np.ndarray]:
    """The tensors whose names begin as that of the first with this `ending` does, without that beginning."""
    prefix = next((name.removesuffix(ending) for name in tensors if name.endswith(ending) and holding in name), None)
    if prefix is None:
        raise KeyError(ending)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _adapted_bert(trunk: Backbone, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    return bert_json(trunk.config), _below(tensors, "embeddings.position_embeddings.weight", trunk.theirs)


def _our_bert(module: Any, ids_BL: np.ndarray) -> Outputs:
    rows, length = ids_BL.shape
    states_TD = module.trunk(jnp.ravel(ids_BL), jnp.tile(jnp.arange(length), rows), jnp.ones_like(ids_BL))
    pooled = {"pooled": module.trunk.pool(states_TD[::length])} if "pooler" in module.trunk.variables["params"] else {}
    return {"states": states_TD} | pooled


def _their_bert(model: Any, ids_BL: Any) -> Outputs:
    output = model(ids_BL)
    return {"states": output.last_hidden_state, "pooled": output.pooler_output}


def _adapted_bart(trunk: Backbone, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    state: dict[str, np.ndarray] = {}
    for stack in ("encoder", "decoder"):
        below = _below(tensors, "embed_positions.weight", f"{stack}.embed_positions")
        state |= {f"{stack}.{name}": tensor for name, tensor in below.items()}
    words = state.get("encoder.embed_tokens.weight")
    words = _below(tensors, "shared.weight")["shared.weight"] if words is None else words
    tied = {f"{name}.weight": words for name in ("shared", "encoder.embed_tokens", "decoder.embed_tokens")}
    return bart_json(trunk.config), tied | state


def _our_bart(module: Any, ids_BL: np.ndarray) -> Outputs:
    trunk, (rows, length) = module.trunk, ids_BL.shape
    positions_T, visible_BLL = jnp.tile(jnp.arange(length), rows), jnp.ones((rows, length, length), bool)
    source_TD, target_TD = trunk.look_up(jnp.ravel(ids_BL), jnp.ravel(ids_BL[::-1]))
    encoded_TD = trunk.encoder(source_TD, positions_T, visible_BLL)
    memory = Memory(encoded_TD, visible_BLL, Across(jnp.arange(ids_BL.size).reshape(rows, length)))
    return {"encoder": encoded_TD, "decoder": trunk.decoder(target_TD, positions_T, jnp.tril(visible_BLL), memory)}


def _their_bart(model: Any, ids_BL: Any) -> Outputs:
    output = model(ids_BL, decoder_input_ids=ids_BL.flip(0), use_cache=False)
    return {"encoder": output.encoder_last_hidden_state, "decoder": output.last_hidden_state}


def _adapted_clip(trunk: Backbone, tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    state = dict(tensors)
    if _POSITIONS not in state:
        state = _renamed(_below(tensors, "conv1.weight"), _IMAGE_NAMES)
        state |= _renamed(_below(tensors, "token_embedding.weight"), _TEXT_NAMES)
        state["logit_scale"] = _below(tensors, "logit_scale")["logit_scale"]
    config, state[_POSITIONS] = squared(trunk.config, state[_POSITIONS])
    return clip_json(config), state


def _renamed(tower: Tensors, names: tuple[tuple[str, str], ...]) -> dict[str, np.ndarray]:
    state: dict[str, np.ndarray] = {}
    for name, tensor in tower.items():
        if renamed := next((new + name[found.end() :] for old, new in names if (found := re.match(old, name))), None):
            for old, new in _IN_BLOCKS.items():
                renamed = renamed.replace(old, new)
            if "in_proj_" in renamed:
                parts = zip("qkv", np.split(tensor, 3), strict=True)
                state |= {renamed.replace("in_proj_", f"{letter}_proj."): part for letter, part in parts}
            else:
                state[renamed] = tensor.T if renamed.endswith("_projection.weight") else tensor
    return state


def _our_clip(module: Any, ids_BL: np.ndarray, pixels_BHWC: np.ndarray) -> Outputs:
    image, text = Partway.of_images(jnp.asarray(pixels_BHWC)), Partway.of_texts(jnp.asarray(ids_BL))
    return {"image": module.image(image).states, "text": module.text(text).states, "scale": module.scale()}


def _their_clip(model: Any, ids_BL: Any, pixels_BHWC: Any) -> Outputs:
    image = model.vision_model(pixel_values=pixels_BHWC.permute(0, 3, 1, 2), interpolate_pos_encoding=True)
    return {
        "image": model.visual_projection(image.pooler_output),
        "text": model.text_projection(model.text_model(input_ids=ids_BL).pooler_output),
        "scale": model.logit_scale.exp(),
    }


class _Pair(NamedTuple):
    adapted: Callable[[Backbone, Tensors], tuple[dict[str, Any], Tensors]]  # the config and tensors for `transformers`
    ours: Callable[..., Outputs]
    theirs: Callable[..., Outputs]


_PAIRS = {
    "bert": _Pair(_adapted_bert, _our_bert, _their_bert),
    "bart": _Pair(_adapted_bart, _our_bart, _their_bart),
    "clip": _Pair(_adapted_clip, _our_clip, _their_clip),
}
