"""The parts of a contrastive loss on CLIP's towers: the frozen layers' work, and which pairs are negatives.

A clip of video counts as a picture here. Shapes: B and T are a pack's pictures and captions, P and C the step's.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import jax

from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.nn.losses import has_text
from vlp_jax.train.recipe import layer_number

TOWERS = ("image", "text")
_FEWEST_TO_CHOOSE_BY = 30  # validation pictures


def run_frozen_layers(
    model: Clip, input_of: Callable[[str], TowerState], trained: Collection[str]
) -> dict[str, TowerState]:
    """Run each tower of a bound model up to its first layer with a `trained` parameter, and return the states.

    A tower whose stem is trained is left out, so that its pixels stay uint8.
    """
    states = {}
    for tower in TOWERS:
        sizes = model.config.tower(tower)
        layers = [layer_number(path, sizes.layers) for path in trained if path.startswith(f"{tower}/")]
        if stop := min(layers, default=sizes.depth):
            states[tower] = getattr(model, tower)(input_of(tower), stop)
    return states


def require_negatives(relevance: Relevance, data: Path, nouns: str, examples_per_step: int) -> None:
    """Refuse a training split, or a size of step, that gives the loss nothing to tell apart."""
    if min(relevance.images, examples_per_step) < 2:
        raise UserError(f"A step needs two {nouns} to tell apart. Give more, or raise config.examples_per_step.")
    if not relevance.has_negatives:
        raise UserError(
            f"The split train of {data} has no negatives to learn from: all {nouns} have the same captions, as the "
            f"model reads them. Add {nouns} with other captions."
        )


def warn_of_small_validation(split: str, count: int, nouns: str) -> None:
    """Warn if a validation split has too few pictures or clips to tell a better model from a worse one."""
    if count < _FEWEST_TO_CHOOSE_BY:
        log.warning(
            f"The split {split} has only {count} {nouns}, among which most models find the right one. So "
            f"it may not show whether training helps. Give it {_FEWEST_TO_CHOOSE_BY} or more (--val-fraction)."
        )


def negatives_of(
    picture_P: jax.Array,
    owner_C: jax.Array,
    labels: Mapping[str, jax.Array],
    picture_B: jax.Array,
    caption_T: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return the negatives of a pack's pictures among the step's captions, and of its captions among the pictures.

    A caption is no negative of its own picture, nor of one that has an equal caption.

    Args:
        picture_P: The id of each of the step's pictures, from 1. Padding has 0.
        owner_C: The id of each caption's own picture.
        labels: The step's `SHARED_TEXTS`, if texts repeat.
        picture_B: The places of the pack's pictures in the step.
        caption_T: The places of its captions.
    """
    negative_BC = (owner_C > 0) & (picture_P[picture_B, None] != owner_C)
    negative_TP = (picture_P > 0) & (owner_C[caption_T, None] != picture_P)
    if "caption_text" in labels:
        text_C, texts_PW = labels["caption_text"], labels["image_texts"]
        negative_BC &= ~has_text(texts_PW[picture_B], text_C)
        negative_TP &= ~has_text(texts_PW, text_C[caption_T]).T
    return negative_BC, negative_TP
