"""LightningDOT for other runtimes: its towers as functions of one example, and as sentence-transformers modules."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.export import sentence_folder
from vlp_jax.export.portable import Input, PictureFit, SentenceModule, Tower, Towers
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.nn.shortcut import SUMMARY_LENGTH
from vlp_jax.prepare.grid import GridDetector
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.weights.sources import CONFIG
from vlp_jax.weights.tables import Weights

_DETECTOR = "detector/"  # before the paths of its weights


def towers_of(config: TwoTowerConfig, weights: Weights, detector: GridDetector | None) -> Towers:
    """Return the towers. With a `detector` the image tower reads pixels, and otherwise regions."""
    module = TwoTowers(config)
    tokens = Input(("length",), np.int64)
    text = Tower(functools.partial(_text_vector, module), weights, {"input_ids": tokens, "attention_mask": tokens})
    if detector is None:
        inputs = {"features": Input(("regions", config.feature_width), np.float32)}
        inputs["boxes"] = Input(("regions", 4), np.float32)
        return Towers(text, Tower(functools.partial(_regions_vector, module), weights, inputs), fit=None)

    def picture_vector(params: Params, pixels_HWC: jax.Array) -> jax.Array:
        own = {path.removeprefix(_DETECTOR): weight for path, weight in params.items() if path.startswith(_DETECTOR)}
        features_RD, boxes_R4 = detector.traced_regions(own, pixels_HWC)
        return _regions_vector(module, params, features_RD[: config.max_regions], boxes_R4[: config.max_regions])

    fit = PictureFit.of(detector.config)
    both = weights | {_DETECTOR + path: weight for path, weight in detector.weights.items()}
    return Towers(text, Tower(picture_vector, both, fit.as_input()), fit)


def sentence_modules_of(config: TwoTowerConfig, weights: Weights) -> list[SentenceModule]:
    """Return the text tower's steps, as `TwoTowers.vectors` takes them."""
    modules = sentence_folder.first_state(LIGHTNINGDOT.backbones(config)[0], weights)
    if config.project_dim:
        own = {path.removeprefix("text/projection/"): weight for path, weight in weights.items()}
        modules += [
            sentence_folder.dense(own["expand/kernel"], own["expand/bias"], "gelu"),
            sentence_folder.layer_norm(own["norm/scale"], own["norm/bias"]),
            sentence_folder.dense(own["output/kernel"], own["output/bias"]),
        ]
    if config.shortcut:
        sizes = {"vocab_size": config.text.vocab_size, "state_width": config.text.width, "width": config.shortcut.width}
        options = sizes | {"pieces": list(config.shortcut.pieces), "part_length": SUMMARY_LENGTH}
        tensors = {
            "words.weight": weights["text/trunk/embeddings/words"],
            "linear.weight": weights["shortcut/text/kernel"].T,
            "linear.bias": weights["shortcut/text/bias"],
        }
        modules.append(SentenceModule(sentence_folder.SHORTCUT, {CONFIG: options}, tensors))
    return [*modules, sentence_folder.NORMALISE] if config.score == "cosine" else modules


def _text_vector(module: TwoTowers, params: Params, ids_L: jax.Array, mask_L: jax.Array) -> jax.Array:
    """Encode a pack of one row, which holds one text and then padding."""
    stream = {
        "ids": ids_L,
        "positions": jnp.arange(ids_L.shape[0]),
        "segments": mask_L[None],
        "first": jnp.zeros(1, jnp.int32),
    }
    return module.bind(variables(params)).vectors({"text": stream}, "text")[0]


def _regions_vector(module: TwoTowers, params: Params, features_RD: jax.Array, boxes_R4: jax.Array) -> jax.Array:
    """Encode a pack of one row, which holds the image's token and then its regions."""
    size_R2 = boxes_R4[:, 2:] - boxes_R4[:, :2]
    geometry_R7 = jnp.concatenate([boxes_R4, size_R2, size_R2[:, :1] * size_R2[:, 1:]], axis=1)
    slots = features_RD.shape[0] + 1

    def after_token(x_RD: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.zeros((1, x_RD.shape[1])), x_RD])

    stream = {
        "features": after_token(features_RD),
        "geometry": after_token(geometry_R7),
        "is_region": jnp.arange(slots) > 0,
        "segments": jnp.ones((1, slots), jnp.int32),
        "first": jnp.zeros(1, jnp.int32),
    }
    return module.bind(variables(params)).vectors({"regions": stream}, "regions")[0]
