"""What a user writes for a recipe of their own. `adapting.py` makes an engine's recipe of it."""

import abc
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax

from vlp_jax.gpus import require_given_gpus
from vlp_jax.models.parameters import variables
from vlp_jax.train.loading import load_model_of_kind
from vlp_jax.weights.custom import CUSTOM, build_network


class CustomRecipe(abc.ABC):
    """A subclass sets `network`, and defines `examples` and `loss`. It is made without arguments."""

    network: ClassVar[type[nn.Module]]
    name: ClassVar[str] = ""  # by which a workdir knows it; by default the class's
    maximise: ClassVar[str] = ""  # the figure whose highest value picks the best checkpoint,
    minimise: ClassVar[str] = "loss"  # or else the one whose lowest does
    options: Mapping[str, Any] = {}  # settings of its own, with their defaults; an instance has the run's

    @abc.abstractmethod
    def examples(self, path: str) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """By split, for `config.data.path`. An example is a dict of arrays or numbers, shaped like every other."""

    @abc.abstractmethod
    def loss(self, outputs: Any, batch: Mapping[str, jax.Array]) -> Mapping[str, jax.Array]:
        """A value for each example, by name. The mean of `loss` is trained, and the others are logged."""

    @classmethod
    def load(cls, model: str | os.PathLike[str]) -> nn.Module:
        """The network, bound to the weights of a workdir: DIR, DIR@best or DIR@STEP."""
        require_given_gpus()
        found = load_model_of_kind(os.fspath(model), CUSTOM)
        return build_network(cls.network, CUSTOM.config_of(found.card).fields).bind(variables(found.weights))
