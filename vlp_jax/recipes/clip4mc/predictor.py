"""CLIP4MC or MineCLIP in use. `VideoModel` makes scores, rewards and an index of what this file computes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from vlp_jax.backbones.clip.inputs import token_rows
from vlp_jax.backbones.clip.model import TowerState
from vlp_jax.data.clips.clip_set import Clips, ClipSet
from vlp_jax.data.packing import pad
from vlp_jax.inference.batching import Buckets
from vlp_jax.inference.video import TEXTS_AT_ONCE, VideoModel
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.nn.replicas import Program, Replicas
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.clip4mc.inputs import checked_tokens
from vlp_jax.recipes.clip4mc.model import Clip4mc
from vlp_jax.recipes.clip4mc.weights import CLIP4MC
from vlp_jax.weights.folder import Model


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
        module = Clip4mc(self.config, activation_dtype("auto"))
        self._replicas = Replicas(model.weights)
        on_device: Any = variables(self._replicas.on_first)
        self._apply = functools.partial(jax.jit(module.apply, static_argnames="method"), on_device)
        self._pooling = jax.tree_util.Partial(functools.partial(module.apply, method="video_vectors"), on_device)

        def frame_features(params: Params, frames_THWC: jax.Array) -> jax.Array:
            return module.bind(variables(params)).frame_features(frames_THWC[None])[0]

        def clip_vector(params: Params, frames_THWC: jax.Array) -> jax.Array:
            return module.bind(variables(params)).video_vectors(frame_features(params, frames_THWC)[None])[0]

        self._frame_program = Program("encode_frames", frame_features)
        self._clip_program = Program("encode_clip", clip_vector)

    def _stream_frames(self, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return self._replicas.map_rows(self._frame_program, frames, self.frames, pad_single=True)

    def _stream_clips(self, clips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return (vector_D for _, vector_D in self._replicas.map(self._clip_program, enumerate(clips)))

    def _frame_features(self, frames_BTHWC: np.ndarray) -> jax.Array:
        return self._apply(frames_BTHWC, method="frame_features")

    def _text_vectors(self, texts: Sequence[str]) -> np.ndarray:
        ids_NL = token_rows(self._tokenizer(), texts, self.config) if self.config.siglip else self._short_rows(texts)
        count = Buckets.doubling(8, largest=TEXTS_AT_ONCE).fit(len(texts))
        start = TowerState.of_texts(jax.device_put(pad(ids_NL, count, np.int32)), siglip=self.config.siglip)
        return np.asarray(self._apply(start, method="text_vectors"))[: len(texts)]

    def _short_rows(self, texts: Sequence[str]) -> np.ndarray:
        """Return the ids of the texts in one of a few lengths, since CLIP reads nothing after its end mark."""
        rows = self._token_ids(texts)
        length = Buckets.doubling(16, largest=self.config.positions).fit(max(map(len, rows)))
        return np.stack([pad(ids, length, np.int32) for ids in rows])

    def _check_clip_set(self, data: ClipSet, splits: Sequence[Clips]) -> None:
        if not self.config.stretches_frames:
            data.require_size(self.frame_size, self.name)
        if self.config.siglip:
            super()._check_clip_set(data, splits)
        else:
            for split in splits:
                checked_tokens(split, self.config, self.model.card.clip_pairs)
