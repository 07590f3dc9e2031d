"""Our examples as the original VLP-MABSA pads them: to the longest of the batch."""

from collections.abc import Sequence

import numpy as np

from benchmarks.baseline import Batch, padded_rows
from vlp_jax.data.posts.post import REGIONS
from vlp_jax.data.tokenizers.byte_pairs import PAD
from vlp_jax.recipes.mabsa.examples import EncoderInput, PostInputs, encoder_input
from vlp_jax.recipes.mabsa.tasks import TrainingTask

_UNSCORED = -100


def for_training(task: TrainingTask, numbers: np.ndarray, rng: np.random.Generator) -> Batch:
    """`numbers` are places among the task's examples, which are masked as ours are."""
    drawn = task.draw(numbers, rng)
    rows = zip(drawn["post"].tolist(), drawn.get("hidden", np.zeros((len(numbers), 0))), strict=True)
    readings, targets = zip(*(task.example(n, np.flatnonzero(hidden).tolist(), rng) for n, hidden in rows), strict=True)
    batch, fed = _encoder_side(task.inputs, readings), padded_rows([one.ids for one in targets], np.int64, PAD)
    labels = np.concatenate([one.labels for one in targets])
    if task.objective == "mrm":  # The original's decoder goes on after the last hidden region.
        fed = np.hstack([fed[:, :2], batch["ids"][:, 1 : 1 + REGIONS]])
        return batch | {"fed": fed, "hidden": drawn["hidden"], "targets": labels.astype(np.float32)}
    batch |= {"fed": fed, "labels": np.full_like(fed, _UNSCORED)}
    for row, target in zip(batch["labels"], targets, strict=True):
        row[target.scored] = target.labels
    return batch


def for_decoding(inputs: PostInputs, posts: np.ndarray) -> Batch:
    texts = {number: inputs.text(inputs.posts.post(number)).pieces for number in posts.tolist()}
    return _encoder_side(inputs, [encoder_input(inputs.config, text, inputs.regions(n)) for n, text in texts.items()])


def _encoder_side(inputs: PostInputs, readings: Sequence[EncoderInput]) -> Batch:
    return {
        "ids": padded_rows([one.ids for one in readings], np.int64, PAD),
        "features": np.array([one.features_RF for one in readings], np.float32),
        "class_tokens": np.array(inputs.config.tokens.classes(inputs.config.task).fed, np.int64),
    }
