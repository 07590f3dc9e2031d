"""CLIP's or SigLIP's towers with their weights, run on all local devices in batches of few shapes."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.backbones.clip.inputs import shortened
from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.data.packing import pad
from vlp_jax.nn.block import block_number
from vlp_jax.nn.int8 import Int8Kernel
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.nn.replicas import Program, Replicas
from vlp_jax.weights.tables import Weights

WORDS = "text/stem/words"


class ClipEncoder:
    """The towers of a CLIP or SigLIP, for inference.

    A tower goes to the devices when it is first used. The word table never does: a text takes its own rows from it.
    With `stops`, each tower runs only so many layers and returns its states there. It then needs only their weights.
    With `int8`, the dense layers in the image tower's blocks multiply in 8-bit integers.
    """

    def __init__(
        self,
        config: ClipConfig,
        weights: Weights,
        dtype: DTypeLike,
        stops: Mapping[str, int] | None = None,
        *,
        int8: bool = False,
    ) -> None:
        on_cpu = jax.default_backend() == "cpu"
        # These are one device's batches. A CPU is quickest while the activations stay in its cache.
        self.pictures_at_once = 2 if on_cpu else 128
        self.texts_at_once = 8 if on_cpu else 256
        self._config = config
        self._weights = weights
        self._model = Clip(config, dtype)
        self._stops = stops or {}
        self._int8 = int8
        self._replicas = functools.cache(self._replicas_of)
        self._picture_program = Program("encode_pictures", lambda params, pixels: self._tower("image", params, pixels))
        self._text_program = Program("encode_texts", lambda params, batch: self._tower("text", params, *batch))
        self._cell_program = functools.cache(lambda side: Program("encode_cells", functools.partial(self.cells, side)))

    @property
    def scale(self) -> float:
        """The factor that turns a cosine into a logit."""
        return float(np.exp(self._weights["logit_scale"]).item())

    @property
    def bias(self) -> float:
        """What SigLIP adds to a logit, or 0 for CLIP."""
        return float(self._weights["logit_bias"].item()) if self._config.siglip else 0.0

    def pictures(self, pixels_NHWC: np.ndarray) -> np.ndarray:
        """Return the float32 feature of each uint8 picture from `fit_picture`. Its length is not 1."""
        return self._stacked(self.stream_pictures(pixels_NHWC))

    def texts(self, ids_NL: np.ndarray) -> np.ndarray:
        """Return the float32 feature of each row from `token_rows`. A single one, as a query is, gets no padding."""
        return self._stacked(self.stream_texts(ids_NL, 1 if len(ids_NL) == 1 else self.texts_at_once))

    def stream_pictures(self, pixels: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield what `pictures` returns, reading the next pictures while the devices work."""
        pad_single = bool(self._stops)  # A cache's last row must not change if its filling is resumed just there.
        replicas = self._replicas("image")
        return replicas.map_rows(self._picture_program, pixels, self.pictures_at_once, pad_single=pad_single)

    def stream_cells(self, pixels: Iterable[np.ndarray], side: int) -> Iterator[np.ndarray]:
        """Yield [1 + side², width] for each picture: its feature, and then that of each of its `cell_windows`."""
        return self._replicas("image").map_rows(self._cell_program(side), pixels, self.pictures_at_once)

    def stream_texts(self, ids_NL: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """Yield what `texts` returns, from batches of `size`."""
        batches = text_batches(ids_NL, size, self._config, self._weights, shorten=not self._stops)
        for count, features in self._replicas("text").map(self._text_program, batches):
            yield from features[:count]

    def _stacked(self, features: Iterable[np.ndarray]) -> np.ndarray:
        rows = list(features)
        return np.stack(rows) if rows else np.zeros((0, self._config.embed_width), np.float32)

    def _replicas_of(self, tower: str) -> Replicas:
        paths = [path for path in self._weights if path.startswith(f"{tower}/") and path != WORDS]
        weights = {path: self._weights[path] for path in paths}
        return Replicas(_in_int8(weights, self._config) if self._int8 and tower == "image" else weights)

    def _tower(self, tower: str, params: Params, inputs: jax.Array, words_BLD: jax.Array | None = None) -> jax.Array:
        model = self._model.bind(variables(params))
        start = (
            model.picture_input(inputs) if words_BLD is None else TowerState(words_BLD, model.text_input(inputs).read_B)
        )
        states = getattr(model, tower)(start, self._stops.get(tower)).states.astype(jnp.float32)
        return states.reshape(len(inputs), -1, states.shape[-1]) if self._stops else states

    def cells(self, side: int, params: Params, pixels_BHWC: jax.Array) -> jax.Array:
        """Run the layers that pool the patches once on all of them, and once more on those of each cell.

        In SigLIP that is the head. In CLIP it is also the last block, in which the class token reads the patches.
        """
        config, pictures = self._config, len(pixels_BHWC)
        model = self._model.bind(variables(params))
        patches = model.image(model.picture_input(pixels_BHWC), config.image.depth - (1 if config.siglip else 2))
        features = [model.image(patches).states[:, None]]
        if side:
            slot_HW = np.arange(config.grid[0] * config.grid[1]).reshape(config.grid)
            slot_CL = np.array([slot_HW[y1:y2, x1:x2].ravel() for x1, y1, x2, y2 in cell_windows(config, side)])
            if not config.siglip:
                slot_CL = np.insert(slot_CL + 1, 0, 0, axis=1)
            states_BCLD = patches.states.reshape(pictures, -1, config.image.width)[:, slot_CL]
            first_N = jnp.zeros(pictures * side**2, jnp.int32)
            cells = TowerState(states_BCLD.reshape(-1, config.image.width), first_N, patches.done)
            features.append(model.image(cells).states.reshape(pictures, side**2, -1))
        return jnp.concatenate(features, 1).astype(jnp.float32)


def _in_int8(weights: Weights, config: ClipConfig) -> dict[str, Any]:
    """Round the kernels of the image tower's blocks. CLIP's last block has one query a picture, and stays as it is."""
    blocks = range(1, config.image.layers + 1 if config.siglip else config.image.layers)
    kernels = [path for path in weights if path.endswith("/kernel") and block_number(path) in blocks]
    return dict(weights) | {path: Int8Kernel.of(weights[path]) for path in kernels}


def text_batches(
    ids_NL: np.ndarray, size: int, config: ClipConfig, weights: Weights, *, shorten: bool = True
) -> Iterator[tuple[int, tuple[np.ndarray, np.ndarray]]]:
    """Yield each batch's number of texts, with its ids and their rows of the word table, padded to `size` texts."""
    for start in range(0, len(ids_NL), size):
        rows = ids_NL[start : start + size]
        ids_BL = pad(rows, size, ids_NL.dtype)
        if shorten:
            ids_BL = shortened(ids_BL, config)
        yield len(rows), (ids_BL, weights[WORDS][ids_BL])


def cell_windows(config: ClipConfig, side: int) -> np.ndarray:
    """Return x1, y1, x2, y2 in patches for each cell of a grid, row by row.

    The cells are equally large, so they overlap a little where `side` does not divide the patches.
    """
    height, width = (math.ceil(patches / max(1, side)) for patches in config.grid)
    tops = np.linspace(0, config.grid[0] - height, side).astype(int)
    lefts = np.linspace(0, config.grid[1] - width, side).astype(int)
    return np.array([(x, y, x + width, y + height) for y in tops for x in lefts], int).reshape(-1, 4)
