"""What a user writes for a recipe of their own. `adapting.py` makes an engine's recipe of it."""

import abc
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from vlp_jax.errors import UserError, closest
from vlp_jax.gpus import require_given_gpus
from vlp_jax.nn.parameters import variables
from vlp_jax.train.checkpoint.loading import load_model_of_family
from vlp_jax.weights.family import CUSTOM_FAMILY, ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Weights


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
        found = load_model_of_family(os.fspath(model), CUSTOM)
        return build_network(cls.network, CUSTOM.config_of(found.card).fields).bind(variables(found.weights))


@dataclasses.dataclass(frozen=True)
class CustomConfig:
    fields: dict[str, Any]  # of the user's network
    shapes: dict[str, tuple[int, ...]]  # of its parameters, by path


class _Listed(nn.Module):
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @nn.compact
    def probe(self) -> None:
        for path, shape in self.shapes:
            self.param(path, nn.initializers.zeros, shape)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    raise UserError(f"{source.origin} is not a run of a CustomRecipe. Name the workdir of one.")


def _write(config: CustomConfig, weights: Weights, layout: str | None) -> ExportPlan:
    raise UnfitError("it is a network of your own")


CUSTOM = ModelFamily(
    CUSTOM_FAMILY, CustomConfig, lambda config: _Listed(tuple(config.shapes.items())), lambda _: True, _read, _write
)


def fields_of(network: type[nn.Module]) -> list[str]:
    return [field.name for field in dataclasses.fields(network) if field.name not in ("parent", "name")]


def build_network(network: type[nn.Module], fields: Mapping[str, Any], dtype: Any = jnp.float32) -> nn.Module:
    known = fields_of(network)
    for key in sorted(fields.keys() - set(known)):
        raise UserError(f"config.model.{key} is not a field of {network.__name__}. {closest(key, known)}")
    arguments = ({"dtype": dtype} if "dtype" in known else {}) | {key: _hashable(own) for key, own in fields.items()}
    try:
        return network(**arguments)
    except TypeError as error:
        raise UserError(f"{error}. Set it as config.model.NAME.") from error


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
