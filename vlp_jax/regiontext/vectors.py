"""The vectors of a whole split, from a model that has a vector for each caption and each image."""

import flax.linen as nn
import numpy as np

from vlp_jax.nn.parameters import variables
from vlp_jax.regiontext.packs import Selection, View
from vlp_jax.regiontext.tasks import PairTask, share_shape
from vlp_jax.train.pack_runner import PerExample, collect
from vlp_jax.train.recipe import Runner

VIEWS = {"text": View(("text",)), "regions": View(("regions",), per_image=True)}


def tower_encoder(model: nn.Module, stream: str, method: str = "vectors") -> PerExample:
    """Return the function from parameters and a pack to what the model's `method` makes of one stream."""
    return lambda params, pack: getattr(model.bind(variables(params)), method)(pack, stream)


class SplitVectors:
    """The tasks that encode each caption and each image of a split once, with the model's `method(pack, stream)`."""

    def __init__(self, model: nn.Module, data: Selection, examples_per_pack: int, method: str = "vectors") -> None:
        self.data = data
        self._model = model
        self._method = method
        self._tasks = {stream: PairTask(data, view) for stream, view in VIEWS.items()}
        for task in self._tasks.values():
            share_shape([task], [1], examples_per_pack)

    def __call__(self, runner: Runner) -> list[np.ndarray]:
        """Return the captions' vectors and the images'."""
        return [
            collect(runner, f"{stream}_{self._method}", tower_encoder(self._model, stream, self._method), task)
            for stream, task in self._tasks.items()
        ]
