"""CLIP4MC or MineCLIP in use. `VideoModel` makes scores, rewards and an index of what this file computes."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import jax
import numpy as np

from vlp_jax.backbones.clip.encoder import WORDS, text_batches
from vlp_jax.backbones.clip.inputs import token_rows
from vlp_jax.backbones.clip.model import TowerState
from vlp_jax.data.clips.clip_set import Clips, ClipSet
from vlp_jax.export.portable import Input, PictureFit, SentenceModule, Tower, Towers
from vlp_jax.export.sentence_folder import NORMALISE, clip_text_feature, dense
from vlp_jax.inference.reward import Pooling
from vlp_jax.inference.video import TEXTS_AT_ONCE, VideoModel
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.nn.replicas import Program, Replicas
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.clip4mc.inputs import checked_tokens
from vlp_jax.recipes.clip4mc.model import Clip4mc
from vlp_jax.recipes.clip4mc.weights import CLIP4MC
from vlp_jax.weights.folder import Model
from vlp_jax.weights.tables import Weights

_TEXT_PARTS = ("text/", "text_adapter/")


class Clip4mcModel(VideoModel):
    """A CLIP4MC or MineCLIP, on CLIP's or SigLIP's towers, whose temporal encoder pools the frames."""

    families = (CLIP4MC,)
    title = "a video model"

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self.width = self.config.embed_width
        self.frames = self.config.frames
        self.frame_size = self.config.image_size
        self.seconds = self.config.seconds
        self.scale = float(np.exp(model.weights["logit_scale"]).item())
        self.bias = float(model.weights["logit_bias"].item()) if self.config.siglip else 0.0
        module = self._module = Clip4mc(self.config, activation_dtype("auto"))
        self._texts_at_once = 8 if jax.default_backend() == "cpu" else TEXTS_AT_ONCE
        self._apply = jax.jit(module.apply, static_argnames="method")

        # A side goes to the devices when it is first used. The word table never does: a text takes its own rows.
        text_paths = {path for path in model.weights if path.startswith(_TEXT_PARTS)}
        self._text_side = Replicas({path: model.weights[path] for path in text_paths - {WORDS}})
        self._video_side = Replicas({path: model.weights[path] for path in model.weights.keys() - text_paths})

        def text_vectors(params: Params, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
            ids_BL, words_BLD = batch
            bound = module.bind(variables(params))
            return bound.text_vectors(TowerState(words_BLD, bound.text_input(ids_BL).read_B))

        def frame_features(params: Params, frames_THWC: jax.Array) -> jax.Array:
            return module.bind(variables(params)).frame_features(frames_THWC[None])[0]

        def clip_vector(params: Params, frames_THWC: jax.Array) -> jax.Array:
            return module.bind(variables(params)).video_vectors(frame_features(params, frames_THWC)[None])[0]

        self._text_program = Program("encode_texts", text_vectors)
        self._frame_program = Program("encode_frames", frame_features)
        self._clip_program = Program("encode_clip", clip_vector)

    @functools.cached_property
    def _pooling(self) -> Pooling:  # type: ignore[override]
        video_vectors = functools.partial(self._module.apply, method="video_vectors")
        return jax.tree_util.Partial(video_vectors, variables(self._video_side.on_first))

    def towers(self) -> Towers:
        module, fit = Clip4mc(self.config), PictureFit(*self.frame_size, "bicubic", frames=self.frames)

        def text_vector(params: Params, ids_L: jax.Array) -> jax.Array:
            model = module.bind(variables(params))
            return model.text_vectors(model.text_input(ids_L[None]))[0]

        def clip_vector(params: Params, frames_THWC: jax.Array) -> jax.Array:
            model = module.bind(variables(params))
            return model.video_vectors(model.frame_features(frames_THWC[None]))[0]

        text = Tower(text_vector, self.model.weights, {"input_ids": Input((self.config.positions,), np.int64)})
        return Towers(text, Tower(clip_vector, self.model.weights, fit.as_input()), fit)

    def sentence_modules(self) -> list[SentenceModule]:
        weights = self.model.weights
        adapter = _adapter_modules(weights, self.config.text_adapter) if self.config.text_adapter else []
        return [*clip_text_feature(self.config.towers, weights), *adapter, NORMALISE]

    def _stream_frames(self, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return self._video_side.map_rows(self._frame_program, frames, self.frames, pad_single=True)

    def _stream_clips(self, clips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (vector_D for _, vector_D in self._video_side.map(self._clip_program, enumerate(clips)))

    def _frame_features(self, frames_BTHWC: np.ndarray) -> jax.Array:
        return self._apply(variables(self._video_side.on_first), frames_BTHWC, method="frame_features")

    def _text_vectors(self, texts: Sequence[str]) -> np.ndarray:
        ids_NL = token_rows(self._tokenizer(), texts, self.config)
        size = 1 if len(texts) == 1 else self._texts_at_once
        results = self._text_side.map(self._text_program, text_batches(ids_NL, size, self.config, self.model.weights))
        return np.concatenate([vectors_BD[:count] for count, vectors_BD in results])

    def _check_clip_set(self, data: ClipSet, splits: Sequence[Clips]) -> None:
        if not self.config.stretches_frames:
            data.require_size(self.frame_size, self.name)
        if self.config.siglip:
            super()._check_clip_set(data, splits)
        else:
            for split in splits:
                checked_tokens(split, self.config, self.model.card.clip_pairs)


def _adapter_modules(weights: Weights, layers: int) -> list[SentenceModule]:
    """Return the text adapter as plain dense layers, which cannot skip any.

    So its input x travels beside the adapter's own values, as relu(x) and relu(-x), which each later ReLU leaves alone.
    """
    width = len(weights["text_adapter/linear_0/bias"])
    same, zeros = np.eye(width), np.zeros((width, width))
    share = 1 / (1 + np.exp(-weights["text_adapter/residual"]))
    # Each of these is a layer's input times the matrix: x, and the adapter's own values so far.
    to_input = to_own = same
    modules = []
    for number in range(layers):
        kernel = to_own @ weights[f"text_adapter/linear_{number}/kernel"]
        bias = weights[f"text_adapter/linear_{number}/bias"]
        if number == layers - 1:
            modules.append(dense(share * to_input + (1 - share) * kernel, (1 - share) * bias))
        else:
            modules.append(dense(np.hstack([to_input, -to_input, kernel]), np.pad(bias, (2 * width, 0)), "relu"))
            to_input, to_own = np.vstack([same, -same, zeros]), np.vstack([zeros, zeros, same])
    return modules
