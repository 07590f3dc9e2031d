"""The cache of the frozen layers' states, with which an epoch runs only the layers that learn."""

import math
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from vlp_jax.backbones.clip.encoder import ClipEncoder
from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.console import log
from vlp_jax.data.cached import digest
from vlp_jax.data.cached_rows import CachedRows, require_room
from vlp_jax.pixeltext.inputs import TowerInputs
from vlp_jax.train.checkpoint.resume import weights_digest
from vlp_jax.train.recipe import layer_number
from vlp_jax.weights.tables import Weights

_ACTIVITY = "Frozen layers"
_WITHOUT = "Or set config.cache_frozen=False, which runs the frozen layers in every epoch."


def cache_frozen_layers(
    model: Clip, frozen: Weights, layers: Mapping[str, int], splits: Mapping[str, TowerInputs]
) -> None:
    """Run the first `layers` of each tower over the splits, unless the cache has that, and give them the states.

    Training states are kept in bfloat16. The others stay float32, so that their scores are the whole model's.
    """
    config = model.config
    jobs = []
    for tower, stop in layers.items():
        blocks = config.tower(tower).layers
        paths = [path for path in frozen if path.startswith(f"{tower}/") and layer_number(path, blocks) < stop]
        weights = {path: frozen[path] for path in paths}
        encoder = ClipEncoder(config, weights, model.dtype, {tower: stop})
        maker = (weights_digest(weights), config, jnp.dtype(model.dtype).name)
        for name, split in splits.items():
            dtype = jnp.bfloat16 if name == "train" else np.float32
            jobs.append((tower, name, encoder, _table(model, tower, stop, split, maker, dtype)))
    if needed := require_room((table for *_, table in jobs), _WITHOUT):
        folder = jobs[0][-1].path.parent
        log.info(f"Running the frozen layers once. Their states take {math.ceil(needed / 1e6):,} MB in {folder}.")
    for tower, name, encoder, table in jobs:
        if tower == "image":
            _fill_with_pictures(table, encoder, splits[name], name)
        else:
            _fill_with_texts(table, encoder, splits[name].tokens["ids"], name)
        splits[name].states[tower] = table


def cached_state(model: Clip, tower: str, done: int, states_BLD: jax.Array, ids_BL: jax.Array | None) -> TowerState:
    """Return a tower's state from rows of the cache, which have passed `done` layers. Only texts have ids."""
    start = TowerState.of_images(states_BLD) if ids_BL is None else model.text_input(ids_BL)
    is_finished = done == model.config.tower(tower).depth
    states_SD = states_BLD.reshape(-1, states_BLD.shape[-1])
    return TowerState(states_SD.astype(jnp.float32 if is_finished else model.dtype), start.read_B, done)


def _table(model: Clip, tower: str, stop: int, split: TowerInputs, maker: object, dtype: DTypeLike) -> CachedRows:
    if tower == "image":
        count, contents = split.picture_count, split.pictures_fingerprint
    else:
        count, contents = len(split.tokens["ids"]), digest([split.tokens["ids"]]).item()
    shape = model.config.state_shape(tower, stop, split.tokens["ids"].shape[1])
    return CachedRows("frozen", (maker, tower, stop, contents), count, shape, dtype)


def _fill_with_pictures(table: CachedRows, encoder: ClipEncoder, split: TowerInputs, name: str) -> None:
    def states_from(first: int) -> Iterator[np.ndarray]:
        return encoder.stream_pictures(split.pictures_from(first))

    table.fill_by_row(states_from, encoder.pictures_at_once, _ACTIVITY, f"{name} {split.picture_noun}")


def _fill_with_texts(table: CachedRows, encoder: ClipEncoder, ids_NL: np.ndarray, name: str) -> None:
    size = encoder.texts_at_once
    table.fill_by_row(lambda first: encoder.stream_texts(ids_NL[first:], size), size, _ACTIVITY, f"{name} texts")
