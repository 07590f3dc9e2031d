"""Heads as a user would write them, and the means to train them."""

import functools
import zlib

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vlp_jax
from vlp_jax.data.captions.pictures import open_pictures
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.corpus import open_corpus
from vlp_jax.inference.batching import TaggedRegions
from vlp_jax.train.distributed import mesh


class Classifier(vlp_jax.Head):
    """Reads the pooled vector, and learns a made-up class."""

    classes: int = 3
    maximise = "acc"

    @nn.compact
    def __call__(self, features):
        hidden = nn.Dense(8, name="layer_0")(features.pooled)  # named as our blocks are, which FSDP treats apart
        return nn.Dense(self.classes)(nn.Dropout(0.1, deterministic=not self.training)(hidden))

    def target(self, example):
        return zlib.crc32(example.id.encode()) % self.classes

    def loss(self, logits, label):
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, label)
        return {"loss": loss, "acc": logits.argmax(-1) == label}


class Everything(vlp_jax.Head):
    """Returns all features beside its guess. Its mean and its loss would not be finite on plain padding."""

    inputs: str = "both"

    @nn.compact
    def __call__(self, features):
        outputs = {"pooled": features.pooled}
        if self.inputs != "pictures":
            outputs |= {"text": features.text} | summary("token", features.tokens, features.token_mask)
        if self.inputs != "text":
            outputs |= {"image": features.image} | summary("region", features.regions, features.region_mask)
        return outputs | {"guess": nn.Dense(1)(jnp.concatenate(list(outputs.values()), 1))[:, 0]}

    def target(self, example):
        return {"length": 1.0 + len(example.text)}

    def loss(self, outputs, targets):
        return (outputs["guess"] / targets["length"] - 1) ** 2

    def metrics(self, outputs, targets):
        return {"worst": np.abs(outputs["guess"] - targets["length"]).max()}


def summary(name, states, mask):
    count = mask.sum(1, keepdims=True)
    return {f"{name}_mean": states.sum(1, where=mask[:, :, None]) / count, f"{name}_count": count}


def fit(head, start, workdir, overrides=(), devices=1, call=vlp_jax.fit):
    settings = {"init": start.model, "data.path": start.data, "steps": 4, "log_every": 1, "examples_per_pack": 6}
    settings |= {"optimizer.learning_rate": 0.01, "final_splits": (), "keep.predictions": "all"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, devices))
        return call(head, settings | dict(overrides), workdir=workdir, verbose=False)


def validation_inputs(family, data, tokenizer, folder):
    """Return the texts of the split val, and the picture of each as a caller would give it."""
    if family == "clip4mc":
        clips = open_clips(data, None).split("val")
        return list(clips.texts(None)), [clips.frames(clip, 5) for clip in clips.caption_clips]
    if family in ("clip", "siglip"):
        pictures = open_pictures(data).split("val")
        for number in range(len(pictures)):
            (folder / f"{number}.png").write_bytes(pictures.file(number))
        return pictures.texts(), [folder / f"{number}.png" for number in pictures.caption_images]
    pairs = open_corpus(data).pairs("val", tokenizer, 100)
    images = [TaggedRegions.of(pairs.regions(image), pairs.tags(image)) for image in pairs.caption_images]
    return [text for _, text in pairs.captions()], images
