"""The kind of model that a user's own recipe trains. Its card lists the parameters, so reading them needs no code."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from vlp_jax.errors import UserError, closest
from vlp_jax.weights.convert import CUSTOM_KIND, Kind, Reading
from vlp_jax.weights.sources import Source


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


def _read(source: Source, heads: Sequence[int]) -> Reading:
    raise UserError(f"{source.origin} is not a run of a CustomRecipe. Name the workdir of one.")


CUSTOM = Kind(CUSTOM_KIND, CustomConfig, lambda config: _Listed(tuple(config.shapes.items())), lambda _: True, _read)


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
